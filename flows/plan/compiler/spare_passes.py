"""This module spares the forward passes whose log-probabilities another pass gives anyway."""

from dataclasses import replace

from conf.schema import Config
from flows.plan.types import Hardware
from stages.engines.kinds import resolve_dtype
from stages.ops.generate import generate
from stages.ops.infer import AS_SAMPLED, logprobs
from stages.ops.registry import find_op
from stages.stage import Binding, column_names

OLD = "old_logprobs"


def with_old_logprobs_in_updates(stages: list[Binding], config: Config) -> list[Binding]:
    """Leave out each stage of old log-probabilities whose update finds them with less work, and mark that update."""
    for update in [stage for stage in stages if stage.needs_old_logprobs]:
        column = update.reads[OLD]
        writer = next((stage for stage in stages if column in stage.writes.values()), None)
        if writer is None or not _repeats_first_pass(writer, update, config):
            continue
        updates = [stage for stage in stages if stage.trains and stage.model == update.model]
        readers = [stage for stage in stages if column in stage.reads.values()]
        if len(updates) == 1 and all(_can_do_without(reader, column, config) for reader in readers):
            stages = [stage for stage in stages if stage is not writer]
            stages[stages.index(update)] = replace(update, recomputes_logprobs=True)
    return stages


def _repeats_first_pass(writer: Binding, update: Binding, config: Config) -> bool:
    """Return whether `writer` gives what the update's own forward pass would, and was not asked for in any case."""
    declared = config.workflow.stages.get(writer.name)
    if declared and declared.when != "sampler_differs":
        return False
    has_same_inputs = all(update.reads.get(own) == column for own, column in writer.reads.items())
    return find_op(writer.op) is logprobs and writer.model == update.model and has_same_inputs


def _can_do_without(reader: Binding, column: str, config: Config) -> bool:
    op, declared = find_op(reader.op), config.workflow.stages.get(reader.name)
    names = [own for own, read in reader.reads.items() if read == column]
    if names != [OLD] or OLD in (*column_names(op.reads, config), *(declared.reads if declared else ())):
        return False
    return bool(op.spares_old_logprobs and op.spares_old_logprobs(config))


def with_references_from_the_sampler(stages: list[Binding], config: Config, hardware: Hardware) -> list[Binding]:
    """Hand the sampler's log-probabilities to each reference that began as the same model, and computes as it does.

    The sampler must be one that does not differ from its trainer. The op takes them while neither has been updated.
    """
    trained = {stage.model for stage in stages if stage.trains}
    samplers = [stage for stage in stages if find_op(stage.op) is generate]  # a wrapper may sample otherwise

    def identity(name: str) -> tuple[object, ...]:
        model = config.models[config.workflow.sync.get(name, name)]
        return model.path, model.revision, model.lora.rank, resolve_dtype(config.models[name], hardware.bf16)

    def with_sampler(stage: Binding) -> Binding:
        if find_op(stage.op) is not logprobs or stage.model in trained:
            return stage
        for sampler in samplers:
            tokens = {"prompt_ids": sampler.reads["prompt_ids"], "response_ids": sampler.writes["response_ids"]}
            is_same = identity(str(stage.model)) == identity(str(sampler.model))
            if is_same and tokens.items() <= stage.reads.items():
                names = {AS_SAMPLED: "sampler_logprobs", "weight_version": "weight_version"}
                return replace(stage, reads=stage.reads | {own: sampler.writes[name] for own, name in names.items()})
        return stage

    return [with_sampler(stage) for stage in stages]
