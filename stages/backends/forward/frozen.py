"""A `FrozenModel` predicts log-probabilities, values or scores. `Trainer` is a subclass of it."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stages.backends.forward.torch_engine import TorchEngine
from stages.batch import Batch, Ragged
from stages.chat.loading import load_chat
from stages.chat.template import TemplateOptions
from stages.chat.tokens import Chat
from stages.distributed.process_group import gather_objects
from stages.engines.inputs import ModelInput, inputs_of
from stages.models.heads import label_index
from stages.models.micro_batches import Splitter
from stages.models.scoring import label_score, scored_inputs
from stages.rewards import judging
from stages.rewards.reward import samples_of

# For a rank that has run out of rows while its peers' collectives still need it.
IDLE_MICRO_BATCH = [ModelInput(np.zeros(1, np.int32), np.zeros(1, np.int32))]


class FrozenModel(TorchEngine):
    def logprobs(self, batch: Batch, temperature: float, alike: Sequence[int] = (), max_rows: int = 0) -> Ragged:
        return _by_sample(batch, self._predict("lm", inputs_of(batch), temperature, alike, max_rows))

    def values(self, batch: Batch) -> Ragged:
        return _by_sample(batch, self._predict("value", inputs_of(batch)))

    def scores(self, batch: Batch) -> np.ndarray:
        config = self.network.model.config
        sequences = scored_inputs(self.chat, batch, self.scoring, self.network.context, self.network.pad)
        fitting = [at for at, one in enumerate(sequences) if one is not None]
        if len(fitting) < len(sequences):
            self.last_error = "the prompt and the response have more tokens than the model has positions"
        results = self._predict("score", [one for one in sequences if one is not None])
        scores = np.full(len(sequences), np.nan, np.float32)
        if not results:
            return scores
        logits = np.concatenate(results)
        if logits.shape[1] == 1:
            scores[fitting] = logits[:, 0]
        else:
            scores[fitting] = label_score(logits, label_index(self.spec, config.to_dict()) or 0, config.problem_type)
        return scores

    def splitter(self, sequences: Sequence[ModelInput], max_rows: int) -> Splitter:
        if self.network.must_go_alone(sequences):
            max_rows = 1
        return Splitter(sequences, max_rows, self.workload.pass_tokens, self.network.packed)

    def _predict(
        self,
        head: str,
        sequences: list[ModelInput],
        temperature: float = 1.0,
        alike: Sequence[int] = (),
        max_rows: int = 0,
    ) -> list[np.ndarray]:
        if head != self.network.head:
            raise ValueError(
                f"'{self.spec.name}' has a {self.network.head} head, and was asked for a {head} head's work"
            )
        check_temperature(temperature)
        results = [np.empty(0)] * len(sequences)
        with self.inferring():
            micro_batches = self.splitter(sequences, max_rows or self.workload.inference_rows).split()[0]
            forward = self.deepspeed if self.owner.spec.shards_weights else self.network
            if self.owner.spec.sharded_forward:
                needed = max(gather_objects(len(micro_batches), self.rank_context.world_size))
                micro_batches += [[]] * (needed - len(micro_batches))
            outputs: list[Tensor] = []
            for members in micro_batches:
                chosen = [sequences[at] for at in members] or IDLE_MICRO_BATCH
                output = forward(chosen, self.meter, temperature, alike=alike)
                if members:
                    outputs.append(output[0] if head == "lm" else output)
            self._release_gathered()  # on CUDA, ZeRO-3 has prefetched for a backward pass that does not come
        if outputs:  # they are read only now, so that the host never waits for a GPU between micro-batches
            order = [at for members in micro_batches for at in members]
            sizes = [1 if head == "score" else len(sequences[at].response) for at in order]
            for at, part in zip(order, torch.cat(outputs).cpu().split(sizes), strict=True):
                results[at] = part.numpy()
        return results


class JudgeModel(FrozenModel):
    """A `JudgeModel` generates nothing. Its reward is the expected value of the score that it would write."""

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


def _by_sample(batch: Batch, results: list[np.ndarray]) -> Ragged:
    """Join the sequences' results by sample, with 0 at the prompt tokens that `prompt_mask` marks."""
    by_row = Ragged.from_rows(results, np.float32)
    if "prompt_mask" not in batch:
        return by_row
    mask: Ragged = batch["prompt_mask"]
    values = np.zeros(len(mask.values), np.float32)
    values[~mask.values] = by_row.values
    return mask.like(values)


def check_temperature(temperature: float) -> None:
    if not temperature > 0:
        raise ValueError(f"log-probabilities need a temperature above 0, not {temperature}")
