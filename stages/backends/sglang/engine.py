"""The generator whose weights and KV cache live in an SGLang server."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from conf.schema import SamplingConfig
from stages.backends.sglang.interpreter import check_compilers, check_sglang, sglang_python
from stages.backends.sglang.launch import server_environment, server_flags
from stages.backends.sglang.server import Server
from stages.backends.sglang.turns import Turns
from stages.batch import Ragged
from stages.chat.loading import load_chat, template_options
from stages.chat.stop_strings import StopStrings
from stages.engines.base import (
    Bucket,
    Completion,
    Engine,
    Generated,
    Instalment,
    ModelSpec,
    NotResident,
    Part,
    RankContext,
    StaleWeights,
    TurnRequest,
)
from stages.model_files.folders import model_config, model_folder
from stages.model_files.metadata import positions

MEMORY_TAGS: dict[Part, list[str]] = {"weights": ["weights"], "kv_cache": ["kv_cache", "cuda_graph"]}
FLUSH_WAIT_S = 10
RESERVED_POSITIONS = 8


class SglangEngine(Engine):
    """The first rank of each replica owns its server. The others hold nothing, and are given no rows."""

    def __init__(self, spec: ModelSpec, rank_context: RankContext) -> None:
        from stages.backends.sglang.adapters import Adapters
        from stages.backends.sglang.handoff import Handoff
        from stages.backends.sglang.routing import Routing

        super().__init__(spec, rank_context)
        check_sglang(spec.settings)
        if rank_context.device == "cuda":
            check_compilers(os.environ)
        self._folder = model_folder(spec.settings)
        self.chat = load_chat(spec.settings, template_options(self.config.data))
        self._weights_are_whole = True
        self.server: Server | None = None
        self._turns: Turns | None = None
        replays = self.config.algorithm.replay_routing
        if rank_context.rank % spec.tp_size == 0:
            flags, environment = server_flags(spec, rank_context, self._folder), server_environment(spec, rank_context)
            self._has_tokenizer = "--skip-tokenizer-init" not in flags
            python = sglang_python(spec.settings)
            cpu_plugin = rank_context.device == "cpu" and (replays or spec.adapters is not None)
            self.server = Server(python, flags, environment, rank_context.scratch, self.config.runtime, cpu_plugin)
        self._handoff = Handoff(spec, rank_context, self._folder, self.server)
        self.warnings += self._handoff.warnings
        if spec.why_merged:
            self.warnings.append(f"Each sync sends merged weights, and not the adapters alone: {spec.why_merged}.")
        self._adapters = Adapters(spec, self._handoff, self.server) if spec.adapters else None
        self._adapters_set_aside: dict[str, Any] = {}
        self._routing = Routing(spec.name, self._handoff.model) if replays else None
        self._token_flops = 2 * sum(shape.numel() for shape in self._handoff.shapes.values())  # for the whole replica

    def generate(
        self, prompt_ids: Ragged, seeds: np.ndarray, sampling: SamplingConfig, begun: Ragged | None = None
    ) -> Generated:
        """SGLang heeds `seeds` only with `--enable-deterministic-inference`; else each server has one random stream."""
        self.require("weights", "kv_cache")
        if not self._weights_are_whole:
            raise NotResident(f"'{self.spec.name}' cannot generate before a sync: SGLang's weights were discarded")
        stop = StopStrings(self.chat.tokenizer, sampling.stop)
        instalment = Instalment.of(prompt_ids, begun, sampling, sampling.max_new_tokens)
        replies = self._request(instalment, seeds, sampling, stop) if len(prompt_ids) else []
        tokens = [reply["output_token_logprobs"] for reply in replies]
        cached = sum(reply["cached_tokens"] for reply in replies)
        computed = sum(map(len, [*instalment.contexts, *tokens])) - cached
        self.meter.tokens += computed
        self.meter.flops += computed * self._token_flops
        stopped = np.array([reply["finish_reason"]["type"] == "stop" for reply in replies], bool)
        # SGLang misses a string that is spelt in more tokens than the tokenizer would, or began in an earlier round.
        for row, before in enumerate(instalment.begun if stop.strings else ()):
            if length := stop.length(np.array([*before, *(token for _, token, *_ in tokens[row])], dtype=np.int64)):
                tokens[row], stopped[row] = tokens[row][: max(length - len(before), 0)], True
        lengths = np.array(list(map(len, tokens)), np.int64)
        return Generated(
            Ragged.from_rows(([token for _, token, *_ in row] for row in tokens), np.int32),
            Ragged.from_rows(([logprob for logprob, *_ in row] for row in tokens), np.float32),
            instalment.reasons(stopped, lengths),
            self.version,
            cached,
            self._routing.read(replies, instalment, lengths) if self._routing else None,
        )

    def begin_turns(self, sampling: SamplingConfig, rows: int) -> float:
        self.end_turns()
        self._turns = Turns(partial(self._complete_one, sampling), rows=self.config.rollout.concurrency)
        # SGLang keeps a few positions to itself.
        return positions(model_config(self.spec.settings)) - RESERVED_POSITIONS

    def complete(self, requests: dict[int, TurnRequest]) -> dict[int, Completion]:
        assert self._turns
        return self._turns.complete(requests)

    def end_turns(self) -> None:
        turns, self._turns = self._turns, None
        if turns:
            turns.close(abort=partial(self._call, "/abort_request", {"abort_all": True}))

    def _complete_one(self, sampling: SamplingConfig, request: TurnRequest) -> Completion:
        sampling = replace(sampling, max_new_tokens=request.max_tokens, stop=[*sampling.stop, *request.stop])
        one = self.generate(Ragged.from_rows([request.context], np.int32), np.array([request.seed]), sampling)
        stopped = one.finish_reason[0] == "stop"
        return Completion(one.response_ids[0], one.logprobs[0], stopped, one.cached_tokens, one.version)

    def decode(self, token_ids: Ragged) -> tuple[str, ...]:
        return tuple(map(self.chat.decode, token_ids.tolist()))

    def receive_weights(self, buckets: Iterator[Bucket], version: int) -> None:
        self.require("weights")
        self._weights_are_whole = False
        if self._adapters:
            self._adapters.receive(buckets)
        else:
            self._send_weights(buckets)
        self._take_version(version)

    def set_aside(self, folder: Path) -> None:
        """The copy is in host memory, so `folder` stays empty."""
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
            from stages.distributed.offload import release_memory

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

    def _request(
        self, instalment: Instalment, seeds: np.ndarray, sampling: SamplingConfig, stop: StopStrings
    ) -> list[dict[str, Any]]:
        if not self.server:
            raise ValueError(f"rank {self.rank_context.rank} of '{self.spec.name}' has no server, so it takes no rows")
        shared: dict[str, Any] = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "ignore_eos": sampling.ignore_eos,
            "stop_token_ids": self.chat.stop_ids,
        }
        if stop.strings and self._has_tokenizer:
            shared["stop"] = stop.strings
        parameters = [
            shared | {"max_new_tokens": int(limit), "sampling_seed": int(seed) % 2**31}
            for limit, seed in zip(instalment.limits, seeds, strict=True)
        ]
        contexts = [context.tolist() for context in instalment.contexts]
        fields: dict[str, Any] = {"return_logprob": True}
        if self._adapters:
            self._adapters.check_once()
            fields |= self._adapters.request_fields
        if self._routing:
            replies = self._generate_with_routing(
                contexts, parameters, fields, self._routing.first_positions(instalment)
            )
        else:
            replies = self._generate(contexts, parameters, fields)
        for reply in replies:
            if reply["finish_reason"]["type"] not in ("stop", "length"):
                raise RuntimeError(f"SGLang gave up a response of '{self.spec.name}': {reply['finish_reason']}")
            self._check_version(reply)
        return replies

    def _generate(self, contexts: list[Any], parameters: list[Any], fields: dict[str, Any]) -> list[dict[str, Any]]:
        assert self.server
        replies = self.server.call("/generate", {"input_ids": contexts, "sampling_params": parameters} | fields)
        return [reply["meta_info"] for reply in replies]

    def _generate_with_routing(
        self, contexts: list[Any], parameters: list[Any], fields: dict[str, Any], first_positions: np.ndarray
    ) -> list[dict[str, Any]]:
        """A request reports the routing of all its rows from one position on, so there is one for each position."""

        def generate_from(position: int) -> Iterator[tuple[int, dict[str, Any]]]:
            rows = np.flatnonzero(first_positions == position).tolist()
            routing = {"return_routed_experts": True, "routed_experts_start_len": position}
            own = [contexts[row] for row in rows], [parameters[row] for row in rows]
            return zip(rows, self._generate(*own, fields | routing), strict=True)

        distinct = set(first_positions.tolist())
        with ThreadPoolExecutor(len(distinct)) as threads:
            replies = dict(chain.from_iterable(threads.map(generate_from, distinct)))
        return [replies[row] for row in range(len(contexts))]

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
