"""This module relies on the layers that peft puts into a model."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def plain_name(name: str) -> str:
    """Return a parameter's name without the levels that peft's layers add."""
    return name.replace(".base_layer.", ".").replace(".default.", ".")


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    from peft.tuners.lora import LoraLayer

    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
