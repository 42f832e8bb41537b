"""`flows.trial` against real runs, a mock endpoint, and a user's mistakes."""

import json
import shutil
import subprocess
import sys

import pytest

from conf.errors import Refusal
from flows.process.errors import RunFailed
from flows.store.samples import read_samples
from tests.rollout.support import CODE, FIVE_TURNS, small_run
from tests.support import in_process
from tests.support.service import chat_endpoint, serving

RULE = f"models.reward.function={CODE}/environments.py:count_results"
SUM = ["+models.brevity={function: length, num_cpu: 1}", "+algorithm.rewards.brevity=0.5"]
TOOL = '''
def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + bee
'''


def assert_alike(batch, samples):
    names = [name for name in samples[0] if name.startswith("score") or name in ("response", "rollout_messages")]
    assert {name: list(batch[name]) for name in names} == {name: [one[name] for one in samples] for name in names}
    assert len(set(batch["response"])) > 1


def test_a_trial_has_the_responses_and_scores_of_the_run_and_of_its_evaluation(trial, tmp_path, monkeypatch, capsys):
    settings = ["workflow=grpo", "runtime.num_episode=1", *SUM]
    run = in_process.run(tmp_path / "run", *settings)
    monkeypatch.chdir(tmp_path)
    (batch,) = trial("+experiment=tiny", *settings, f"runtime.output_dir={tmp_path}/other")
    assert_alike(batch, read_samples(run.path, "train", 1))
    printed = capsys.readouterr().out
    assert f"(reward: {batch['score_reward'][0]:.4g}, brevity x 0.5: {batch['score_brevity'][0]:.4g})" in printed
    (batch,) = trial("+experiment=tiny", "--held-out", *settings, "--prompts", 100)
    assert_alike(batch.select(range(64)), read_samples(run.path, "eval", 0))
    assert [entry.name for entry in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    "rollout",
    [
        pytest.param([f"rollout.tools={CODE}/tools.py:add", RULE], id="tools"),
        pytest.param([*FIVE_TURNS, RULE], id="steps"),
        pytest.param([f"rollout.environment={CODE}/environments.py:Counter"], id="methods"),
        pytest.param([f"rollout.agent={CODE}/on_openai.py:forgetting"], id="agent"),
    ],
)
@pytest.mark.slow
def test_rollouts_of_several_turns_are_those_of_the_run(trial, caller, tmp_path, rollout):
    settings = [*small_run(caller), "runtime.num_episode=1", "models.reward.path=null", *rollout]
    run = in_process.run(tmp_path, *settings)
    (batch,) = trial("+experiment=tiny", *settings)
    assert_alike(batch, read_samples(run.path, "train", 1))


def calling_endpoint(requests):
    """A model that calls `add`, and then repeats the result. OpenAI's own types check what it is sent and gives."""
    from openai.types.chat import ChatCompletion
    from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
    from pydantic import TypeAdapter

    adapter = TypeAdapter(CompletionCreateParamsNonStreaming)

    def handle(request, body):
        checked = adapter.validate_python(body)
        list(checked["tools"]), [list(message.get("tool_calls", ())) for message in checked["messages"]]
        requests.append({**body, "authorization": request.headers["Authorization"]})
        last, call = body["messages"][-1], {"name": "add", "arguments": '{"a": 20, "b": 22}'}
        message = {"role": "assistant", "content": f"It is {last['content']}."}
        if last["role"] != "tool":
            message |= {"content": None, "tool_calls": [{"id": "x", "type": "function", "function": call}]}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if last["role"] != "tool" else "stop"}
        reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "big", "choices": [choice]}
        request.send_response(200)
        request.end_headers()
        request.wfile.write(ChatCompletion.model_validate(reply).model_dump_json().encode())

    return serving(handle)


