"""PPO's stages on the real engines. They run in a process of their own, because they join a process group."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from conf.load import load_config
from conf.schema import ModelConfig
from conf.schema.optimizer import OptimizerConfig
from stages import Batch, Context
from stages.engines.base import ModelSpec, RankContext, StepResult, create_engine
from stages.engines.requests import Completion
from stages.engines.settings import EngineSettings
from stages.model_files.folders import model_folder
from stages.ops.registry import find_op
from tests.stages.helpers import metric, named, ragged
from tests.stages.reference_ppo import ppo_episode

# With so large an epsilon a step is nearly the gradient itself, so Adam hides no error of scale.
ADAM = {"lr": 0.5, "eps": 1.0}
SETTINGS = [
    *("sampling.temperature=0.7", "sampling.max_new_tokens=40", "runtime.num_training_epoch=2"),
    *("algorithm.kl_coef=0.2", "algorithm.gamma=0.99", "algorithm.gae_lambda=0.9", "algorithm.entropy_coef=0.01"),
    "runtime.train_micro_batch_size=3",
]
PROMPTS = [[5, 0, 6], [5, 0, 6], [9], [7, 8, 9, 10, 11, 12, 13]] * 2


def run_stages(config, engines, batch, skip=()):
    """Each stage of the workflow, in the file's order, seeing only what it declares."""
    context = Context(config)
    for name, entry in config.workflow.stages.items():
        if name not in skip:
            op, context.model = find_op(entry.op), engines.get(entry.model)
            wanted = ["sample_id", "group_id", *op.reads, *(column for column in op.optional if column in batch)]
            written = op(Batch({column: batch[column] for column in wanted}), context) or {}
            batch = batch.with_columns(**{entry.rename.get(key, key): value for key, value in written.items()})
    return batch, context


def prompt_batch(prompts):
    ids = np.arange(len(prompts))
    return Batch(
        {"sample_id": ids, "group_id": ids, "prompt_ids": ragged(prompts, np.int32), "prompt": ["Hi"] * len(ids)}
    )


def weights_of(engine):
    return {name: tensor.clone() for bucket in engine.weight_buckets() for name, tensor in bucket}


def compare_with_reference(path, scratch):
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    config = load_config(SETTINGS)

    def load(name, kind, head="lm", path=path):
        settings = ModelConfig(path=path, optimizer=OptimizerConfig(**ADAM))
        return create_engine(ModelSpec(name, settings, kind, head), RankContext(EngineSettings.of(config), scratch))

    engines = {
        "policy": load("policy", "sampler"),
        "reference": load("reference", "frozen"),
        "reward": load("reward", "frozen", "score", "random:reward"),
        "value": load("value", "frozen", "value"),
        "ppo_policy": load("ppo_policy", "trainer"),
        "ppo_value": load("ppo_value", "trainer", "value"),
    }
    folder = model_folder(path)
    policy, reference = (AutoModelForCausalLM.from_pretrained(folder).eval() for _ in range(2))
    critic = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).eval()
    critic.load_state_dict(weights_of(engines["ppo_value"]))
    torch.manual_seed(0)
    for weight in policy.parameters():  # away from the reference, so that the KL counts
        weight.data += 0.01 * torch.randn_like(weight)
    for name in ("policy", "ppo_policy"):
        engines[name].receive_weights(iter([[(key, value.data) for key, value in policy.named_parameters()]]), 0)
    engines["policy"].chat.stop_ids = list(range(2, 20))  # responses of many lengths

    batch, context = run_stages(config, engines, prompt_batch(PROMPTS), skip=["old_logprobs"])
    samples = list(zip(PROMPTS, batch["response_ids"].tolist(), strict=True))
    advantages, returns, steps = ppo_episode(
        *(policy, reference, critic, samples, batch["score"].tolist()),
        **{
            "temperature": 0.7,
            "kl_coef": 0.2,
            "gamma": 0.99,
            "lam": 0.9,
            "entropy_coef": 0.01,
            "epochs": 2,
            "adam": ADAM,
        },
    )

    assert len(set(batch["response_ids"].lengths)) > 3
    assert metric(context, "logprob_gap") < 1e-5
    assert metric(context, "clip_fraction") > 0
    assert not context.warnings
    assert_close(torch.tensor(batch["advantages"].values), advantages, atol=1e-5, rtol=1e-5)
    assert_close(torch.tensor(batch["returns"].values), returns, atol=1e-5, rtol=1e-5)
    for name, model in (("policy", policy), ("value", critic)):
        got = [metric(context, f"{name}_loss"), metric(context, f"{name}_grad_norm")]
        assert got == pytest.approx(np.mean(steps[name], axis=0).tolist(), rel=1e-5, abs=1e-5)
        expected = {key: value.data for key, value in model.named_parameters()}
        assert_close(weights_of(engines[f"ppo_{name}"]), expected, atol=1e-5, rtol=0)

    before = weights_of(engines["ppo_policy"])
    context.model = engines["ppo_policy"]
    with pytest.raises(FloatingPointError, match="No gradient of 'ppo_policy'"):
        find_op("ppo_policy_update")(batch.with_columns(advantages=np.full(len(batch), np.nan)), context)
    assert_close(weights_of(engines["ppo_policy"]), before, atol=0, rtol=0)


def join_alone():
    from stages.distributed.process_group import join_process_group, open_store

    join_process_group("127.0.0.1", open_store("127.0.0.1"), 0, 1, "cpu", 60)


@pytest.fixture(scope="module")
def worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), join_alone) as pool:
        yield pool


@pytest.mark.parametrize("path", ["random:gpt2", "random:llama"])
def test_an_episode_equals_plain_torch(worker, path, tmp_path):
    """A NaN gradient is reported and changes nothing."""
    worker.submit(compare_with_reference, path, tmp_path).result()


def test_the_trainer_gets_the_sampled_ids_not_their_text():
    """Encoding a response's text again may give other ids than were sampled.

    The vocabulary has a=4, b=5 and ab=6, so the text would come back as [6].
    """
    sampled, seen = Completion(np.array([4, 5, 2]), np.zeros(3), True, np.zeros(3)), []

    def step(batch, loss, **options):
        seen.append(batch["response_ids"].tolist())
        return StepResult(0, 0, 0, False, dict.fromkeys(["tokens", "value_mean", "value_clip_fraction"], 1))

    engines = {
        "policy": named(
            "policy", complete=lambda requests: [sampled], max_length=9, version=0, decode=lambda ids: ("ab",)
        ),
        "reward": named("reward", scores=lambda batch: [float(batch["response"] == ("ab",))]),
        "value": named("value", values=lambda batch: ragged([[0, 0, 0]])),
        "ppo_value": named("ppo_value", step=step),
    }
    batch, _ = run_stages(load_config(), engines, prompt_batch([[1]]), ["old_logprobs", "reference", "policy_update"])
    assert (seen, batch["score"].tolist()) == ([[[4, 5, 2]]], [1])
