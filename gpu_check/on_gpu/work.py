"""These helpers ask an engine for samples, for a step on them, and for copies of its state."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conf.schema import SamplingConfig
from gpu_check.on_gpu.models import shared_folder, wait_for_all_ranks
from stages.backends.training.checkpoint import read_pieces, read_whole
from stages.batch import Batch, Ragged
from stages.engines.base import Outputs, StepResult

TEMPERATURE = 0.7
NEW_TOKENS = 6


def random_tokens(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(4, 260, shape, np.int32)


# Some rows share a prompt. The longest one's response crosses 256 tokens, where decoding takes a second graph.
PROMPTS = [random_tokens(length) for length in (9, 4, 9, 1, 9, 4, 253)]


def batch_of(prompts: Sequence[np.ndarray], responses: Sequence[np.ndarray]) -> Batch:
    ids = {"prompt_ids": Ragged.from_rows(prompts, np.int32), "response_ids": Ragged.from_rows(responses, np.int32)}
    return Batch({"sample_id": np.arange(len(prompts)), **ids})


def fixed_batch() -> Batch:
    return batch_of(PROMPTS[:-1], [random_tokens(length) for length in (1, 2, 7, 10, 3, 5)])


def sample(generator: Any, prompts: Sequence[np.ndarray] = PROMPTS) -> tuple[Batch, np.ndarray]:
    """Return the samples, and the log-probabilities that the generator gives their tokens."""
    sampling = SamplingConfig(max_new_tokens=NEW_TOKENS, temperature=TEMPERATURE, top_p=0.95, ignore_eos=True)
    generated = generator.generate(Ragged.from_rows(prompts, np.int32), np.arange(len(prompts)), sampling)
    return batch_of(prompts, list(generated.response_ids)), generated.logprobs.values


def summed_loss(batch: Batch, logprobs: Tensor, entropy: Tensor) -> Tensor:
    """Return a loss in which each token has its own weight, so that tokens which change places change the loss."""
    weights = torch.tensor(np.sin(batch["response_ids"].values), dtype=torch.float32, device=logprobs.device)
    return (logprobs * weights + entropy * weights.square()).sum()


def train(trainer: Any, batch: Batch) -> StepResult:
    tokens = len(batch["response_ids"].values)

    def loss(micro_batch: Batch, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        assert outputs.logprobs is not None
        assert outputs.entropy is not None
        return summed_loss(micro_batch, outputs.logprobs, outputs.entropy) / tokens, {}

    return trainer.step(batch, loss, temperature=TEMPERATURE, entropy=True)


def weights_of(engine: Any) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for bucket in engine.weight_buckets() for name, tensor in bucket}


def save_checkpoint(trainer: Any) -> Path:
    folder = shared_folder()
    trainer.save(folder)()
    wait_for_all_ranks()
    return folder


def optimizer_state(trainer: Any) -> dict[str, Tensor]:
    """Return each whole `master/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME`, by way of a checkpoint."""
    folder = save_checkpoint(trainer)
    shapes = {name: weight.shape for name, weight in trainer.network.weights.trainable().items()}
    return {key: read_whole(folder, key, pieces) for key, pieces in read_pieces(folder, shapes, ()).items()}
