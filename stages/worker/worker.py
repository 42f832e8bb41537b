"""A `Worker` is one rank of a worker group. It holds its models' engines, and does what the plan's steps ask."""

# `Worker._engine` takes protocols, which mypy refuses for a `type[...]` though `isinstance` accepts them.
# mypy: disable-error-code="type-abstract"

import hashlib
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import scrub
from stages.batch import Batch
from stages.engines import base
from stages.engines.base import Bucket, Engine, EngineLost, Meter, ModelSpec, Part, RankContext, StaleWeights, drain
from stages.engines.requests import Completion, Request
from stages.engines.workload import Workload
from stages.metrics.counters import PeakMemory, Traffic
from stages.metrics.profiler import profiled
from stages.ops.call import Outcome, call_stage
from stages.processes.failures import shortened
from stages.rewards.engine import CallableEngine
from stages.rewards.reward import Answers, Outage
from stages.stage import Binding, Context
from stages.worker.record_format import Chunk, Draft, digest, has_large_column, write_draft

if TYPE_CHECKING:
    from stages.distributed.transfer import WeightChannel

Address = tuple[str, int]
FileEntry = tuple[str, int, str]  # path, size and SHA-256
Capability = TypeVar("Capability")
HASHING_THREADS = 4


@dataclass(frozen=True)
class Failure:
    """A `Failure` is an exception as text, so that the driver needs neither torch nor a user's modules to read it."""

    kind: Literal["refusal", "engine_lost", "not_finite", "error"]
    message: str
    traceback: str


@dataclass(frozen=True)
class Report:
    value: Any
    failure: Failure | None
    seconds: float
    meter: Meter
    peak_bytes: int
    traffic: dict[str, int] = field(default_factory=dict)  # the host's packets since this rank last told of them
    device_bytes: int = 0  # on a GPU, what all its processes held


@dataclass(frozen=True)
class StageCall:
    """A `StageCall` has what a rank needs to run a stage, beside its rows."""

    stage: Binding
    config: Config
    episode: int
    phase: str
    versions: range  # the versions of the weights that the stage may compute with
    planned_episodes: int = 0  # where an update's learning-rate schedule ends
    answers: Answers | None = None  # the rewards that a function or service gave before an outage
    episodes_left: int | None = None  # counting this one; set if the steps per episode have changed
    chunk: Chunk | None = None  # set for an inference stage


