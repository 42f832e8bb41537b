"""What every engine offers to stages and to the worker. This file does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from conf.schema import Config, ModelConfig, SamplingConfig
from stages.batch import Batch, Ragged
from stages.engines.sync_policy import SyncPolicy

if TYPE_CHECKING:
    from torch import Tensor

Kind = Literal["trainer", "frozen", "sampler", "sglang", "callable"]
Head = Literal["lm", "value", "score"]
Part = Literal["weights", "optimizer", "kv_cache"]
Bucket = list[tuple[str, "Tensor"]]  # whole tensors under transformers' names; a tied weight comes once

PARTS: dict[Kind, tuple[Part, ...]] = {
    "trainer": ("weights", "optimizer"),
    "frozen": ("weights",),
    "sampler": ("weights", "kv_cache"),
    "sglang": ("weights", "kv_cache"),
    "callable": (),
}


class NotResident(RuntimeError):
    """A computation was asked of a part that is offloaded."""


class StaleWeights(RuntimeError):
    """A receiver's version or checksum is not its source's."""


class EngineLost(RuntimeError):
    """A process that an engine owns has died. Loading the model again may fix it."""


@dataclass(frozen=True)
class ModelSpec:
    """A model's settings, with what the plan decided for it."""

    name: str
    settings: ModelConfig
    kind: Kind
    head: Head = "lm"
    dtype: Literal["fp32", "bf16"] = "fp32"
    source: str | None = None  # the trainer that it is synced from
    # The trainer in this process whose weights it uses in place of a copy: as they are if that is its
    # `source`, else without their LoRA adapters. Such a model has no `weights` part of its own.
    shares: str | None = None

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for part in PARTS[self.kind] if not (self.shares and part == "weights"))

    @property
    def tp_size(self) -> int:
        """Consecutive ranks, this many at a time, form one replica and are given the same rows."""
        return self.settings.tensor_model_parallel_size

    @property
    def trains(self) -> bool:
        return self.kind == "trainer"

    @property
    def is_callable(self) -> bool:
        """Whether it is a function or a service, which has no weights and takes no slot."""
        return self.kind == "callable"

    @property
    def in_server(self) -> bool:
        """Whether it lives in a server that the first rank of each replica owns, and that batches for itself."""
        return self.kind == "sglang"

    @property
    def generates(self) -> bool:
        return self.kind in ("sampler", "sglang")

    @property
    def sync_policy(self) -> SyncPolicy:
        return SyncPolicy(self.settings.sync_frequency, self.trains, bool(self.source), self.generates, self.in_server)

    @property
    def discards_weights(self) -> bool:
        """Whether only a sync undoes an offload. SGLang keeps no copy, unless it lags and so needs its own version."""
        return self.in_server and self.source is not None and not self.sync_policy.lags

    @property
    def zero_stage(self) -> int:
        """As it runs. In bf16 a trainer's stage 0 runs as 2, the lowest at which ZeRO adds gradients up in fp32."""
        needs_fp32_sums = self.kind == "trainer" and self.dtype == "bf16"
        return self.settings.zero_stage or (2 if needs_fp32_sums else 0)

    @property
    def sharded_forward(self) -> bool:
        """Whether a forward pass is a collective of all replicas, so that each must get the same calls."""
        return self.kind in ("trainer", "frozen") and self.settings.zero_stage == 3

    lockstep = sharded_forward  # its first name


@dataclass(frozen=True)
class RankContext:
    """Where an engine runs: one rank of a worker group, whose ranks are torch's default process group."""

    config: Config
    scratch: Path  # node-local, this process's own, removed when it ends
    device: Literal["cpu", "cuda"] = "cpu"  # on CUDA, the process's current device
    rank: int = 0
    world_size: int = 1
    device_ids: tuple[str, ...] = ()  # for each rank, its GPU as CUDA_VISIBLE_DEVICES names it on its own node


Site = RankContext  # its first name


@dataclass
class Meter:
    """What one rank did since the worker last read it."""

    tokens: int = 0
    flops: float = 0.0
    wait_s: float = 0.0  # until the last peer reached a collective
    transmit_s: float = 0.0  # inside collectives, once all were there
    profiled: bool = False  # torch's profiler slowed it


