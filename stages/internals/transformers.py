"""This module applies transformers' private rules for how a model's tensors lie in its files, in both directions.

A stored tensor may have another name than in the model, or be one of many that make one, as an expert's is. Each
group is converted alone, so no more than a layer's experts are in memory at once.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from stages.model_files.tensors import StoredModel


def ignored_on_load(model: Any) -> list[str]:
    """Return the patterns of the stored tensors that transformers itself would drop in silence."""
    found = (getattr(module, "_keys_to_ignore_on_load_unexpected", None) for module in model.modules())
    return [pattern for patterns in found for pattern in patterns or ()]


def kept_in_fp32(model: Any) -> Iterable[str]:
    """Return the patterns of the tensors that stay in fp32 in any dtype, such as the bias that chooses experts."""
    return getattr(model, "_keep_in_fp32_modules_strict", None) or ()


def attention_of(config: Any) -> str:
    return str(config._attn_implementation)


def use_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def stored_shapes_of(model: Any) -> dict[str, tuple[int, ...]]:
    """Return the shapes that transformers would save for a model, which needs no weights. A tied one comes once."""
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    state = {name: tensor.to("meta") for name, tensor in model.state_dict().items() if name not in tied}
    return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, state).items()}


@dataclass
class TensorGroup:
    """A `TensorGroup` is some stored tensors, and the model's tensors that are made from them."""

    keys: dict[str, str | None] = field(default_factory=dict)  # each with the converter's pattern that it matches
    converter: Any = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


class TensorLayout:
    """A `TensorLayout` maps a model without adapters to its files. `renames` adds to transformers' own renamings."""

    def __init__(self, model: Any, stored: StoredModel, renames: dict[str, str]) -> None:
        self._model, self.stored = model, stored
        self.unused: list[str] = []
        self._groups: dict[str, TensorGroup] = {}
        self._last: dict[str, Tensor] = {}
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        state, prefix = model.state_dict(), model.base_model_prefix
        groups: dict[str, TensorGroup] = {}
        for key in sorted(stored.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(renames.get(key, key), renamings, converters, prefix, state)
            if name not in state:
                name, pattern = rename_source_key(key, [], [], prefix, state)
            if name not in state or (pattern is None and name in groups):
                self.unused.append(key)
            else:
                groups.setdefault(name, TensorGroup(converter=by_pattern.get(pattern))).keys[key] = pattern
        self._used_rules = [rule for rule in rules if rule.was_used()]
        for name, group in groups.items():
            made = self._convert(name, group, lambda key: torch.empty(stored.shapes[key], device="meta"))
            group.shapes = {target: tuple(tensor.shape) for target, tensor in made.items()}
            self._groups |= dict.fromkeys(made, group)

    def __contains__(self, name: str) -> bool:
        return name in self._groups

    def shape(self, name: str) -> tuple[int, ...]:
        return self._groups[name].shapes[name]

    def keys(self, name: str) -> list[str]:
        """Return the names of the stored tensors that the model's tensor `name` is made from."""
        return list(self._groups[name].keys)

    def is_converted(self, name: str) -> bool:
        """Return whether `read` computes the tensor from stored ones, and does not just map one."""
        return self._groups[name].converter is not None

    def read(self, name: str) -> Tensor:
        if name not in self._last:
            group = self._groups[name]
            self._last = self._convert(next(iter(group.shapes)), group, self.stored.read)
        return self._last.pop(name)

    def as_stored(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yield the model's tensors, named and split as in its files. One that was not in them keeps its name."""
        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            group = self._groups.get(name)
            if group is None or group.converter is None:
                yield next(iter(group.keys)) if group else name, tensor
                continue
            waiting[name] = tensor
            if waiting.keys() >= group.shapes.keys():
                self._model._weight_conversions = self._used_rules
                parts = revert_weight_conversion(self._model, {one: waiting.pop(one) for one in group.shapes})
                for key, part in parts.items():
                    short = key.removeprefix(f"{self._model.base_model_prefix}.")
                    key = short if short in group.keys else key
                    # Qwen3-VL's files hold the experts transposed. transformers reads that, but does not restore it.
                    if part.dim() == 3 and part.shape != self.stored.shapes.get(key) == part.mT.shape:
                        part = part.mT
                    yield key, part.clone(memory_format=torch.contiguous_format)

    def _convert(self, name: str, group: TensorGroup, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if group.converter is None:
            return {name: read(next(iter(group.keys)))}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.keys.items():
            converter.add_tensor(name, key, pattern, read(key))
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {target: tensor[0] if isinstance(tensor, list) else tensor for target, tensor in made.items()}
