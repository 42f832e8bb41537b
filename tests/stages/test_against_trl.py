"""CISPO, the importance weights and the overlong penalty against TRL's own code, on the same numbers."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from stages.ops.advantage import length_penalties
from stages.ops.update import ppo_policy_update
from tests.stages.helpers import context_for, episode, metric
from tests.stages.test_losses import TableTrainer, sample_batch


def trl_loss(batch, folder, **options):
    """`GRPOTrainer`'s loss, its gradient for each row and its metrics, where the model's outputs are given."""
    from trl import GRPOConfig, GRPOTrainer

    def padded(name):
        return pad_sequence([torch.tensor(row) for row in batch[name]], batch_first=True).nan_to_num()

    args = GRPOConfig(str(folder), use_cpu=True, bf16=False, report_to="none", **options)
    logprobs, mask = padded("output").requires_grad_(), padded("loss_mask").long()
    trainer = SimpleNamespace(
        **vars(args) | {"epsilon_low": args.epsilon, "epsilon_high": args.epsilon_high or args.epsilon},
        args=args,
        model=SimpleNamespace(training=False),
        accelerator=SimpleNamespace(num_processes=1, device="cpu", gather=lambda x: x, reduce=lambda x, **_: x),
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        _metrics={"eval": defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, logprobs.detach(), None),
    )
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask)
    inputs |= {"advantages": padded("advantages"), "num_items_in_batch": mask.sum().float()}
    names = {"old": "old_logprobs", "sampling": "sampler_logprobs", "ref": "ref_logprobs"}
    inputs |= {f"{theirs}_per_token_logps": padded(ours) for theirs, ours in names.items()}
    loss = GRPOTrainer._compute_loss(trainer, None, inputs)
    loss.backward()
    return loss.item(), logprobs.grad, {name: value for name, (value,) in trainer._metrics["eval"].items()}


def corrected(mode, low, high):
    band = {"vllm_importance_sampling_clip_min": low, "vllm_importance_sampling_clip_max": high}
    return {"use_vllm": True, "vllm_importance_sampling_mode": mode, **band}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {"loss": "cispo", "cispo_cap": 1.2},
            {"loss_type": "cispo", "epsilon_high": 1.2, **corrected("token_truncate", None, 2.0)},
        ),
        (
            {"loss": "cispo", "importance_mask": [0, 1.5]},
            {"loss_type": "cispo", "epsilon_high": 5.0, **corrected("token_mask", None, 1.5)},
        ),
        ({"importance_mask": [0.6, 1.5]}, corrected("token_mask", 0.6, 1.5)),
        ({"importance_mask": [0.4, 2.0], "importance_level": "product"}, corrected("sequence_mask", 0.4, 2.0)),
        ({"importance_cap": 1.1, "importance_level": "product"}, corrected("sequence_truncate", None, 1.1)),
    ],
    ids=str,
)
def test_loss_and_gradient(tmp_path, ours, theirs):
    batch = sample_batch()
    loss, gradients, metrics = trl_loss(batch, tmp_path, **{"loss_type": "dapo", "beta": 0.04} | theirs)
    modified = metrics["sampling/frac_modified_importance_sampling_ratio"]
    assert 0 < modified < 1
    for groups_per_pass in (1, 3):
        context = context_for(TableTrainer(batch, groups_per_pass), kl_in="loss", kl_coef=0.04, **ours)
        ppo_policy_update(batch, context)
        assert metric(context, "policy_loss") == pytest.approx(loss, rel=1e-4)
        assert_close(pad_sequence([row.grad for row in context.model.tokens], batch_first=True), gradients)
        if theirs["vllm_importance_sampling_mode"] == "token_mask":
            assert metric(context, "importance_masked_fraction") == pytest.approx(modified)


@pytest.mark.parametrize("buffer", [1, 4, 10])
def test_the_overlong_penalty(buffer):
    from trl.rewards import get_soft_overlong_punishment

    lengths = list(range(1, 11))
    expected = -np.array(get_soft_overlong_punishment(10, buffer)([[0] * length for length in lengths]))
    context = context_for(overlong_buffer=buffer, overlong_penalty=3.0)
    context.config.sampling.max_new_tokens = 10
    assert length_penalties(episode([0] * 10, lengths), context) == pytest.approx(3 * expected)
    assert metric(context, "overlong_penalty") == pytest.approx(3 * expected.mean())
