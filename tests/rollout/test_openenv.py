"""A real OpenEnv server on loopback is the environment."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import pytest

from conf.errors import Refusal
from conf.load import load_config
from conf.secrets import public_settings
from flows.store.code import code_references
from stages.rollout.outages import Patience, StayedAway
from stages.rollout.user.openenv import Session
from tests.rollout.support import CODE, called, policy, results_of, roll, rolled_out, small_run, user_code
from tests.support.in_process import run

ADD = called("add", a=1, b=2)


@contextmanager
def serving(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, command = f"http://127.0.0.1:{listener.getsockname()[1]}", [sys.executable, CODE / "openenv_server.py"]
        variables = os.environ | {"PYTHONPATH": str(folder), "FASTMCP_CHECK_FOR_UPDATES": "off"}
        server = subprocess.Popen([*command, str(listener.fileno())], pass_fds=[listener.fileno()], env=variables)
    with server:
        try:
            httpx.get(f"{url}/letters/health", timeout=120, trust_env=False).raise_for_status()
            yield url, server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def url(harness_folder):
    with serving(harness_folder) as (url, _):
        yield url


def at(url, *settings):
    return closing(user_code(f"rollout.environment={url}", *settings))


@pytest.mark.slow
def test_each_turn_is_a_step_and_a_group_shares_its_seed(url):
    with at(f"{url}/letters", "+rollout.environment_args.steps=3") as code:
        turns = "<think>long</think>a", "bb"
        first, same, other = (roll(code, *turns, row={"name": "Ann"}, group_seed=seed) for seed in (1, 1, 2))
    assert ([one["content"] for one in first.messages[1::2]], first.reward) == (["2 left", "1 left"], len("abbDone."))
    assert "'0 left'" in first.environment["observation"]
    assert first.prompt == same.prompt != other.prompt
    assert first.prompt[0]["content"].endswith(" for Ann.")


@pytest.mark.slow
def test_an_action_of_several_fields_is_json_and_one_that_is_not_valid_earns_nothing(url):
    move = '{"row": 2, "column": 3}'
    with at(f"{url}/moves") as code:
        valid, no_json, invalid = (roll(code, move, last) for last in (f"```json\n{move}\n```", "left", '{"row": 1}'))
    assert (valid.reward, '"column"' in valid.prompt[0]["content"]) == (12, True)
    assert ("no JSON object" in no_json.error, "Field required" in invalid.error) == (True, True)


@pytest.mark.slow
def test_mcp_tools_keep_their_state_and_pay_until_the_episode_ends(url):
    with at(f"{url}/total") as code:
        trajectory = roll(code, called("add", a="x"), ADD, ADD, ADD)
        assert [tool["function"]["description"] for tool in code.described.tools] == ["Adds two numbers to the total."]
    invalid, *results = results_of(trajectory)
    assert (results, trajectory.reward) == (["3", "6", str({"error": "The episode has ended."})], 2)
    assert "valid integer" in invalid


@pytest.mark.slow
def test_a_full_server_is_waited_for(url, monkeypatch):
    occupant, wait, reasons = Session(f"{url}/single", 60), Patience.wait, []

    async def after_making_room(patience, away):
        reasons.append(str(away))
        occupant.close()
        await wait(patience, away)

    monkeypatch.setattr(Patience, "wait", after_making_room)
    with at(f"{url}/single") as code:
        occupant.ask("reset", {})
        trajectory = roll(code, "a", "bb")
    assert (trajectory.reward, "is full" in reasons[0]) == (3, True)


@pytest.mark.slow
def test_a_server_that_dies_within_a_rollout_gives_no_score(harness_folder):
    with serving(harness_folder) as (url, server), at(f"{url}/total", "rollout.outage_wait_s=0") as code:
        conversation = policy(ADD)
        complete = conversation._complete

        async def after_killing(request):
            server.kill()
            server.wait()
            return await complete(request)

        conversation._complete, conversation.again = after_killing, lambda: conversation
        with pytest.raises(StayedAway, match="`add` had no answer"):
            asyncio.run(rolled_out(code, conversation))
        with pytest.raises(Refusal, match=r"^rollout\.environment is .*ConnectError"):
            user_code(f"rollout.environment={url}")


@pytest.mark.slow
def test_a_url_of_something_else_is_refused(url):
    with pytest.raises(Refusal, match=r"^rollout\.environment is .*/other.*404"):
        user_code(f"rollout.environment={url}/other")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["letters", "total"])
def test_a_server_trains(url, caller, tmp_path, name):
    settings = [f"rollout.environment={url}/{name}", "models.reward.path=null", "runtime.num_episode=1"]
    (row,) = run(tmp_path, *small_run(caller), *settings).metrics.read()
    assert (row["rollout_failures"], row["logprob_gap"] < 1e-3, row["policy_grad_norm"] > 0) == (0, True, True)


def test_a_url_is_no_code_and_its_password_is_not_stored():
    config = load_config({"rollout": {"environment": "https://ann:a-long-password@envs.py:8000"}})
    assert code_references(config) == {}
    assert public_settings(config)["rollout"]["environment"] == "https://ann:<redacted>@envs.py:8000"
