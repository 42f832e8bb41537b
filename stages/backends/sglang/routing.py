"""The experts that a server chose for each token, from its replies."""

import base64
import re
from typing import Any

import numpy as np

from stages.batch import Ragged
from stages.engines.base import Instalment
from stages.models.capabilities import expert_modules


class Routing:
    def __init__(self, name: str, model: Any) -> None:
        self._name, config = name, model.config.get_text_config()
        self._layers = [int(re.findall(r"\.(\d+)\.", module)[0]) for module in expert_modules(model)]
        self._reported = (config.num_hidden_layers, config.num_experts_per_tok)  # dense layers too

    @staticmethod
    def first_positions(instalment: Instalment) -> np.ndarray:
        """An earlier instalment has reported all of a context but its last token."""
        lengths = np.array([len(context) for context in instalment.contexts], np.int64)
        return np.where(instalment.begun.lengths > 0, lengths - 1, 0)

    def read(self, replies: list[dict[str, Any]], instalment: Instalment, new_tokens: np.ndarray) -> Ragged:
        """`new_tokens` may be fewer than the server sampled, where a response was cut at a stop string."""
        ends = np.array([len(context) for context in instalment.contexts], np.int64) + new_tokens - 1
        lengths = ends - self.first_positions(instalment)
        rows = [self._row(reply, length) for reply, length in zip(replies, lengths, strict=True)]
        nothing = np.zeros((0, len(self._layers), self._reported[1]), np.int16)
        return Ragged(np.concatenate([nothing, *rows]), lengths)

    def _row(self, reply: dict[str, Any], length: int) -> np.ndarray:
        reported = np.frombuffer(base64.b64decode(reply.get("routed_experts") or ""), np.int32)
        experts = reported.reshape(-1, *self._reported)[:length, self._layers].astype(np.int16)
        # A kernel that routes by itself reports nothing, and leaves zeros.
        if len(experts) < length or (np.diff(np.sort(experts)) == 0).any():
            raise RuntimeError(
                f"SGLang did not report the experts of every token of '{self._name}', which algorithm.replay_routing "
                "needs. Some of its kernels cannot: try --moe-runner-backend=triton in sglang.args."
            )
        return experts
