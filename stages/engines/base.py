"""This module defines `Engine`, and a protocol for each thing that an engine can do. It does not import torch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

import numpy as np

from conf.schema import SamplingConfig
from conf.schema.optimizer import OptimizerConfig
from stages.batch import Batch, Ragged
from stages.engines.kinds import KINDS, ModelSpec, Part
from stages.engines.requests import Completion, Request
from stages.engines.settings import EngineSettings
from stages.engines.workload import Workload

if TYPE_CHECKING:
    from torch import Tensor

Bucket = list[tuple[str, "Tensor"]]  # whole tensors under transformers' names; a tied weight comes once


def drain(buckets: Iterator[Bucket]) -> None:
    """Consume the remaining buckets. Each comes from a collective, so even a rank that needs none must take part."""
    deque(buckets, maxlen=0)


class NotResident(RuntimeError):
    """An engine was asked to compute with a part that is offloaded."""


class StaleWeights(RuntimeError):
    """A receiver's version or checksum is not its source's."""


class EngineLost(RuntimeError):
    """A process that an engine owns has died. Loading the model again may fix it."""


@dataclass(frozen=True)
class RankContext:
    """A `RankContext` places an engine on one rank of a worker group, which is torch's default process group."""

    settings: EngineSettings
    scratch: Path  # node-local, this process's own, removed when it ends
    device: Literal["cpu", "cuda", "meta"] = "cpu"  # on CUDA, the process's current device; `meta` rehearses it
    rank: int = 0
    world_size: int = 1
    device_ids: tuple[str, ...] = ()  # for each rank, its GPU as CUDA_VISIBLE_DEVICES names it on its own node


@dataclass
class Meter:
    """A `Meter` counts what one rank did since the worker last read it."""

    tokens: int = 0
    flops: float = 0.0
    images: int = 0  # that a vision tower has encoded
    wait_s: float = 0.0  # until the last peer reached a collective
    transmit_s: float = 0.0  # inside collectives, once all were there
    profiled: bool = False  # whether torch's profiler slowed the work


class Engine:
    """An `Engine` is a loaded model. It starts with all its parts resident on the device."""

    def __init__(self, spec: ModelSpec, rank_context: RankContext) -> None:
        self.spec, self.settings, self.rank_context = spec, rank_context.settings, rank_context
        self.workload = self.settings.workload.for_model(spec, rank_context.world_size)
        self.resident: set[Part] = set(spec.parts)
        self.version = 0  # the number of episodes whose updates the weights hold
        self.meter = Meter()
        self.warnings: list[str] = []  # from loading; the driver logs the first rank's
        self.last_error = "its score is not finite"  # the cause of the newest missing reward

    def use_settings(self, workload: Workload, optimizer: OptimizerConfig) -> None:
        """Take the settings of the next update. In a replay they may be older than those it was loaded with."""
        self.spec = replace(self.spec, settings=replace(self.spec.settings, optimizer=optimizer))
        self.workload = workload.for_model(self.spec, self.rank_context.world_size)

    def count_decay_from_the_end(self, episodes_left: int | None) -> None:
        """Place a learning-rate decay by the episodes left, for a run whose steps per episode have changed."""

    def onload(self, parts: Iterable[Part]) -> None:
        """Bring `parts` back to the device, and wait for them. A part that is already resident is left alone."""
        for part in parts:
            if part not in self.resident:
                self._onload(part)
                self.resident.add(part)

    def offload(self, parts: Iterable[Part]) -> None:
        """Move `parts` off the device, and wait until their memory is free."""
        for part in parts:
            if part in self.resident:
                self.resident.remove(part)
                self._offload(part)

    def require(self, *parts: Part) -> None:
        if missing := [part for part in parts if part not in self.resident]:
            raise NotResident(f"'{self.spec.name}' cannot compute: its {' and '.join(missing)} are not resident")

    def measured_bytes(self) -> dict[str, int]:
        """Return the bytes of this rank's `weights`, `gradients`, `optimizer` and `kv_cache`."""
        return {}

    def close(self) -> None:
        """End the engine's processes, and remove its files."""

    def _onload(self, part: Part) -> None:
        raise NotImplementedError

    def _offload(self, part: Part) -> None:
        raise NotImplementedError


