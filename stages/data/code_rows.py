"""Under the reward `code`, a row whose tests cannot tell a right program from a wrong one is a bad row."""

from conf.schema import Config
from stages.data.rows import BadRow, Rows
from stages.rewards.code.reward import CodeReward


def with_usable_tests(examples: Rows, config: Config) -> Rows:
    """Yield the examples, with a `BadRow` for each that a reward of the run could not score."""
    rewards = [CodeReward(config.models[name].call) for name in _code_rewards(config)]
    for line, example in examples:
        is_bad = isinstance(example, BadRow)
        faults = [] if is_bad else [reward.fault_of_a_row(example.prompt, example.row) for reward in rewards]
        yield line, next((BadRow(fault) for fault in faults if fault), example)


def _code_rewards(config: Config) -> list[str]:
    used: set[str | None] = set()
    for stage in (*config.workflow.stages.values(), *config.workflow.eval.values()):
        if stage.when:
            used |= {name for name, weight in stage.sum_of.items() if weight} if stage.sum_of else {stage.model}
    return [name for name, model in config.models.items() if model.runs_code and name in used]
