"""A `Tally` counts the bytes of the meta tensors that are alive, and of the collectives."""

import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType

import torch
from torch import Tensor

from stages.internals.meta_device import backward_node
from stages.rehearsal.calls import Collective, StepUsage

BLOCK_BYTES = 512  # CUDA's allocator rounds each size up to this
# An allocation is credited to the innermost caller outside these.
PASSED_OVER = ("torch.", "deepspeed.utils.nvtx", "stages.internals.meta_device", "stages.rehearsal.counting")


@dataclass
class _Storage:
    reference: "weakref.ref[torch.UntypedStorage]"
    origin: str | None  # None for one that a real run would not have on the device
    size: int = 0


class Tally:
    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}
        self._by_origin: Counter[str] = Counter()
        self._total, self._counting = 0, True
        self.reset()

    def reset(self) -> None:
        self._collectives: dict[tuple[str, int], list[int]] = defaultdict(list)
        self._peak, self._where, self._held = self._total, "its start", dict(self._by_origin)

    def measurement(self, work: str) -> StepUsage:
        held = dict(Counter({origin: size for origin, size in self._held.items() if size}).most_common())
        collectives = (Collective(*key, len(sizes), sum(sizes), max(sizes)) for key, sizes in self._collectives.items())
        return StepUsage(self._peak, self._where, held, tuple(collectives), work)

    @contextmanager
    def off_the_device(self) -> Iterator[None]:
        """Do not count the tensors made in this block, which a real run has in host memory, or with no data."""
        before, self._counting = self._counting, False
        try:
            yield
        finally:
            self._counting = before

    def add_tensor(self, tensor: Tensor, is_placeholder: bool) -> None:
        storage = tensor.untyped_storage()
        if (known := self._storages.get(id(storage))) is None:
            origin = _caller() if self._counting and not is_placeholder else None
            known = _Storage(weakref.ref(storage, partial(self._free, id(storage))), origin)
            self._storages[id(storage)] = known
        self._resize(known, storage.nbytes())

    def add_collective(self, name: str, ranks: int, size: int) -> None:
        if ranks > 1:
            self._collectives[name, ranks].append(size)

    def recount(self) -> None:
        """Read all storages' sizes again, since an offload or an onload resizes them with no operator."""
        for known in list(self._storages.values()):
            if (storage := known.reference()) is not None:
                self._resize(known, storage.nbytes(), "its end")

    def _free(self, key: int, _reference: object) -> None:
        self._resize(self._storages.pop(key), 0)

    def _resize(self, known: _Storage, size: int, where: str | None = None) -> None:
        size += -size % BLOCK_BYTES
        if known.origin is None or size == known.size:
            return
        self._by_origin[known.origin] += size - known.size
        self._total += size - known.size
        known.size = size
        if self._total > self._peak:
            self._peak, self._where, self._held = self._total, where or known.origin, dict(self._by_origin)


def _caller() -> str:
    """Name the code that allocates, as in `deepspeed: DeepSpeedZeroOptimizer.step` or `autograd: MulBackward0`."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module == "torch.autograd.graph" and (node := backward_node()):
            return f"autograd: {node}"
        if not module.startswith(PASSED_OVER):
            package, function = module.partition(".")[0], frame.f_code.co_qualname.partition(".<locals>")[0]
            return f"{'rota' if package == 'stages' else package}: {function}"
        frame = frame.f_back
    return "torch"
