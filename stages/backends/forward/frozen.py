"""A `FrozenModel` predicts log-probabilities, values or scores. `Trainer` is a subclass of it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stages.backends.forward.torch_engine import TorchEngine
from stages.batch import Batch, Ragged
from stages.distributed.process_group import gather_objects
from stages.engines.inputs import ModelInput, inputs_of
from stages.models.heads import label_index
from stages.models.micro_batches import Splitter
from stages.models.scoring import label_score, scored_inputs

# For a rank that has run out of rows while its peers' collectives still need it.
IDLE_MICRO_BATCH = [ModelInput(np.zeros(1, np.int32), np.zeros(1, np.int32))]


class FrozenModel(TorchEngine):
    def logprobs(self, batch: Batch, temperature: float, alike: Sequence[int] = ()) -> Ragged:
        return _by_sample(batch, self._predict("lm", inputs_of(batch), temperature, alike))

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
        self, head: str, sequences: list[ModelInput], temperature: float = 1.0, alike: Sequence[int] = ()
    ) -> list[np.ndarray]:
        if head != self.network.head:
            raise ValueError(
                f"'{self.spec.name}' has a {self.network.head} head, and was asked for a {head} head's work"
            )
        check_temperature(temperature)
        results = [np.empty(0)] * len(sequences)
        with self.inferring():
            micro_batches = self.splitter(sequences, self.workload.inference_rows).split()[0]
            forward = self.deepspeed if self.owner.spec.shards_weights else self.network
            if self.owner.spec.sharded_forward:
                needed = max(gather_objects(len(micro_batches), self.rank_context.world_size))
                micro_batches += [[]] * (needed - len(micro_batches))
            for members in micro_batches:
                chosen = [sequences[at] for at in members] or IDLE_MICRO_BATCH
                output: Tensor = forward(chosen, self.meter, temperature, alike=alike)
                sizes = [1 if head == "score" else len(one.response) for one in chosen]
                parts = torch.split((output[0] if head == "lm" else output).cpu(), sizes)
                for at, part in zip(members, parts, strict=False):
                    results[at] = part.numpy()
            self._release_gathered()  # on CUDA, ZeRO-3 has prefetched for a backward pass that does not come
        return results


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
