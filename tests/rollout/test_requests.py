"""Whole runs in which an agent's temperature and formats have their effect, and in which turns pause between rounds."""

import pytest

from flows.process.errors import RunFailed
from flows.store.samples import read_samples
from tests.engines.support import save_model
from tests.rollout.support import CODE, FIVE_TURNS, TEMPLATE, small_run
from tests.support.in_process import Interrupted, resume, run, stop_at
from tests.support.rounds import trained_samples


@pytest.fixture(scope="module")
def on_a_random_model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("random"), max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return [*small_run(folder), "models.reward.path=null", "runtime.num_episode=1"]


def agent(name):
    return f"rollout.agent={CODE}/structured.py:{name}"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("parses", []),
        pytest.param("parses", ["sampling.tokens_per_round=20"], marks=pytest.mark.slow),
        pytest.param("typed_output", [], marks=pytest.mark.slow),
    ],
)
def test_a_random_model_gives_what_the_client_asks_for_and_is_trained_on_it(
    on_a_random_model, tmp_path, name, settings
):
    (row,) = run(tmp_path, *on_a_random_model, agent(name), "data.max_prompt_tokens=1024", *settings).metrics.read()
    assert (row["rollout_failures"], row["logprob_gap"] < 1e-3, row["policy_grad_norm"] > 0) == (0, True, True)


@pytest.mark.slow
def test_a_streamed_turn_has_the_tokens_and_the_text_of_an_unstreamed_one(on_a_random_model, tmp_path):
    found = []
    for name in ("whole", "streamed"):
        directory = run(tmp_path / name, *on_a_random_model, f"rollout.agent={CODE}/streaming.py:{name}")
        found.append({(tuple(one["response_ids"]), one["score_rollout"]) for one in trained_samples(directory)})
    assert sum(len(ids) > 24 for ids, _ in found[0] & found[1]) >= 4  # of 8. Rounding may change a token


def test_a_greedy_request_stops_training_unless_the_runs_temperature_is_typed(on_a_random_model, tmp_path):
    with pytest.raises(RunFailed, match=r"sampling\.temperature=1"):
        run(tmp_path, *on_a_random_model, agent("greedy"))
    directory = resume(tmp_path, "sampling.temperature=1")
    assert len({tuple(sample["response_ids"]) for sample in trained_samples(directory)}) == 8
    directory = resume(tmp_path, "runtime.num_episode=2")
    assert len({tuple(sample["response_ids"]) for sample in read_samples(directory.path, "train", 2)}) == 8


def test_a_paused_rollout_keeps_its_environment_and_samples_what_it_would_have(caller, tmp_path):
    settings = [*small_run(caller), *FIVE_TURNS, "models.reward.path=null", "runtime.num_episode=1"]
    whole, paused = (
        run(tmp_path / "whole", *settings),
        run(tmp_path / "paused", *settings, "sampling.tokens_per_round=4"),
    )
    (row,) = paused.metrics.read()
    assert (row["rounds"] > 2, row["turns"], row["logprob_gap"] < 1e-3) == (True, 5, True)
    expected = {sample["sample_id"]: (sample["response_ids"], sample["score"]) for sample in trained_samples(whole)}
    found = {sample["sample_id"]: (sample["response_ids"], sample["score"]) for sample in trained_samples(paused)}
    both = set(expected) & set(found)
    assert len(both) >= 4
    assert sum(found[key] == expected[key] for key in both) >= 0.75 * len(both)  # rounding may change a token


@pytest.mark.slow
def test_paused_rollouts_go_on_under_newer_weights_and_begin_again_after_a_resume(caller, tmp_path):
    settings = [*small_run(caller), *FIVE_TURNS, "models.reward.path=null", "sampling.tokens_per_round=4"]
    with pytest.raises(Interrupted):
        run(tmp_path, *settings, "runtime.num_episode=5", before_step=stop_at(3, "policy_update"))
    directory = resume(tmp_path)
    samples, metrics = trained_samples(directory), directory.metrics.read()
    assert len({sample["sample_id"] for sample in samples}) == len(samples) == 40
    assert all([piece["trained"] for piece in sample["transcript"]] == [False, True] * 5 for sample in samples)
    assert any(0 < row["stale_token_fraction"] < 1 for row in metrics)
