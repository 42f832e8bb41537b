"""A sample whose sequences exceed the planned pass is trained on in several, with the gradients of one."""

import numpy as np
import pytest
import torch

from stages.batch import Ragged
from tests.engines.support import assert_close, batch_of, first_gradients, make

pytestmark = pytest.mark.usefixtures("alone")
LONGEST = 2048  # tokens of a pass


def rewritten(sequences):
    """Samples with so many sequences of 302 tokens."""
    draw = np.random.default_rng(0).integers
    masks = [[False] * 2 + ([True] * 300 + [False] * 2) * (count - 1) for count in sequences]
    prompts, responses = [draw(4, 200, 300) for _ in masks], [draw(4, 200, len(mask)) for mask in masks]
    return batch_of(prompts, responses, prompt_mask=Ragged.from_rows(masks, bool))


def loss(batch, outputs):
    """Each token's gradient depends on all of its sample's sequences."""
    terms = outputs.values if outputs.logprobs is None else outputs.logprobs + outputs.entropy
    weighted = terms * torch.tensor(np.sin(batch["response_ids"].values) * ~batch["prompt_mask"].values).float()
    samples = weighted.split(batch["response_ids"].lengths.tolist())
    return sum((one.sum() + 1) ** 2 for one in samples), {"samples": len(batch)}


def stepped(pass_tokens, head="lm", **settings):
    """Return the step's loss, sums and gradients, and the tokens of its largest forward pass."""
    torch.manual_seed(0)
    path, sizes = "random:llama" if head == "lm" else "random:llama-reward", [0]
    trainer = make("trainer", path, head, runtime={"max_tokens_per_pass": pass_tokens}, **settings)
    trainer.network.register_forward_pre_hook(lambda _, given: sizes.append(sum(map(len, given[0]))))
    result = trainer.step(rewritten([8, 1, 15]), loss, entropy=head == "lm")
    return result.loss, result.sums, first_gradients(trainer), max(sizes)


def assert_alike(parted, whole):
    assert parted[:2] == (pytest.approx(whole[0], rel=1e-4), {"samples": 3})
    assert_close(parted[2], whole[2], 1e-3)
    assert parted[3] <= LONGEST < whole[3]


@pytest.mark.parametrize("head", ["lm", "value"])
def test_several_passes_give_the_loss_and_gradients_of_one(head):
    assert_alike(stepped(LONGEST, head), stepped(2**14, head))
