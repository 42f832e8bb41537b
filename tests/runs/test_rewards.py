"""Whole runs with other systems' rewards, and with judges."""

import json

import pytest

from conf.errors import Refusal
from flows.process.errors import RunFailed
from flows.store.samples import read_samples
from stages.rewards.judging import VERDICT_ALONE, instructions, quoted_case
from stages.rewards.reward import Sample
from tests.stages.scoring import FILE
from tests.support.in_process import resume, run, tiny
from tests.support.results import outcome_of
from tests.support.service import chat_endpoint

SMALL = [
    *("workflow=rloo", "workflow.samples_per_prompt=2", "runtime.num_episode=1", "runtime.offload=never"),
    *("runtime.sample_per_episode=8", "runtime.eval_data_path=null", "sampling.max_new_tokens=4"),
]


@pytest.fixture
def topics(tmp_path):
    rows = [{"prompt": f"Say {number}", "topic": ("maths", "code")[number % 2]} for number in range(4)]
    (tmp_path / "topics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"runtime.data_path={tmp_path}/topics.jsonl"


def test_each_row_is_scored_by_the_rewards_that_apply_to_it(tmp_path, topics):
    rewards = [f"models.reward={{function: '{FILE}:trl_topic', num_cpu: 1}}", "algorithm.rewards={reward: 1, rest: 2}"]
    rewards.append(f"+models.rest={{function: '{FILE}:trl_other_topic', num_cpu: 1}}")
    (metrics,) = run(tmp_path / "run", *SMALL, topics, *rewards).metrics.read()
    samples = read_samples(tmp_path / "run", "train", 1)
    assert [one["score"] for one in samples] == [
        len(one["response"]) if one["row"]["topic"] == "maths" else -2 for one in samples
    ]
    assert (len(samples), metrics["reward_failures"], metrics["usable_fraction"]) == (8, 0, 1)


def test_a_column_that_the_held_out_data_lacks_is_refused_before_anything_is_stored(tmp_path, topics):
    (tmp_path / "held.jsonl").write_text('{"prompt": "Hi"}')
    settings = [topics, f"runtime.eval_data_path={tmp_path}/held.jsonl", f"models.reward.function={FILE}:trl_topic"]
    with pytest.raises(Refusal, match=r"parameter 'topic', since the data in runtime\.eval_data_path"):
        run(tmp_path / "run", *settings)
    assert not (tmp_path / "run").exists()


def test_a_judges_outage_changes_nothing_and_its_key_is_stored_nowhere(tmp_path, monkeypatch, warned):
    key, answers_left = "made-up-key-0123456789", iter(range(8 + 3))

    def reply(body):
        if answers_left and next(answers_left, None) is None:
            return 503, f"busy, {body['authorization']}"
        return f"You are {body['authorization']}.\nScore: {len(body['messages'][1]['content']) % 11}"

    monkeypatch.setenv("GRADER", key)
    with chat_endpoint(reply) as (url, requests):
        judge = "judge={model: grader, rubric: Kind, api_key_env: GRADER}"
        settings = [f"models.reward.{one}" for one in (f"url={url}", judge, "call={retries: 0, outage_wait_s: 0}")]
        undisturbed = outcome_of(run(tmp_path / "whole", *SMALL, *settings))
        with pytest.raises(RunFailed, match="HTTP 503") as failure:
            run(tmp_path / "run", *SMALL, *settings)
        answers_left, before = None, len(requests)
        assert outcome_of(resume(tmp_path / "run")) == undisturbed
    for sample in read_samples(tmp_path / "run", "train", 1):
        assert sample["extras"]["reward"]["verdict"].endswith(f"Score: {sample['score']:.0f}")
    assert len(requests) - before == 8 - 3
    assert key not in str(failure.value) + warned()
    assert [file for file in tmp_path.rglob("*") if file.is_file() and key.encode() in file.read_bytes()] == []


def test_a_frozen_judge_gives_the_mean_of_the_verdicts_by_transformers_probabilities(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from stages.model_files.folders import model_folder

    judge = "models.reward.judge={model: reference, rubric: Kind, min_score: 8, max_score: 11}"
    run(tmp_path, *SMALL, judge)
    folder, settings = model_folder("random:llama"), tiny(tmp_path, judge).models["reward"].judge
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def logprob(question, verdict):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": f"Score: {verdict}"}]
        text = tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
        ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        with torch.no_grad():
            return model(ids).logits[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None]).sum()

    for sample in read_samples(tmp_path, "train", 1)[:3]:
        judged = Sample(sample["prompt"], sample["response"], {})
        question = f"{instructions(settings, VERDICT_ALONE, judged)}\n\n{quoted_case(judged, settings)}"
        chances = torch.stack([logprob(question, verdict) for verdict in range(8, 12)]).softmax(0)
        assert sample["score"] == pytest.approx(float(chances @ torch.arange(8.0, 12.0).double()), abs=1e-3)
