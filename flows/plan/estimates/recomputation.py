"""`choose_recomputation` finds how many layers each trainer recomputes, where the settings leave that open."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from flows.plan.estimates.footprint import Footprint
from flows.plan.estimates.memory import Memory
from flows.plan.types import Hardware, Placed, Placement
from stages.models.shape import Shape


def choose_recomputation(
    placement: Placement, shapes: dict[str, Shape], config: Config, hardware: Hardware
) -> Placement:
    """Return `placement`, with `recomputed_layers` in the settings of each trainer for which it is chosen."""
    models, memory = dict(placement.models), None
    for name, placed in placement.models.items():
        if placed.spec.trains and name in shapes:
            _check_stated_layers(placed, shapes[name])
        if not (placed.spec.trains and is_left_open(placed.spec.settings, hardware)):
            continue
        if name not in shapes:  # with no sizes to go by, the choice that takes least memory is the safe one
            models[name] = _with_settings(placed, gradient_checkpointing=True)
            continue
        memory = memory or Memory(placement, shapes, config, hardware)
        stay = placement.models if config.runtime.offload == "never" else [name]
        held = {(model, part) for model in stay for part in placement.models[model].spec.parts}
        resident = max(memory.level(slot, held) for slot in memory.distinct(placed.places))
        models[name] = with_fewest_layers(memory.footprints[name], resident).placed
    return replace(placement, models=models)


def is_left_open(settings: ModelConfig, hardware: Hardware) -> bool:
    """Return whether the planner decides what a trainer recomputes. It does not on CPU slots."""
    is_unset = settings.gradient_checkpointing is None and settings.recomputed_layers is None
    return is_unset and hardware.device == "cuda"


def with_fewest_layers(footprint: Footprint, resident: float) -> Footprint:
    """Return a trainer's footprint with the fewest recomputed layers that fit beside `resident` bytes.

    If no number leaves `plan.headroom` free, or the GPU's size is unknown, all are recomputed.
    """
    room = (footprint.hardware.slot_bytes or 0) * (1 - footprint.config.plan.headroom) - resident
    most = len(footprint.shape.layers) if footprint.shape.recomputable else 0

    def recomputing(layers: int) -> Footprint:
        return replace(footprint, placed=_with_settings(footprint.placed, recomputed_layers=layers))

    def fits(layers: int) -> bool:
        return sum(recomputing(layers).computing(trains=True).values()) <= room

    if fits(0):
        return recomputing(0)
    return recomputing(bisect_left(range(most), True, key=fits) if fits(most) else most)


def _with_settings(placed: Placed, **changes: Any) -> Placed:
    return replace(placed, spec=replace(placed.spec, settings=replace(placed.spec.settings, **changes)))


def _check_stated_layers(placed: Placed, shape: Shape) -> None:
    spec, most = placed.spec, len(shape.layers) if shape.recomputable else 0
    if (spec.settings.recomputed_layers or 0) > most:
        raise Refusal(
            f"models.{spec.name}.recomputed_layers is {spec.settings.recomputed_layers}, but '{spec.settings.path}' "
            f"has {most} layers that can be recomputed."
        )
