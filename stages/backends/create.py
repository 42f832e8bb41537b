"""Loads the engine that a model's kind names."""

from pkgutil import resolve_name

from stages.engines.base import Engine, ModelSpec, RankContext
from stages.engines.kinds import KINDS


def create_engine(spec: ModelSpec, rank_context: RankContext, shared: Engine | None = None) -> Engine:
    """Loads a model: a collective of the worker group. `shared` is the trainer that `spec.shares` names."""
    if (shared.spec.name if shared else None) != spec.shares:
        raise ValueError(f"'{spec.name}' shares the weights of {spec.shares}, and must be given just that engine")
    engine_class = resolve_name(KINDS[spec.kind].engine)
    engine: Engine = engine_class(spec, rank_context, shared) if shared else engine_class(spec, rank_context)
    return engine
