"""A `JudgeModel` is a frozen language model that generates nothing. Its reward is the score that it expects to give."""

import math
from functools import cached_property

import numpy as np

from stages.backends.forward.frozen import FrozenModel
from stages.batch import Batch, Ragged
from stages.chat.loading import load_chat
from stages.chat.template import TemplateOptions
from stages.chat.tokens import Chat
from stages.rewards import judging
from stages.rewards.reward import samples_of


class JudgeModel(FrozenModel):
    @cached_property
    def chat(self) -> Chat:
        """Load the judge's own template, whatever the policy's is."""
        return load_chat(self.spec.settings, TemplateOptions(None, {}, self.settings.chat.template_time))

    def scores(self, batch: Batch) -> np.ndarray:
        judge, longest = self.spec.settings.judge, self.network.context or math.inf
        scale = np.arange(judge.min_score, judge.max_score + 1)
        verdicts = [f"Score: {score}" for score in scale]
        fitting, exchanges = [], []
        for row, (_, sample) in enumerate(samples_of(batch)):
            question = judging.question(sample, judge, self._special_tokens)
            encoded = self.chat.encode_exchanges([question] * len(verdicts), verdicts)
            length = max(len(prompt) + len(verdict) for prompt, verdict in encoded)
            if length <= longest:
                fitting.append(row)
                exchanges += encoded
            else:  # cutting it would lose the rubric, or a part of what is judged
                self.last_error = f"the rubric and the sample have {length} tokens, and the judge takes {longest:.0f}"
        prompts, endings = (Ragged.from_rows([one[side] for one in exchanges], np.int32) for side in (0, 1))
        logprobs = self.logprobs(Batch({"prompt_ids": prompts, "response_ids": endings}), temperature=1.0)
        totals = np.array([tokens.sum(dtype=np.float64) for tokens in logprobs]).reshape(len(fitting), len(scale))
        chances = np.exp(totals - np.logaddexp.reduce(totals, axis=1, keepdims=True))
        scores = np.full(len(batch), np.nan, np.float32)
        scores[fitting] = chances @ scale
        return scores

    @cached_property
    def _special_tokens(self) -> list[str]:
        added = self.chat.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special and not token.content.startswith("<")]
