"""A reward gets all of a rollout, or exactly what its own system would show it."""

import json
from contextlib import closing

import numpy as np
import pytest

from conf.errors import Refusal
from conf.schema import ModelConfig
from stages import Batch
from stages.chat.tokens import Chat
from stages.model_files.folders import load_tokenizer
from stages.models.scoring import Scoring, scored_inputs
from tests.data.support import saved
from tests.rollout.support import CODE, TEMPLATE, called, roll, small_run, user_code
from tests.stages.scoring import scored
from tests.support.in_process import run
from tests.support.rounds import trained_samples
from tests.support.service import judge

CALL = {"type": "function", "id": "call00001", "function": {"name": "wipe", "arguments": {"disk": "second"}}}
TURNS = [
    {"role": "assistant", "content": "At once.", "tool_calls": [CALL]},
    {"role": "tool", "name": "wipe", "tool_call_id": "call00001", "content": "Wiped."},
    {"role": "assistant", "content": "Nothing happened."},
]
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Alternate.') }}"
    "{% endif %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def function(folder, text):
    (folder / "mine").mkdir(exist_ok=True)
    (folder / "mine" / "own.py").write_text(text)
    return f"{folder}/mine/own.py:own"


def read_by_a_reward_model(template, turns, at_eos=False):
    tokenizer = load_tokenizer("random:llama")
    tokenizer.chat_template = template
    batch = Batch({"prompt": ["Tidy up."], "response": ["Nothing happened."], "rollout_messages": [turns]})
    (row,) = scored_inputs(Chat(tokenizer), batch, Scoring(at_eos, at_eos), 4096, None)
    return tokenizer, tokenizer.decode([*row.prompt, *row.response])


def test_a_reward_model_reads_a_rollout_as_transformers_renders_it():
    tokenizer, text = read_by_a_reward_model(TEMPLATE, TURNS)
    assert text == tokenizer.apply_chat_template([{"role": "user", "content": "Tidy up."}, *TURNS], tokenize=False)


@pytest.mark.parametrize("at_eos", [False, True])
@pytest.mark.parametrize("template", [TEMPLATE, ALTERNATING, None], ids=["with tools", "without", "no template"])
@pytest.mark.parametrize("turns", [TURNS, TURNS[:2], TURNS[:1]], ids=["whole", "no room to answer", "at its last turn"])
def test_a_reward_model_loses_no_turn_call_or_result_whatever_its_template(template, turns, at_eos):
    _, text = read_by_a_reward_model(template, turns, at_eos)
    assert all(part in text for part in ("Tidy up.", "wipe", "second", *(turn["content"] for turn in turns)))


def test_a_service_and_a_function_in_rotas_style_get_the_messages(tmp_path):
    with judge() as service:
        scored(ModelConfig(url=service.url, num_cpu=1), ["Nothing happened."], rollout_messages=[TURNS])
    assert service.answered[0]["messages"] == TURNS
    own = ModelConfig(function=function(tmp_path, "def own(prompt, response, row, messages): return len(messages)"))
    assert [scored(own, ["a"], **turns)[0][0] for turns in ({"rollout_messages": [TURNS]}, {})] == [3, 1]


def test_as_in_trl_a_completion_ends_before_the_results_that_had_no_room(tmp_path):
    own = ModelConfig(function=function(tmp_path, "def own(completions, **_): return list(map(len, completions))"))
    assert scored(own, ["a", "b"], rollout_messages=[TURNS, TURNS[:2]])[0].tolist() == [3, 1]


def test_trls_environments_keep_their_class_and_their_objects():
    with closing(user_code(f"rollout.environment={CODE}/stateful.py:Game")) as code:
        trajectory = roll(code, called("add", a=1, b=2), called("add", a=3, b=4))
    columns = {"rollout_messages": [trajectory.messages], "rollout_environment": [trajectory.environment]}
    scores, context = scored(ModelConfig(function=f"{CODE}/stateful.py:total", num_cpu=1), ["a"], **columns)
    assert scores.tolist() == [10], context.warnings
    scores, context = scored(ModelConfig(function=f"{CODE}/stateful.py:locked", num_cpu=1), ["a"], **columns)
    assert np.isnan(scores[0])
    assert "`lock` is too large or no plain data" in context.warnings[0]


@pytest.mark.slow
def test_verls_function_gets_all_that_follows_the_prompt_and_the_number_of_turns(caller, tmp_path):
    own = "def own(solution_str, extra_info, **_): return {'score': extra_info['num_turns'], 'seen': solution_str}"
    settings = [f"rollout.tools={CODE}/tools.py:add", f"models.reward.function={function(tmp_path, own)}"]
    directory = run(tmp_path / "run", *small_run(caller), *settings, "models.reward.path=null", "runtime.num_episode=1")
    samples, tokenizer = trained_samples(directory), load_tokenizer(str(caller))
    assert any(len(sample["rollout_messages"]) > 1 for sample in samples)
    for sample in samples:
        assert json.dumps(tokenizer.decode(sample["response_ids"], skip_special_tokens=True)) in json.dumps(sample)
        assert sample["score"] == 2 * sum(message["role"] == "assistant" for message in sample["rollout_messages"])


@pytest.mark.slow
def test_a_mixtures_reward_gets_none_for_a_column_that_a_whole_held_out_set_lacks(tmp_path):
    own = "def own(completions, answer, **more): return [1 + pair.count(None) for pair in zip(answer, more['level'])]"
    mixture = saved(tmp_path / "mixture.jsonl", [{"prompt": "Sum?", "answer": "3", "level": 1}, {"prompt": "Poem?"}])
    settings = [
        f"runtime.data_path={mixture}",
        f"runtime.eval_data_path={saved(tmp_path / 'poems.jsonl', [{'prompt': 'Ode?'}])}",
    ]
    settings += [
        "models.reward.path=null",
        f"models.reward.function={function(tmp_path, own)}",
        "runtime.num_episode=1",
    ]
    assert run(tmp_path / "run", *settings).metrics.read()[0]["eval_reward_mean"] == 3


@pytest.mark.parametrize("judging", [False, True])
def test_a_prompt_that_a_reward_model_or_a_judge_cannot_read_is_refused_before_launch(tmp_path, judging):
    from tests.engines.support import save_model

    model = save_model(
        tmp_path / "model", "llama", "lm" if judging else "score", max_position_embeddings=64, num_labels=1
    )
    rows = saved(tmp_path / "rows.jsonl", [{"prompt": "Short?"}, {"prompt": "Long " * 20}])
    settings = [f"models.reward.path={model}", f"runtime.data_path={rows}", "runtime.eval_data_path=null"]
    settings += ["models.reward.judge.rubric=Kind?"] * judging + ["workflow=grpo", "data.max_prompt_tokens=null"]
    with pytest.raises(
        Refusal, match=f"64 positions, and a prompt of runtime.data_path {'with' if judging else 'takes'}"
    ):
        run(tmp_path / "run", *settings)
