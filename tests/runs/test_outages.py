"""A reward that cannot be reached is waited for, and the run ends as if it had always been there."""

import json
import shutil
import time
from pathlib import Path

import pytest

from flows.process.errors import RunFailed
from flows.store.samples import read_samples
from tests.support.in_process import resume, run
from tests.support.results import outcome_of
from tests.support.service import judge, score_of

SMALL = [
    *("workflow=rloo", "workflow.samples_per_prompt=2", "runtime.num_episode=2", "runtime.offload=never"),
    *("runtime.sample_per_episode=8", "runtime.train_global_batch_size=8", "runtime.chunk_size=4"),
    *("sampling.max_new_tokens=4", "data.eval_limit=2", "models.reward.num_cpu=1"),
]
IN_EPISODE_2 = 4 + 8 + 5  # the baseline, an episode, a chunk and one sample
ALL_SAMPLES = 4 + 8 + 8 + 4
NO_WAIT = "models.reward.call.outage_wait_s=0"


def served_by(service):
    return [f"models.reward.url={service.url}", "models.reward.call.retries=0"]


@pytest.fixture
def service():
    with judge() as service:
        yield service


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with judge() as service:
        return outcome_of(run(tmp_path_factory.mktemp("whole"), *SMALL, *served_by(service)))


@pytest.mark.parametrize(("seconds", "status"), [(1, 503), (1, 0), pytest.param(60, 503, marks=pytest.mark.long)])
def test_an_outage_in_mid_episode_is_waited_for(tmp_path, service, undisturbed, warned, seconds, status):
    failures = []

    def trouble(body):
        has_ended = len(failures) > 3 and time.monotonic() > failures[0] + seconds
        if len(service.answered) < IN_EPISODE_2 or has_ended:
            return None
        failures.append(time.monotonic())
        return status

    service.trouble = trouble
    directory = run(tmp_path, *SMALL, *served_by(service), "runtime.step_timeout_s=30")
    assert outcome_of(directory) == undisturbed
    assert "episode 2 / reward: 'reward' is away or overloaded. Waiting" in warned()


def test_an_outage_through_two_resumes_costs_no_answer(tmp_path, service, undisturbed):
    service.away_after(IN_EPISODE_2)
    with pytest.raises(RunFailed, match=r"(?s)no answer for 0.2 s \(models.reward.call.outage_wait_s.*503.*resume"):
        run(tmp_path, *SMALL, *served_by(service), "models.reward.call.outage_wait_s=0.2")
    for _ in range(2):
        with pytest.raises(RunFailed, match="HTTP 503"):
            resume(tmp_path)
    service.come_back()
    assert outcome_of(resume(tmp_path)) == undisturbed
    assert len(service.answered) == ALL_SAMPLES


@pytest.mark.parametrize("status", [401, 402, 403, 400])
def test_an_episode_never_trains_on_what_was_scored_before_the_credit_ran_out(tmp_path, service, undisturbed, status):
    service.away_after(IN_EPISODE_2, status=status)
    with pytest.raises(RunFailed, match=f"(?s)no answer for 0.2 s.*HTTP {status}"):
        run(tmp_path, *SMALL, *served_by(service), "models.reward.call.outage_wait_s=0.2")
    service.come_back()
    assert outcome_of(resume(tmp_path)) == undisturbed


def test_a_prompt_that_alone_breaks_the_service_is_a_failure_and_no_outage(tmp_path, service):
    first = []

    def trouble(body):
        first.append(body["prompt"])
        return 500 if body["prompt"] == first[0] else None

    service.trouble = trouble
    settings = ["runtime.num_episode=1", "runtime.eval_data_path=null", "runtime.chunk_size=2"]
    (row,) = run(tmp_path, *SMALL, *served_by(service), *settings).metrics.read()
    assert row["reward_failures"] == 2


def test_a_function_that_cannot_reach_its_own_service_is_waited_for_too(tmp_path, service, undisturbed):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "ask.py").write_text(
        "import httpx\n"
        "def ask(prompt, response, row):\n"
        f"    reply = httpx.post('{service.url}', json=dict(response=response), trust_env=False)\n"
        "    return reply.raise_for_status().json()\n"
    )
    service.away_after(IN_EPISODE_2)
    with pytest.raises(RunFailed, match="return None"):
        run(tmp_path / "run", *SMALL, f"models.reward.function={tmp_path}/mine/ask.py:ask", NO_WAIT)
    service.come_back()
    assert outcome_of(resume(tmp_path / "run")) == undisturbed


def test_a_function_that_always_failed_is_fixed_and_the_run_resumes(tmp_path, undisturbed):
    (tmp_path / "mine").mkdir()
    file = tmp_path / "mine" / "reward.py"
    text = "from tests.support.service import score_of\ndef score(prompt, response, row): return score_of({})\n"
    file.write_text(text)
    with pytest.raises(RunFailed, match="KeyError"):
        run(tmp_path / "run", *SMALL, f"models.reward.function={file}:score")
    with pytest.raises(RunFailed):
        resume(tmp_path / "run")
    file.write_text(text.replace("{}", "dict(response=response)"))
    directory = resume(tmp_path / "run")
    assert outcome_of(directory) == undisturbed
    assert directory.metadata().baseline["eval_reward_failures"] == 0


def test_a_run_that_the_first_release_left_blocked_resumes(tmp_path, service):
    """Its service answered 503, and it was resumed once during the outage, which journalled the last failures."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-format-1-blocked", tmp_path / "run")
    directory = resume(folder, f"models.reward.url={service.url}")
    assert [row["reward_failures"] for row in directory.metrics.read()] == [0]
    assert len(service.answered) == 8
    samples = read_samples(folder, "train", 1)
    assert [sample["score"] for sample in samples] == pytest.approx([score_of(sample) for sample in samples])


def test_a_failure_on_held_out_rows_names_their_file(tmp_path):
    (tmp_path / "mine.jsonl").write_text(json.dumps({"prompt": "Hi", "keyword": "a"}) + "\n")
    (tmp_path / "rewards.py").write_text("def mentions(prompt, response, row): return row['keyword'] in response\n")
    settings = [f"runtime.data_path={tmp_path}/mine.jsonl", f"models.reward.function={tmp_path}/rewards.py:mentions"]
    (tmp_path / "held.jsonl").write_text("".join(json.dumps({"prompt": str(number)}) + "\n" for number in range(8)))
    settings.append(f"runtime.eval_data_path={tmp_path}/held.jsonl")
    with pytest.raises(RunFailed, match=r"(?s)KeyError.*held.jsonl \(runtime.eval_data_path\)"):
        run(tmp_path / "run", *settings)