def create_engine(spec: ModelSpec, rank_context: RankContext, shared: Engine | None = None) -> Engine:
    """Load a model, which is a collective of the worker group. `shared` is the trainer that `spec.shares` names."""
    if (shared.spec.name if shared else None) != spec.shares:
        raise ValueError(f"'{spec.name}' shares the weights of {spec.shares}, and must be given just that engine")
    engine_class = resolve_name(KINDS[spec.kind].engine)
    return engine_class(spec, rank_context, shared) if shared else engine_class(spec, rank_context)


@dataclass(frozen=True)
class Generated:
    """`Generated` holds the new tokens of a batch of responses."""

    response_ids: Ragged  # int32, with the EOS token if one was sampled
    logprobs: Ragged  # float32, at the temperature (1 when greedy), and within the sets of `allowed` if there are any
    finish_reason: tuple[str, ...]  # `stop` or `length`; in a partial rollout, also `unfinished`
    version: int
    cached_tokens: int = 0  # the prompt tokens that came from a cache
    # With `algorithm.replay_routing`: int16 [positions, layers that have experts, experts per token]. A row has the
    # positions that no earlier round had, so a whole response has all but its last token's.
    experts: Ragged | None = None
    allowed: Ragged | None = None  # as stages/engines/allowed.py describes


class Model(Protocol):
    """`Model` lists what a stage may read of any engine."""

    spec: ModelSpec
    rank_context: RankContext
    version: int


class Generator(Model, Protocol):
    """A stage that needs `sampling` gets a `Generator`, of kind `sampler` or `sglang`."""

    max_length: float  # the most tokens of a prompt and its response

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        """Return the completion of each request."""

    def generate(
        self,
        prompt_ids: Ragged,
        seeds: np.ndarray,
        sampling: SamplingConfig,
        begun: Ragged | None = None,
        image_spans: Ragged | None = None,
    ) -> Generated:
        """Sample one response for each prompt, with log-probabilities over the whole vocabulary.

        A prompt's seed alone decides its draws. Given `begun`, the responses so far, the result has only their next
        `sampling.tokens_per_round` tokens. Prompts with images need their column `image_spans`.
        """

    def decode(self, token_ids: Ragged) -> tuple[str, ...]:
        """Return the texts without stop tokens, padding or the frame of a turn. An unknown id gives no text."""


@runtime_checkable
class StreamingGenerator(Protocol):
    """A `StreamingGenerator` takes requests at any time, as rollouts of several turns make them."""

    def open_stream(self, rollouts: int) -> float:
        """Allocate the cache for about `rollouts` rollouts, and return the most tokens that one may have."""

    def exchange(self, requests: dict[int, Request]) -> dict[int, Completion]:
        """Add requests under their tickets, work for a moment on all in flight, and return those that have ended."""

    def close_stream(self) -> None:
        """Drop the requests that have not ended. The weights may change only after this."""


class Scorer(Model, Protocol):
    """A stage that needs `scores` gets a `Scorer`, of kind `frozen`, `trainer` or `callable`."""

    last_error: str

    def scores(self, batch: Batch) -> np.ndarray:
        """Return one float32 for each row, from the text of `prompt` and `response` in the model's own template.

        A function also sees `row`. NaN marks a missing reward.
        """


class Predictor(Scorer, Protocol):
    """A stage that needs `logprobs` or `values` gets a `Predictor`, of kind `frozen` or `trainer`."""

    def logprobs(self, batch: Batch, temperature: float, alike: Sequence[int] = ()) -> Ragged:
        """Return the float32 log-probability of each of `response_ids`, given the tokens before it.

        The ids in `alike` count as one token: each of them gets the probability of them all.
        """

    def values(self, batch: Batch) -> Ragged:
        """Return the float32 value of the state in which each of `response_ids` was chosen."""