class Engine:
    """A loaded model. It starts with all its parts resident."""

    def __init__(self, spec: ModelSpec, site: RankContext) -> None:
        self.spec, self.rank_context = spec, site
        self.resident: set[Part] = set(spec.parts)
        self.version = 0  # the episodes of updates that its weights hold
        self.meter = Meter()
        self.warnings: list[str] = []  # from loading; the driver logs the first rank's

    @property
    def site(self) -> RankContext:
        """`rank_context` under its first name."""
        return self.rank_context

    def onload(self, parts: Iterable[Part]) -> None:
        """Returns when the parts are back. A part that is resident already is left alone."""
        for part in parts:
            if part not in self.resident:
                self._onload(part)
                self.resident.add(part)

    def offload(self, parts: Iterable[Part]) -> None:
        """Returns when the memory is free."""
        for part in parts:
            if part in self.resident:
                self.resident.remove(part)
                self._offload(part)

    def require(self, *parts: Part) -> None:
        if missing := [part for part in parts if part not in self.resident]:
            raise NotResident(f"'{self.spec.name}' cannot compute: its {' and '.join(missing)} are not resident")

    def measured_bytes(self) -> dict[str, int]:
        """This rank's tensors by what they are: `weights`, `gradients`, `optimizer`, `kv_cache`."""
        return {}

    def close(self) -> None:
        """Ends the processes and removes the files that it owns."""

    def _onload(self, part: Part) -> None:
        raise NotImplementedError

    def _offload(self, part: Part) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Generated:
    response_ids: Ragged  # int32, with the EOS token if one was sampled
    logprobs: Ragged  # float32, at the temperature (1 when greedy), not renormalised for top-p or top-k
    finish_reason: tuple[str, ...]  # `stop` or `length`
    version: int


class Generator(Protocol):
    """Kinds `sampler` and `sglang`, for a stage that needs `sampling`."""

    def generate(self, prompt_ids: Ragged, seeds: np.ndarray, sampling: SamplingConfig) -> Generated:
        """One response for each row. A row's seed alone decides its random draws."""

    def decode(self, token_ids: Ragged) -> tuple[str, ...]:
        """Text without stop tokens, padding or the frame of a turn. An id that the tokenizer lacks gives no text."""


class Predictor(Protocol):
    """Kinds `frozen` and `trainer`, and `callable` for scores. All results are float32."""

    def logprobs(self, batch: Batch, temperature: float) -> Ragged:
        """Of each of `response_ids`, given `prompt_ids` and the response before it."""

    def values(self, batch: Batch) -> Ragged:
        """Of the state in which each of `response_ids` was chosen."""

    def scores(self, batch: Batch) -> np.ndarray:
        """One for each row, from the text of `prompt` and `response`, by the model's own tokenizer and template.

        A function also sees `row`. NaN marks a missing reward.
        """


@dataclass(frozen=True)
class Outputs:
    """A trainer's differentiable fp32 outputs for a micro-batch, by its head. Tokens lie end to end, row by row."""

    logprobs: Tensor | None = None  # [response tokens]
    entropy: Tensor | None = None  # [response tokens], when asked for
    values: Tensor | None = None  # [response tokens]
    scores: Tensor | None = None  # [rows]


# Gives a micro-batch's share of the loss, already divided by the mini-batch's global count, and sums to report.
LossFunction = Callable[[Batch, Outputs], tuple["Tensor", dict[str, "Tensor"]]]


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    lr: float
    skipped: bool  # the gradient was not finite; weights and optimizer are as they were
    sums: dict[str, float] = field(default_factory=dict)  # over all micro-batches and replicas


class Trainable(Protocol):
    """Kind `trainer`. Every method is a collective of the worker group."""

    def step(
        self,
        batch: Batch,
        loss: LossFunction,
        *,
        temperature: float = 1.0,
        entropy: bool = False,
        whole_groups: bool = False,
    ) -> StepResult:
        """One optimizer step. Every rank passes the same whole mini-batch, and takes its own share of it.

        Rows with one `sample_id`, or with `whole_groups` one `group_id`, stay in one micro-batch.
        """

    def weight_buckets(self) -> Iterator[Bucket]:
        """The weights, whole on every rank one bucket at a time, with LoRA merged."""

    def save(self, folder: Path) -> Callable[[], list[Path]]:
        """Takes a snapshot that any rank count and ZeRO stage can restore, and returns what writes it.

        The returned function uses no collective and no live tensor, so it may run beside later steps.
        It gives the files that this rank wrote.
        """

    def restore(self, folder: Path) -> None:
        """Weights, optimizer and learning-rate schedule."""

    def export(self, folder: Path) -> None:
        """The model and its tokenizer, for transformers alone. It needs only `weights` resident."""


class Receiver(Protocol):
    """Kinds `frozen`, `sampler` and `sglang`."""

    def receive_weights(self, buckets: Iterator[Bucket], version: int) -> None:
        """Takes every weight, checks that it arrived, and drops all caches. It needs only `weights` resident.

        Every rank drains `buckets`. A missing or unknown name raises. A model that `shares` gets no buckets.
        """
