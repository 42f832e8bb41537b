"""This module adds the stages that answer lm-eval's requests to an evaluation, and tells them from the others."""

from conf.errors import Refusal
from conf.schema import Config
from flows.plan.compiler.binding import ID_COLUMNS
from flows.plan.types import Graph, Hardware, StageNode
from stages.engines.kinds import resolve_dtype
from stages.ops.registry import find_op
from stages.stage import Binding, column_names

GENERATION, LIKELIHOOD = "lm_eval_generation", "lm_eval_likelihood"
OPS = {GENERATION: "stages.ops.benchmark:generate_until", LIKELIHOOD: "stages.ops.benchmark:loglikelihood"}
FROZEN_COPY = "reference"  # a generator gives no log-probabilities of a given text


def with_benchmarks(train: Graph, held_out: Graph, config: Config, hardware: Hardware) -> Graph:
    """Return the stages of an evaluation. Those of `held_out` are left out if there are no rows for them."""
    if not config.runtime.benchmarks:
        return held_out
    key = f"runtime.eval_sets.{next(iter(config.runtime.benchmarks))}"
    models = _of_the_training(train, config) if train else _of_the_evaluation(held_out, config, hardware, key)
    if not models:
        raise Refusal(f"{key} is a task of lm-eval, and the workflow '{config.workflow.name}' has no language model.")
    if taken := sorted(OPS.keys() & {*train, *held_out}):
        raise Refusal(f"The stage '{taken[0]}' needs another name, since {key} has a stage of that name.")
    has_rows = config.has_held_out_rows or bool(config.tasks and not train)
    return (held_out if has_rows else {}) | {name: _node(name, model, config) for name, model in models.items()}


def of_rows(evaluation: Graph) -> Graph:
    """Return the stages that evaluate an ordinary held-out set."""
    return {name: node for name, node in evaluation.items() if name not in OPS}


def _of_the_training(train: Graph, config: Config) -> dict[str, str]:
    """Return by stage the trainer of the language model, and the generator that takes its weights if there is one."""
    stages = [node.stage for node in train.values()]
    trainers = [str(stage.model) for stage in stages if stage.trains and stage.needs == "logprobs"]
    if not trainers:
        return {}
    trainer = config.workflow.export if config.workflow.export in trainers else trainers[0]
    generators = [str(stage.model) for stage in stages if stage.needs == "sampling"]
    generator = next((name for name in generators if config.workflow.sync.get(name) == trainer), None)
    return ({GENERATION: generator} if generator else {}) | {LIKELIHOOD: str(trainer)}


def _of_the_evaluation(held_out: Graph, config: Config, hardware: Hardware, key: str) -> dict[str, str]:
    by_need = {node.stage.needs: str(node.stage.model) for node in reversed(held_out.values())}
    if "sampling" not in by_need:
        return {LIKELIHOOD: by_need["logprobs"]} if "logprobs" in by_need else {}
    generator = by_need["sampling"]
    own, copy = config.models[generator], config.models[FROZEN_COPY]
    differs = {"path": own.path != copy.path, "revision": own.revision != copy.revision}
    differs["dtype"] = resolve_dtype(own, hardware.bf16) != resolve_dtype(copy, hardware.bf16)
    for setting in (setting for setting in differs if differs[setting]):
        raise Refusal(
            f"models.{FROZEN_COPY} computes the log-likelihoods of {key}, so it must be the same model as "
            f"'{generator}'. Set models.{FROZEN_COPY}.{setting}={getattr(own, setting)}."
        )
    return {GENERATION: generator, LIKELIHOOD: FROZEN_COPY}


def _node(name: str, model: str, config: Config) -> StageNode:
    op = find_op(OPS[name])
    reads = {column: column for column in (*ID_COLUMNS, *column_names(op.reads, config))}
    writes = {column: column for column in column_names(op.writes, config)}
    return StageNode(Binding(name, OPS[name], model, reads, writes, {}, **op.traits()), (), ())