@dataclass(frozen=True)
class Outputs:
    """`Outputs` are a trainer's differentiable fp32 results for a micro-batch. Tokens lie end to end, row by row."""

    logprobs: Tensor | None = None  # [response tokens]
    entropy: Tensor | None = None  # [response tokens], when asked for
    values: Tensor | None = None  # [response tokens]
    scores: Tensor | None = None  # [rows]


# It returns a micro-batch's share of the loss, already divided by the mini-batch's global count, and sums to report.
LossFunction = Callable[[Batch, Outputs], tuple["Tensor", dict[str, "Tensor"]]]


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    lr: float
    skipped: bool  # the gradient was not finite; weights and optimizer are as they were
    sums: dict[str, float] = field(default_factory=dict)  # over all micro-batches and replicas


@runtime_checkable
class Checkpointed(Protocol):
    """Every engine that runs on torch is `Checkpointed`. Each method is a collective of the worker group."""

    def weight_buckets(self) -> Iterator[Bucket]:
        """Yield the weights a bucket at a time, whole on every rank, with LoRA merged."""

    def write_weights(self, folder: Path) -> None:
        """Write the buckets from rank 0, for a receiver to read."""

    def save(self, folder: Path) -> Callable[[], list[Path]]:
        """Take a snapshot that any rank count and ZeRO stage can restore, and return a function that writes it.

        The returned function uses no collective and no live tensor, so it may run beside later steps.
        It gives the files that this rank wrote.
        """

    def restore(self, folder: Path) -> None:
        """Load the weights, and a trainer's optimizer and learning-rate schedule."""


@runtime_checkable
class Trainable(Predictor, Checkpointed, Protocol):
    """A stage that `trains` gets a `Trainable`, of kind `trainer`. Each method is a collective of its ranks."""

    planned_episodes: int  # where a decay with no `decay_steps` ends
    balances_experts: bool  # each row then adds a term of the routers to the loss

    def logprobs_in_shares(self, batch: Batch, temperature: float) -> Ragged:
        """Return what `logprobs` does, where every rank passes the same batch and computes only its share of it."""

    def step(
        self,
        batch: Batch,
        loss: LossFunction,
        *,
        temperature: float = 1.0,
        entropy: bool = False,
        whole_groups: bool = False,
        only: np.ndarray | None = None,
    ) -> StepResult:
        """Take one optimizer step. Every rank passes the same whole mini-batch, and trains on its share of it.

        Rows with one `sample_id`, or with `whole_groups` one `group_id`, stay in one micro-batch.
        `only` marks the rows to compute, where the loss of the others is 0. Without any, the step has a gradient of 0.
        """

    def export(self, folder: Path) -> None:
        """Write the model and its tokenizer, for transformers to load. Only `weights` need be resident."""


@runtime_checkable
class Adapted(Protocol):
    """A `trainer` with LoRA is `Adapted`."""

    def adapter_buckets(self) -> Iterator[Bucket]:
        """Yield only the trained tensors, whole on every rank. This is a collective of the worker group."""


@runtime_checkable
class Receiver(Protocol):
    """A `Receiver` takes a trainer's weights. It is of kind `frozen`, `sampler` or `sglang`."""

    def receive_weights(self, buckets: Iterator[Bucket], version: int) -> None:
        """Take every weight, check that it arrived, and drop all caches. Only `weights` need be resident.

        Every rank drains `buckets`. A missing or unknown name raises. A model that `shares` gets no buckets,
        and one with `adapters` gets only those.
        """

    def set_aside(self, folder: Path) -> None:
        """Keep a copy of the weights for `put_back`, in `folder` or in memory."""

    def put_back(self, folder: Path, version: int) -> None: ...
