"""`SglangEngine` is the generator whose weights and KV cache live in an SGLang server."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from stages.backends.sglang.handoff import Adapters, Handoff
from stages.backends.sglang.images import ServerImages
from stages.backends.sglang.interpreter import check_compilers, check_sglang, sglang_python
from stages.backends.sglang.sampling import ServerSampling
from stages.backends.sglang.server import Server, server_environment, server_flags
from stages.chat.loading import load_chat, template_options
from stages.distributed.offload import release_memory
from stages.engines.base import Bucket, Engine, ModelSpec, NotResident, Part, RankContext, StaleWeights
from stages.engines.requests import Completion, Request
from stages.engines.responses import Responding
from stages.model_files.folders import model_config, model_folder
from stages.model_files.metadata import positions

MEMORY_TAGS: dict[Part, list[str]] = {"weights": ["weights"], "kv_cache": ["kv_cache", "cuda_graph"]}
FLUSH_WAIT_S = 10
EXCHANGE_WAIT_S = 0.02  # a new request waits this long for the exchange before it
RESERVED_POSITIONS = 8  # SGLang keeps a few positions to itself


class SglangEngine(Engine, Responding):
    """The first rank of each replica owns its server. The others hold nothing, and are given no rows."""

    def __init__(self, spec: ModelSpec, rank_context: RankContext) -> None:
        super().__init__(spec, rank_context)
        check_sglang(spec.settings)
        if rank_context.device == "cuda":
            check_compilers(os.environ)
        self._folder = model_folder(spec.settings)
        self.chat = load_chat(spec.settings, template_options(self.settings.chat))
        self._weights_are_whole = True
        self.server: Server | None = None
        self.max_length = math.inf
        self._threads: ThreadPoolExecutor | None = None
        self._sent: dict[int, Future[list[Completion]]] = {}
        replays = self.settings.replay_routing
        if rank_context.rank % spec.tp_size == 0:
            flags, environment = server_flags(spec, rank_context, self._folder), server_environment(spec, rank_context)
            python = sglang_python(spec.settings)
            cpu_plugin = rank_context.device == "cpu" and (replays or spec.adapters is not None)
            self.server = Server(python, flags, environment, rank_context.scratch, self.settings, cpu_plugin)
        self._handoff = Handoff(spec, rank_context, self._folder, self.server)
        self.warnings += self._handoff.warnings
        if spec.why_merged:
            self.warnings.append(f"Each sync sends merged weights, and not the adapters alone: {spec.why_merged}.")
        self._adapters = Adapters(spec, self._handoff, self.server) if spec.adapters else None
        self._adapters_set_aside: dict[str, Any] = {}
        self._sampling: ServerSampling | None = None
        if self.server:
            model, images = self._handoff.model, ServerImages(self.settings.images, self.server.folder / "images")
            self._sampling = ServerSampling(spec.name, self.server, flags, self.chat, model, replays, images)
        self._token_flops = 2 * sum(shape.numel() for shape in self._handoff.shapes.values())  # for the whole replica

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        """Complete the requests. SGLang heeds their seeds only with `--enable-deterministic-inference`."""
        self.require("weights", "kv_cache")
        if not self._weights_are_whole:
            raise NotResident(f"'{self.spec.name}' cannot generate before a sync: SGLang's weights were discarded")
        if not self._sampling:
            raise ValueError(f"rank {self.rank_context.rank} of '{self.spec.name}' has no server, so it takes no rows")
        if self._adapters:
            self._adapters.check_once()
        replies = self._sampling.send(requests, self._adapters.request_fields if self._adapters else {})
        if not self._threads:  # a stream's later turns need them again
            self._sampling.images.remove_files()
        for request, reply in zip(requests, replies, strict=True):
            self._check_version(reply)
            computed = len(request.input) + len(reply["output_token_logprobs"]) - reply["cached_tokens"]
            self.meter.tokens += computed
            self.meter.flops += computed * self._token_flops
        return [self._sampling.read(request, reply) for request, reply in zip(requests, replies, strict=True)]

    def open_stream(self, rollouts: int) -> float:
        """Start the threads that send one request each. SGLang batches the requests, and finds their caches."""
        self.close_stream()
        self._threads = ThreadPoolExecutor(self.settings.concurrent_rollouts, thread_name_prefix="request")
        return positions(model_config(self.spec.settings)) - RESERVED_POSITIONS

    def exchange(self, requests: dict[int, Request]) -> dict[int, Completion]:
        assert self._threads
        self._sent |= {ticket: self._threads.submit(self.complete, [one]) for ticket, one in requests.items()}
        wait(self._sent.values(), EXCHANGE_WAIT_S, FIRST_COMPLETED)
        ended = [ticket for ticket, future in self._sent.items() if future.done()]
        return {ticket: self._sent.pop(ticket).result()[0] for ticket in ended}

    def close_stream(self) -> None:
        """Leave the server idle, as a sync or an offload needs it."""
        threads, sent = self._threads, self._sent
        self._sent = {}
        if not threads:
            return
        try:
            threads.shutdown(wait=False, cancel_futures=True)
            if any(future.running() for future in sent.values()):
                self._call("/abort_request", {"abort_all": True})
            threads.shutdown()
        finally:
            self._threads = None
        if self._sampling:
            self._sampling.images.remove_files()

    def receive_weights(self, buckets: Iterator[Bucket], version: int) -> None:
        self.require("weights")
        self._weights_are_whole = False
        if self._adapters:
            self._adapters.receive(buckets)
        else:
            self._send_weights(buckets)
        self._take_version(version)

    def set_aside(self, folder: Path) -> None:
        """Keep a copy of the weights in host memory. `folder` stays empty."""
        self.require("weights")
        if self._adapters:
            self._adapters_set_aside = self._adapters.held
        else:
            self._carry_out("set_aside")

    def put_back(self, folder: Path, version: int) -> None:
        self.require("weights")
        self._weights_are_whole = False
        if self._adapters:
            self._adapters.load(self._adapters_set_aside)
            self._adapters_set_aside = {}
        else:
            self._carry_out("put_back")
        self._take_version(version)

    def onload(self, parts: Iterable[Part]) -> None:
        if self.rank_context.device == "cuda":
            release_memory("cuda")  # the server cannot use what torch has cached in this process
        super().onload(sorted(parts, key=lambda part: part != "weights"))

    def offload(self, parts: Iterable[Part]) -> None:
        leaving = sorted(self.resident.intersection(parts), key=lambda part: part == "weights")
        if leaving:
            self._flush()  # it waits for an idle server; a release ends a busy one
        super().offload(leaving)

    def close(self) -> None:
        if self.server:
            self.server.close()

    def _onload(self, part: Part) -> None:
        self._call("/resume_memory_occupation", {"tags": MEMORY_TAGS[part]})
        if part == "weights" and not self._weights_are_whole and not self.spec.source:
            self._call("/update_weights_from_disk", {"model_path": str(self._folder.absolute())})
            self._weights_are_whole = True

    def _offload(self, part: Part) -> None:
        if part == "weights" and not self.spec.backs_up_weights:
            self._weights_are_whole = False
        self._call("/release_memory_occupation", {"tags": MEMORY_TAGS[part]})

    def _send_weights(self, buckets: Iterator[Bucket]) -> None:
        with self._handoff.together():
            self._call("/begin_weight_update", {})
        try:
            self._handoff.send(buckets)
        finally:
            self._call("/end_weight_update", {})

    def _carry_out(self, action: str) -> None:
        self._call("/begin_weight_update", {})
        try:
            self._handoff.order({"action": action})
        finally:
            self._call("/end_weight_update", {})

    def _take_version(self, version: int) -> None:
        self._flush()
        if self._sampling:
            self._sampling.images.weights_change()
        self._call("/update_weight_version", {"new_version": str(version), "abort_all_requests": False})
        self.version = version
        if self.server:
            self._check_version(self.server.call("/model_info", method="GET"))
        self._weights_are_whole = True

    def _check_version(self, reply: dict[str, Any]) -> None:
        if reply["weight_version"] != str(self.version):
            raise StaleWeights(
                f"The SGLang server of '{self.spec.name}' has version {reply['weight_version']}, not {self.version}."
            )

    def _flush(self) -> None:
        self._call(f"/flush_cache?timeout={FLUSH_WAIT_S}")

    def _call(self, path: str, body: dict[str, Any] | None = None) -> None:
        if self.server:
            self.server.call(path, body)
