"""A `FrozenModel` predicts log-probabilities, values or scores. `Trainer` is a subclass of it."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.backends.forward.torch_engine import TorchEngine
from stages.batch import Batch, Ragged
from stages.chat import Message, Unrenderable
from stages.chat.loading import load_chat
from stages.chat.template import TemplateOptions
from stages.chat.tokens import Chat, Exchange
from stages.distributed.process_group import gather_objects
from stages.engines.inputs import ModelInput, inputs_of
from stages.images.references import has_images
from stages.models.heads import label_index
from stages.models.micro_batches import Splitter
from stages.models.scoring import label_score, scored_inputs
from stages.ops.reward import Extras
from stages.rewards import judging, ranking
from stages.rewards.engine import Unranked
from stages.rewards.reward import Sample, samples_of
from stages.stage import Context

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
            self.last_error += ", or an image that its processor refuses" if self.spec.sees_images else ""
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
        return self._expected_scores([self._alone(sample) for sample in self._samples(batch)])

    def scores_and_extras(self, batch: Batch, context: Context[Any]) -> tuple[np.ndarray, list[Extras]]:
        """With `judge.group`, score each response beside its group. A group that does not fit is judged one by one."""
        judge = self.spec.settings.judge
        if not (judge.group and context.phase == "train"):
            return self.scores(batch), [{}] * len(batch)
        samples = self._samples(batch)
        compared: dict[int, list[Exchange]] = {}  # by row
        for rows in batch.groups():
            group = ranking.Ranking([samples[row] for row in rows], judge, context.config.runtime.seed, context.episode)
            question = group.question(self._special_tokens)
            by_id = {name: self._verdicts(question, partial(ranking.verdict_line, name)) for name in group.shown}
            if len(by_id) > 1 and not all(by_id.values()):
                self._unranked.add(self.last_error)
            elif len(by_id) > 1:
                self._unranked.has_ranked = True
                compared |= {row: by_id[name] for row, name in zip(rows.tolist(), group.ids, strict=True)}
        self._unranked.warn(context)
        verdicts = [compared.get(row) or self._alone(sample) for row, sample in enumerate(samples)]
        return self._expected_scores(verdicts), [{ranking.ALONE: row not in compared} for row in range(len(batch))]

    def _samples(self, batch: Batch) -> list[Sample]:
        return [sample if self.spec.sees_images else sample.as_text_alone() for _, sample in samples_of(batch)]

    def _alone(self, sample: Sample) -> list[Exchange]:
        question = judging.question(sample, self.spec.settings.judge, self._special_tokens)
        return self._verdicts(question, "Score: {}".format)

    def _verdicts(self, question: list[Message], verdict: Callable[[int], str]) -> list[Exchange]:
        """Return the question with each verdict of the scale, or nothing if they do not fit in the positions."""
        try:
            encoded = self.chat.encode_exchanges([question] * len(self._scale), list(map(verdict, self._scale)))
        except Unrenderable as error:
            if not has_images(question):
                raise
            self.last_error = f"the judge cannot read the sample: {error}"  # the policy may have cropped the image
            return []
        length, longest = max(len(prompt) + len(ending) for prompt, ending in encoded), self.network.context or math.inf
        if length <= longest:
            return encoded
        # Cutting it would lose the rubric, or a part of what is judged.
        self.last_error = f"the rubric and the sample have {length} tokens, and the judge takes {longest:.0f}"
        return []

    def _expected_scores(self, verdicts: list[list[Exchange]]) -> np.ndarray:
        """Return each sample's score. Samples that share their list of verdicts are computed once, so they tie."""
        fitting = {id(own): own for own in verdicts if own}
        exchanges = [exchange for own in fitting.values() for exchange in own]
        logprobs = self._predict("lm", [ModelInput.of(*exchange) for exchange in exchanges])
        totals = np.array([tokens.sum(dtype=np.float64) for tokens in logprobs]).reshape(len(fitting), len(self._scale))
        chances = np.exp(totals - np.logaddexp.reduce(totals, axis=1, keepdims=True))
        scores = dict(zip(fitting, chances @ np.array(self._scale), strict=True))
        return np.array([scores.get(id(own), np.nan) for own in verdicts], np.float32)

    @cached_property
    def _unranked(self) -> Unranked:
        return Unranked(self.spec.name)

    @property
    def _scale(self) -> range:
        return range(self.spec.settings.judge.min_score, self.spec.settings.judge.max_score + 1)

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
