"""Whole runs with agents on real libraries, and what streaming does to a real sampler's tokens."""

import json
import shutil

import pytest

from tests.rollout.support import CODE, small_run
from tests.support.in_process import run
from tests.support.rounds import trained_samples

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def one_episode(caller, tmp_path_factory):
    folder = shutil.copytree(caller, tmp_path_factory.mktemp("roomy") / "caller")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    return [*small_run(folder), "models.reward.path=null", "runtime.num_episode=1"]


def trained(directory):
    (row,) = directory.metrics.read()
    assert (row["rollout_failures"], row["logprob_gap"] < 1e-3, row["policy_grad_norm"] > 0) == (0, True, True)
    return row


@pytest.mark.parametrize("agent", ["on_agents_sdk.py:on_responses", "on_anthropic.py:agent"])
def test_a_streaming_agent_with_a_tool_trains_as_one_sequence(one_episode, tmp_path, agent):
    row = trained(run(tmp_path, *one_episode, f"rollout.agent={CODE}/{agent}", "sampling.max_new_tokens=1024"))
    assert (row["tool_calls"] > 0, row["turns"] > 1, row["rows_per_sample"]) == (True, True, 1)


def test_smolagents_has_five_steps_although_its_histories_together_exceed_a_sample(
    one_episode, tmp_path, monkeypatch, harness_folder
):
    monkeypatch.syspath_prepend(harness_folder)
    limits = ["data.max_prompt_tokens=4096", "runtime.max_tokens_per_pass=4096", "rollout.max_turns=6"]
    sizes = ["runtime.sample_per_episode=4", "runtime.train_global_batch_size=4"]
    directory = run(tmp_path, *one_episode, f"rollout.agent={CODE}/on_smolagents.py:coding", *limits, *sizes)
    row = trained(directory)
    assert (row["turns"], row["truncated_fraction"], row["rows_per_sample"] > 4) == (6, 0, True)  # five, and an answer
    assert min(len(sample["response_ids"]) for sample in trained_samples(directory)) > 4096 + 256
