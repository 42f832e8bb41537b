"""Under the reward `code`, a row whose tests cannot tell a right program from a wrong one is a bad row."""

from conf.schema import Config
from stages.data.rows import BadRow, Rows
from stages.rewards.code.reward import CodeReward


def with_usable_tests(examples: Rows, config: Config) -> Rows:
    """Return the examples, with a `BadRow` for each that a reward of the run could not score."""
    for name in _code_rewards(config):
        examples = _checked(examples, CodeReward(config.models[name].call))
    return examples


def _checked(examples: Rows, reward: CodeReward) -> Rows:
    for line, example in examples:
        fault = "" if isinstance(example, BadRow) else reward.fault_of_a_row(example.prompt, example.row)
        yield line, BadRow(fault) if fault else example


def _code_rewards(config: Config) -> list[str]:
    used: set[str | None] = set()
    for stage in (*config.workflow.stages.values(), *config.workflow.eval.values()):
        if stage.when:
            used |= {name for name, weight in stage.sum_of.items() if weight} if stage.sum_of else {stage.model}
    return [name for name, model in config.models.items() if model.runs_code and name in used]
