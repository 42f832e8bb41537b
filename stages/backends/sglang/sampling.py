"""`ServerSampling` sends requests to an SGLang server, and reads its replies as completions."""

import base64
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from stages.backends.sglang.images import ServerImages
from stages.backends.sglang.server import Server
from stages.backends.sglang.support import LARGEST_NUCLEUS
from stages.batch import indices_by_key
from stages.chat.grammars import Matcher
from stages.chat.stop_strings import StopStrings
from stages.chat.tokens import Chat
from stages.engines.allowed import TokenSet
from stages.engines.requests import Completion, Request
from stages.models.capabilities import expert_modules

Reply = dict[str, Any]


class ServerSampling:
    def __init__(
        self, name: str, server: Server, flags: list[str], chat: Chat, model: Any, replays: bool, images: ServerImages
    ) -> None:
        self.images = images
        self._name, self._server, self._chat, self._replays = name, server, chat, replays
        self._has_tokenizer = "--skip-tokenizer-init" not in flags
        self._config = model.config.get_text_config()
        self._expert_layers = [int(re.findall(r"\.(\d+)\.", module)[0]) for module in expert_modules(model)]

    def send(self, requests: Sequence[Request], fields: dict[str, Any]) -> list[Reply]:
        """Return the server's replies. One call reports routing from one position on, so each position has its own."""
        calls = indices_by_key(request.seen if self._replays else 0 for request in requests)

        def call(numbers: list[int]) -> list[Reply]:
            own = [requests[number] for number in numbers]
            body = fields | {
                "input_ids": [request.input.as_prompt().prompt.tolist() for request in own],
                "sampling_params": list(map(self._parameters, own)),
                "return_logprob": True,
                "return_sampling_mask": [request.records_sets and request.truncates for request in own],
            }
            if any(request.input.image_spans is not None for request in own):
                body["image_data"] = self.images.described([request.input for request in own])
            if self._replays:
                body |= {"return_routed_experts": True, "routed_experts_start_len": own[0].seen}
            return [reply["meta_info"] for reply in self._server.call("/generate", body)]

        replies: dict[int, Reply] = {}
        with ThreadPoolExecutor(len(calls)) as threads:
            for numbers, answered in zip(calls, threads.map(call, calls), strict=True):
                replies.update(zip(numbers, answered, strict=True))
        for number, reply in replies.items():
            if reply["finish_reason"]["type"] not in ("stop", "length"):
                raise RuntimeError(f"SGLang gave up a response of '{self._name}': {reply['finish_reason']}")
            given = requests[number].input
            if given.image_spans is not None and reply["prompt_tokens"] != len(given):
                raise RuntimeError(
                    f"SGLang made {reply['prompt_tokens']} tokens of a prompt of '{self._name}' that has {len(given)} "
                    f"with its images. Set models.{self._name}.engine=torch."
                )
        return [replies[number] for number in range(len(requests))]

    def read(self, request: Request, reply: Reply) -> Completion:
        ids = np.array([token for _, token, *_ in reply["output_token_logprobs"]], np.int32)
        logprobs = [logprob for logprob, *_ in reply["output_token_logprobs"]]
        stopped, begun = reply["finish_reason"]["type"] == "stop", request.input.response
        if request.sampling.stop:
            # SGLang misses a string spelt in more tokens than the tokenizer would, or begun in an earlier round.
            length = StopStrings(self._chat.tokenizer, request.sampling.stop).length(np.concatenate([begun, ids]))
            if length:
                ids, stopped = ids[: max(length - len(begun), 0)], True
        allowed: list[TokenSet] = []
        if request.records_sets and request.truncates:
            allowed = [TokenSet(np.array(tokens, np.int32)) for tokens in reply["output_token_sampling_mask"]]
            logprobs = reply["output_token_sampling_logprobs"]
        elif request.records_sets and request.grammar:
            allowed = self._grammar_sets(request.grammar, ids)
        return Completion(
            ids,
            np.array(logprobs[: len(ids)], np.float32),
            stopped,
            np.full(len(ids), int(reply["weight_version"]), np.int32),
            reply["cached_tokens"],
            allowed[: len(ids)],
            self._experts(reply, len(request.input) + len(ids) - 1 - request.seen) if self._replays else None,
        )

    def _parameters(self, request: Request) -> dict[str, Any]:
        if request.input.extra_inputs:
            raise ValueError(f"SGLang takes only token ids, and '{self._name}' was given other inputs with a prompt")
        sampling = request.sampling
        parameters: dict[str, Any] = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "ignore_eos": sampling.ignore_eos,
            "stop_token_ids": self._chat.stop_ids,
            "max_new_tokens": request.max_tokens,
            "sampling_seed": request.seed % 2**31,
        }
        if request.records_sets and request.truncates:
            parameters["top_k"] = min(sampling.top_k or LARGEST_NUCLEUS, self._config.vocab_size)
        if sampling.stop and self._has_tokenizer:
            parameters["stop"] = StopStrings(self._chat.tokenizer, sampling.stop).strings
        if request.grammar:
            parameters["ebnf"] = request.grammar
        return parameters

    def _grammar_sets(self, grammar: str, ids: np.ndarray) -> list[TokenSet]:
        """Work out the sets again, by the library that the server uses, since SGLang does not report them."""
        matcher, sets = Matcher(self._chat, grammar), []
        for token in ids.tolist():
            sets.append(TokenSet.of(matcher.mask(self._config.vocab_size)))
            matcher.advance(token)
        return sets

    def _experts(self, reply: Reply, positions: int) -> np.ndarray:
        """Return the experts of the first `positions` positions. The server has more if a stop string cut them."""
        reported = np.frombuffer(base64.b64decode(reply.get("routed_experts") or ""), np.int32)
        by_layer = reported.reshape(-1, self._config.num_hidden_layers, self._config.num_experts_per_tok)
        experts = by_layer[:positions, self._expert_layers].astype(np.int16)  # it reports dense layers too
        # A kernel that routes by itself reports nothing, and leaves zeros.
        if len(experts) < positions or (np.diff(np.sort(experts)) == 0).any():
            raise RuntimeError(
                f"SGLang did not report the experts of every token of '{self._name}', which algorithm.replay_routing "
                "needs. Some of its kernels cannot: try --moe-runner-backend=triton in sglang.args."
            )
        return experts