class Worker:
    def __init__(self, config: Config, rank_context: RankContext) -> None:
        self.config, self.rank_context = config, rank_context
        self.engines: dict[str, Engine] = {}
        self._writers: dict[str, Callable[[], list[Path]]] = {}
        self._channels: dict[Address, WeightChannel] = {}
        self._peak = PeakMemory(rank_context.device)
        self._traffic = Traffic()

    def perform(self, method: Callable[..., Any], model: str, *args: Any) -> Report:
        """Call one of the methods below, and measure it."""
        computes = method not in (Worker.onload, Worker.offload, Worker.write)  # those run beside the others
        if computes:
            self._peak.reset()
        start, value, failure = time.perf_counter(), None, None
        try:
            value = method(self, model, *args)
        except (Exception, SystemExit) as error:
            failure = describe(error, self.config)
        device_bytes = self._peak.read_device() if computes and not failure else 0
        if computes and not failure and self.rank_context.device == "cuda" and method is not Worker.exchange:
            from stages.distributed.offload import release_memory

            release_memory("cuda")  # the plan counts a step's working memory as free once the step has ended
        meter = Meter()
        if computes and model in self.engines:
            engine = self.engines[model]
            meter, engine.meter = engine.meter, meter
        seconds = time.perf_counter() - start
        traffic = self._traffic.news() if method in (Worker.run, Worker.receive, Worker.close_stream) else {}
        return Report(value, failure, seconds, meter, self._peak.read(), traffic, device_bytes)

    def load(self, model: str, spec: ModelSpec) -> list[str]:
        """Load a model, and return its engine's warnings."""
        if lost := self.engines.pop(model, None):
            lost.close()
        if spec.is_callable:  # a reward is the user's code, which may read any setting
            self.engines[model] = CallableEngine(spec, self.rank_context, self.config)
        else:
            self.engines[model] = base.create_engine(spec, self.rank_context, self.engines.get(spec.shares or ""))
        return list(self.engines[model].warnings)

    def onload(self, model: str, parts: Iterable[Part]) -> None:
        self.engines[model].onload(parts)

    def offload(self, model: str, parts: Iterable[Part]) -> None:
        self.engines[model].offload(parts)

    def run(self, model: str, call: StageCall, batch: Batch) -> Outcome | Draft | Outage:
        engine, stage = self.engines[model], call.stage
        if stage.trains:
            self._engine(model, base.Trainable).planned_episodes = call.planned_episodes
            engine.use_settings(Workload.of(call.config), call.config.models[model].optimizer)
            engine.count_decay_from_the_end(call.episodes_left)
        self._require_version(model, call)
        batch = batch if stage.trains else batch.loaded()  # an update reads only this rank's share
        compute = partial(call_stage, stage, batch, Context(call.config, call.episode, call.phase, engine))
        with profiled(engine, self.config, stage.name, call.episode, call.phase):
            if call.answers is None:
                outcome: Outcome | Outage = compute()
            else:
                outcome = self._engine(model, CallableEngine).unless_away(compute, call.answers)
        if stage.trains:
            engine.version = call.episode
        if call.chunk and isinstance(outcome, Outcome) and has_large_column(outcome):
            is_first_of_replica = self.rank_context.rank % engine.spec.replica_size == 0
            return write_draft(call.chunk, outcome) if is_first_of_replica else Outcome(Batch({}))
        return outcome

    def open_stream(self, model: str, call: StageCall, rollouts: int) -> float:
        self._require_version(model, call)
        return self._engine(model, base.StreamingGenerator).open_stream(rollouts)

    def exchange(self, model: str, requests: dict[int, Request]) -> dict[int, Completion]:
        return self._engine(model, base.StreamingGenerator).exchange(requests)

    def close_stream(self, model: str) -> None:
        self._engine(model, base.StreamingGenerator).close_stream()

    def skip_update(self, model: str, episode: int) -> None:
        """Advance the model's version for an episode that has no samples."""
        self.engines[model].version = episode

    def measure_flops(self, model: str) -> float:
        from stages.metrics.probes import measure_flops

        return measure_flops(self.rank_context.device, self.engines[model].spec.dtype)

    def take_from(self, model: str, source: str) -> None:
        """Sync `model` from `source`, which is in the same worker group."""
        spec = self.engines[model].spec
        buckets = iter(()) if spec.shares else self._buckets(source, adapters_only=spec.adapters is not None)
        self._receive(model, buckets, self.engines[source].version)

    def open_store(self, model: str, host: str) -> Address:
        from stages.distributed.process_group import open_store

        return host, open_store(host)

    def send(self, model: str, address: Address, size: int, device: str, adapters_only: bool = False) -> None:
        buckets = self._buckets(model, adapters_only)
        if self.rank_context.rank == 0:
            self._channel(address, 0, size, device).send(buckets)
        drain(buckets)

    def receive(self, model: str, address: Address, size: int, device: str, version: int) -> None:
        self._receive(model, self._channel(address, 1 + self.rank_context.rank, size, device).receive(), version)

    def close_channel(self, model: str, address: Address, serves_its_store: bool) -> None:
        """Drop a channel after the loss of the worker group at its other end."""
        from stages.distributed.process_group import close_store

        if channel := self._channels.pop(address, None):
            channel.abort()
        if serves_its_store:
            close_store(address[1])

    def write_weights(self, model: str, folder: Path, adapters_only: bool = False) -> None:
        from stages.distributed.transfer import write_buckets

        buckets = self._buckets(model, adapters_only)
        if self.rank_context.rank == 0:
            write_buckets(buckets, folder)
        drain(buckets)

    def read_weights(self, model: str, folder: Path, version: int) -> None:
        from stages.distributed.transfer import read_buckets

        self._receive(model, read_buckets(folder), version)

    def set_aside(self, model: str, folder: Path) -> None:
        self._engine(model, base.Receiver).set_aside(folder)

    def put_back(self, model: str, folder: Path, version: int) -> None:
        self._engine(model, base.Receiver).put_back(folder, version)

    def export_the_start(self, model: str, folder: Path) -> None:
        """Export `model` as it was before training, from its files. One rank does this alone."""
        from stages.backends.training.export import export_checkpoint

        export_checkpoint(self.engines[model].spec, self.config, None, folder)

    def snapshot(self, model: str, folder: Path) -> None:
        self._writers[model] = self._engine(model, base.Checkpointed).save(folder)

    def write(self, model: str) -> list[FileEntry]:
        """Write the last snapshot, and wait until its files are on the disk."""
        return [_sealed(file) for file in self._writers.pop(model)()]

    def hash_files(self, model: str, files: list[Path]) -> list[str | None]:
        with ThreadPoolExecutor(HASHING_THREADS) as threads:
            return list(threads.map(digest, files))

    def restore(self, model: str, folder: Path, version: int) -> None:
        self._engine(model, base.Checkpointed).restore(folder)
        self.engines[model].version = version

    def export(self, model: str, folder: Path) -> None:
        self._engine(model, base.Trainable).export(folder)

    def close(self) -> None:
        while self.engines:
            self.engines.popitem()[1].close()

    def _require_version(self, model: str, call: StageCall) -> None:
        if (version := self.engines[model].version) not in call.versions:
            raise StaleWeights(
                f"'{model}' holds the weights of episode {version}, "
                f"but stage '{call.stage.name}' needs those of episode {call.versions[-1]}"
            )

    def _engine(self, model: str, capability: type[Capability]) -> Capability:
        engine = self.engines[model]
        if not isinstance(engine, capability):
            raise TypeError(f"'{model}' is a {engine.spec.kind} model, which is no {capability.__name__}")
        return engine

    def _buckets(self, model: str, adapters_only: bool) -> Iterator[Bucket]:
        if adapters_only:
            return self._engine(model, base.Adapted).adapter_buckets()
        return self._engine(model, base.Checkpointed).weight_buckets()

    def _receive(self, model: str, buckets: Iterator[Bucket], version: int) -> None:
        try:
            self._engine(model, base.Receiver).receive_weights(buckets, version)
        except EngineLost:
            drain(buckets)  # the peers are in these collectives, and they are not lost
            raise

    def _channel(self, address: Address, rank: int, size: int, device: str) -> "WeightChannel":
        from stages.distributed.transfer import WeightChannel

        if address not in self._channels:
            timeout_s = collective_timeout_s(self.config)
            self._channels[address] = WeightChannel(*address, rank, size, device, timeout_s)
        return self._channels[address]


def collective_timeout_s(config: Config) -> float:
    """Return a timeout longer than the driver's own, since the driver can say who was waiting for whom."""
    return max(config.runtime.step_timeout_s, config.runtime.start_timeout_s) + 60


def trace_and_text(error: BaseException, config: Config) -> tuple[str, str]:
    """Return an error's traceback and its message, short enough to show and without secrets."""
    whole = "".join(traceback.format_exception(error)), str(error)
    # Secrets go before the texts are cut, since half of one would no longer be recognised.
    trace, text = (shortened(scrub(one, config)) for one in whole)
    return trace, text


def describe(error: BaseException, config: Config) -> Failure:
    trace, text = trace_and_text(error, config)
    if isinstance(error, Refusal):
        return Failure("refusal", text, trace)
    message = f"{type(error).__name__}: {text}"
    if isinstance(error, FloatingPointError):
        return Failure("not_finite", message, trace)
    return Failure("engine_lost" if isinstance(error, EngineLost) else "error", message, trace)


def _sealed(file: Path) -> FileEntry:
    with open(file, "rb") as stream:
        os.fsync(stream.fileno())
        return str(file), file.stat().st_size, hashlib.file_digest(stream, "sha256").hexdigest()
