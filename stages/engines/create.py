"""Picks an engine by its kind. Each is imported only when asked for, so a reward function never pays for torch."""

from importlib import import_module

from stages.engines.base import Engine, Kind, ModelSpec, RankContext

ENGINES: dict[Kind, tuple[str, str]] = {
    "trainer": ("stages.engines.training.trainer", "Trainer"),
    "frozen": ("stages.engines.forward.frozen", "FrozenModel"),
    "sampler": ("stages.engines.sampling.sampler", "Sampler"),
    "sglang": ("stages.engines.sglang", "SglangEngine"),
    "callable": ("stages.rewards.engine", "CallableEngine"),
}


def create_engine(spec: ModelSpec, rank_context: RankContext, shared: Engine | None = None) -> Engine:
    """Loads a model: a collective of the worker group. `shared` is the trainer that `spec.shares` names."""
    if (shared.spec.name if shared else None) != spec.shares:
        raise ValueError(f"'{spec.name}' shares the weights of {spec.shares}, and must be given just that engine")
    module, name = ENGINES[spec.kind]
    engine_class = getattr(import_module(module), name)
    engine: Engine = engine_class(spec, rank_context, shared) if shared else engine_class(spec, rank_context)
    return engine