@pytest.fixture
def without_weights(caller, tmp_path):
    folder = shutil.copytree(caller, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    return ["+experiment=tiny", *small_run(folder), "models.reward.num_cpu=1", "models.reward.path=null", RULE]


def test_an_endpoint_calls_the_tools_and_the_policys_weights_are_not_needed(
    trial, without_weights, monkeypatch, capsys
):
    requests = []
    monkeypatch.setenv("BIG_KEY", "made-up-key-0123456789")
    with calling_endpoint(requests) as url:
        endpoint = ["--url", url.replace("/score", "/v1"), "--model", "big", "--api-key-env", "BIG_KEY"]
        (batch,) = trial(*without_weights, f"rollout.tools={CODE}/tools.py:add", *endpoint, "--prompts", 1)
    assert (list(batch["response"]), batch["score"].tolist()) == (["It is 42."] * 4, [1] * 4)
    _, call, result = requests[-1]["messages"]
    assert (result["content"], result["tool_call_id"]) == ("42", call["tool_calls"][0]["id"])
    assert {(one["tools"][0]["function"]["name"], one["authorization"]) for one in requests} == {
        ("add", "Bearer made-up-key-0123456789")
    }
    assert len({request["seed"] for request in requests}) == 8
    assert '[assistant calls] add({"a": 20, "b": 22})\n  [tool add] 42\n' in capsys.readouterr().out


def test_a_broken_tool_shows_its_own_line_once_and_fails_the_trial(trial, without_weights, tmp_path, capsys):
    (tmp_path / "tools.py").write_text(TOOL)
    with calling_endpoint([]) as url, pytest.raises(RunFailed, match="All 8 calls of tools failed"):
        trial(*without_weights, f"rollout.tools={tmp_path}/tools.py:add", "--url", url, "--model", "big")
    errors = capsys.readouterr().err
    assert errors.count(f'Traceback (most recent call last):\n  File "{tmp_path}/tools.py", line 9, in add\n') == 1


@pytest.mark.slow
def test_the_command_shows_a_rewards_own_line_and_no_text_drives_the_terminal(tmp_path):
    reward = "def odd(prompt, response, row):\n    print(response)\n    raise ValueError(response)\n"
    (tmp_path / "rewards.py").write_text(reward)
    with chat_endpoint(lambda body: "\x1b[2J\r\n  Score: 99") as (url, _):
        settings = [
            "+experiment=tiny",
            f"models.reward.function={tmp_path}/rewards.py:odd",
            "sampling.max_new_tokens=40",
        ]
        command = [sys.executable, "-m", "flows.trial", *settings, "--url", url, "--model", "big"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert f'Traceback (most recent call last):\n  File "{tmp_path}/rewards.py", line 3, in odd\n' in done.stderr
    assert "    | \\x1b[2J\\r\n    |   Score: 99\n  Score: missing" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


def test_the_runs_limit_cuts_an_endpoints_reply(trial):
    with chat_endpoint(lambda body: "A long answer, in bytes.") as (url, requests):
        endpoint = ["--url", url, "--model", "big", "--request", json.dumps({"seed": None, "min_p": 0.1})]
        (batch,) = trial("+experiment=tiny", "models.reward={function: length, num_cpu: 1}", *endpoint, "--prompts", 1)
    assert (batch["response"], batch["finish_reason"]) == (("A long answe",), ("length",))
    assert requests[0].keys() - {"path", "authorization"} == {"model", "messages", "max_tokens", "temperature", "min_p"}


def test_an_endpoint_that_refuses_gives_no_response(trial):
    with chat_endpoint(lambda body: (400, "no such model")) as (url, _), pytest.raises(Refusal, match="no such model"):
        trial("+experiment=tiny", "--url", url, "--model", "big")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prompts 0", "--prompts is 0"),
        ("--model big", "--model would do nothing without --url"),
        ("--url http://127.0.0.1:9/v1", "--url needs --model"),
        ("--task maths", "--task names 'maths'"),
        ("--watch", "nothing to watch"),
        ("workflow=sft", "samples nothing"),
        ("--held-out runtime.eval_data_path=null", "--held-out needs runtime.eval_data_path"),
        ("rollout.max_turns=3", "rollout.max_turns has no effect"),
    ],
)
def test_what_cannot_be_tried_is_refused_by_name(trial, arguments, message):
    with pytest.raises(Refusal, match=message):
        trial("+experiment=tiny", *arguments.split())


AGENT = """
from openai import OpenAI
from pydantic import BaseModel

class Sum(BaseModel):
    total: int

def agent(row, base_url, api_key):
    messages = [{"role": "system", "content": "Add up."}, {"role": "user", "content": row["prompt"]}]
    client = OpenAI(base_url=base_url, api_key=api_key)
    reply = client.chat.completions.parse(model="policy", messages=messages, response_format=Sum, stop="END")
    return reply.choices[0].message.parsed.total
"""


@pytest.mark.slow
def test_an_agents_request_reaches_the_endpoint_with_its_format(trial, without_weights, tmp_path, capsys):
    (tmp_path / "agent.py").write_text(AGENT)
    with chat_endpoint(lambda body: '{"total": 7}') as (url, requests):
        agent = [f"rollout.agent={tmp_path}/agent.py:agent", "--url", url, "--model", "big", "--prompts", 1]
        (batch,) = trial(*without_weights, *agent)
    assert batch["score_rollout"].tolist() == [7] * 4
    assert list(requests[0]["response_format"]["json_schema"]["schema"]["properties"]) == ["total"]
    assert requests[0]["stop"] == ["END"]
    assert "| Add up." in capsys.readouterr().out


@pytest.mark.slow
def test_an_endpoint_is_asked_once_for_a_turn_that_an_agent_streams(trial, without_weights):
    reply = "More than the first part of a stream."
    with chat_endpoint(lambda body: reply) as (url, requests):
        agent = [f"rollout.agent={CODE}/streaming.py:streamed", "--url", url, "--model", "big", "--prompts", 1]
        (batch,) = trial(*without_weights, *agent)
    assert (batch["score_rollout"].tolist(), [one["max_tokens"] for one in requests]) == ([len(reply)] * 4, [60] * 4)


@pytest.mark.slow
def test_a_broken_environment_shows_its_own_line(trial, without_weights, tmp_path):
    steps = (
        "    def reset(self, seed=None):\n        return 'Go.', {}\n    def step(self, action):\n        return 1 / 0\n"
    )
    (tmp_path / "game.py").write_text(f"class Game:\n{steps}")
    own_line = rf'last\):\n  File "{tmp_path}/game.py", line 5, in step'
    with chat_endpoint(lambda body: "Left.") as (url, _), pytest.raises(RunFailed, match=own_line):
        trial(*without_weights, f"rollout.environment={tmp_path}/game.py:Game", "--url", url, "--model", "big")
