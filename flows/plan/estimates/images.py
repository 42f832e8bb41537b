"""These functions count what a vision tower adds to an episode's time, and to the run directory."""

from collections.abc import Iterable

from conf.schema import Config
from flows.plan.estimates.footprint import GIB, Footprint
from flows.plan.estimates.memory import Memory
from flows.plan.steps import RunStep, Step


def tower_flops(steps: Iterable[Step], memory: Memory, config: Config) -> dict[RunStep, float]:
    """Return the tower's operations on a replica, by step. A frozen tower runs in the first step that needs it."""
    flops: dict[RunStep, float] = {}
    encoded = set()
    for step in steps:
        own = memory.footprints.get(step.model or "")
        if not (isinstance(step, RunStep) and own and own.shape.tower):
            continue
        spec, workload, passes = own.spec, own.workload, 1
        if step.trains and spec.trains_vision:
            passes = workload.epochs * (4 if own.recomputed_layers else 3)
        elif not (spec.in_server or spec.trains_vision):
            if _tower_of(own, memory) in encoded:
                continue
            encoded.add(_tower_of(own, memory))
        prompts = workload.replica_rows / workload.group_size
        flops[step] = passes * prompts * own.shape.tower.flops(config.mean_image_tokens)
    return flops


def image_files(memory: Memory, config: Config) -> dict[str, float]:
    """Return the bytes of the run directory's two folders for images."""
    copied = config.row_lengths.image_bytes if config.row_lengths else 0.0
    return {"images": copied, "image_features": _feature_cache_bytes(memory, config)}


def _feature_cache_bytes(memory: Memory, config: Config) -> float:
    """Return the most that the frozen towers' outputs take in the run directory, if no image came twice."""
    by_tower = {
        _tower_of(own, memory): own.shape.tower.levels * own.shape.hidden * own.width
        for own in memory.footprints.values()
        if own.shape.tower and not (own.spec.in_server or own.spec.trains_vision)
    }
    runtime, tokens = config.runtime, config.mean_image_tokens
    prompts = runtime.num_episode * runtime.sample_per_episode / config.workflow.samples_per_prompt
    return min(prompts * tokens * sum(by_tower.values()), runtime.image_cache_gb * GIB)


def _tower_of(own: Footprint, memory: Memory) -> tuple[str | None, str]:
    """Return a key that is the same for models whose towers are known to be equal."""
    source = memory.placement.models.get(own.spec.source or "")
    follows_a_trained_tower = source and source.spec.trains_vision
    return own.spec.name if follows_a_trained_tower else own.spec.settings.path, own.spec.dtype
