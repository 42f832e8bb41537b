"""Tools, environments and agents in their real processes, with a scripted policy."""

import asyncio
import json
import subprocess
import sys
from ast import literal_eval
from contextlib import closing
from dataclasses import replace

import httpx
import psutil
import pytest
from tenacity import Retrying, retry, stop_after_delay, wait_fixed

from conf.errors import Refusal
from conf.load import load_config
from conf.schema.rollout import RolloutConfig
from conf.secrets import public_settings
from flows.launch.user_code import check_user_code
from flows.plan.hardware import plan_for
from stages.backends.sglang.server import free_port
from stages.rollout.apis.chat_completions import ChatRequest
from stages.rollout.calculator import calculator
from stages.rollout.conversation import AgentMisused
from stages.rollout.processes import UserCode
from stages.rollout.user.loading import load
from tests.rollout.support import (
    CODE,
    FIVE_TURNS,
    MCP_OVER_STDIO,
    ROOMY,
    called,
    plain_chat,
    policy,
    results_of,
    roll,
    rolled_out,
    scripted,
    user_code,
)

CHAT = plain_chat()
ADD = called("add", a=1, b=2)


@pytest.fixture(scope="module")
def tools():
    with closing(user_code(f"rollout.tools={CODE}/tools.py:ALL", "rollout.max_result_chars=60")) as code:
        yield code


@pytest.fixture(scope="module")
def counter():
    with closing(user_code(f"rollout.environment={CODE}/environments.py:Counter")) as code:
        yield code


@pytest.fixture(scope="module")
def agent():
    with closing(user_code(f"rollout.agent={CODE}/on_openai.py:any_of_them")) as code:
        yield code


def test_sync_and_async_tools_answer_in_order_and_a_long_result_is_cut(tools):
    trajectory = roll(tools, ADD + called("shout", text="a"), called("shout", text="b", times=100))
    assert results_of(trajectory) == ["3", "A", "B" * 60 + " [cut: 40 more characters]"]
    assert (trajectory.turns, trajectory.tool_calls, trajectory.tool_errors, trajectory.response) == (3, 3, 0, "Done.")


def test_whatever_goes_wrong_in_a_tool_the_model_reads_it_and_goes_on(tools):
    failing = [called("misbehave", how=how) for how in ("raise", "exit", "crash")] + [called("other"), called("add")]
    trajectory = roll(tools, "".join(failing), ADD)
    errors = ["'raise'", "3", "The process that ran the call has crashed.", "Tool other not found."]
    *first, missing, last = results_of(trajectory)
    assert (first, last) == ([str({"error": error}) for error in errors], "3")
    assert "missing 2 required" in missing
    assert (trajectory.tool_errors, trajectory.error) == (5, "")


def test_a_call_that_cannot_be_parsed_is_counted_apart(tools):
    trajectory = roll(tools, ADD, ADD.replace("}", "", 1))
    assert (trajectory.tool_calls, trajectory.tool_errors, trajectory.malformed_calls) == (1, 0, 1)


def test_a_tool_that_passes_its_limit_is_interrupted_or_killed_with_what_it_started(tmp_path):
    stuck = [called("misbehave", how="hang"), called("shout", text="never")]
    stuck.append(called("misbehave", how="deaf", file=str(tmp_path / "pid")))
    with closing(user_code(f"rollout.tools={CODE}/tools.py:ALL", "rollout.timeout_s=1")) as code:
        results = results_of(roll(code, "".join(stuck), ADD))
        assert ["passed its limit of 1 s" in result for result in results] == [True, True, True, False]
        assert_ends(tmp_path / "pid")


@retry(stop=stop_after_delay(30), wait=wait_fixed(0.1), reraise=True)
def assert_ends(file):
    pid = int(file.read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_what_a_tool_started_ends_with_its_rollout(tools, tmp_path):
    roll(tools, called("misbehave", how="raise", file=str(tmp_path / "pid")))
    assert_ends(tmp_path / "pid")


def test_tools_from_a_notebook_share_their_objects():
    notes = []

    def add(a: int, b: int) -> None:
        """Notes a sum.

        Args:
            a: One.
            b: Another.
        """
        notes.append(a + b)

    def read() -> list:
        """Reads the notes."""
        return notes

    async def in_a_cell():
        with closing(UserCode(load_config({"rollout": {"tools": [add, read]}}))) as code:
            return await rolled_out(code, policy(ADD, called("read")))

    assert results_of(asyncio.run(in_a_cell())) == ["None", "[3]"]


def test_a_dict_of_environments_may_come_from_python():
    class Quiet:
        def reset(self, **row):
            return " Hush."

    with closing(UserCode(load_config({"rollout": {"environment": {"quiet": Quiet}}}))) as code:
        assert roll(code, row={"environment": "quiet"}).prompt[0]["content"] == "Go. Hush."


def test_no_tool_is_called_at_the_last_turn(tools, tmp_path):
    trajectory = roll(tools, ADD, called("wait_for", file=str(tmp_path / "never")), limits=replace(ROOMY, turns=2))
    assert (results_of(trajectory), trajectory.limit, trajectory.tool_calls) == (["3"], "rollout.max_turns", 1)


def test_a_result_with_no_room_has_no_tokens_but_is_among_the_messages(tools):
    trajectory = roll(tools, ADD, limits=replace(ROOMY, new_tokens=len(CHAT.ids(ADD)) + 2))
    assert (results_of(trajectory), trajectory.limit) == (["3"], "sampling.max_new_tokens")
    assert all(trajectory.sequences[0].loss_mask)


def test_a_rollout_finishes_while_anothers_tool_blocks(tools, tmp_path):
    async def both():
        blocked = asyncio.create_task(rolled_out(tools, policy(called("wait_for", file=str(tmp_path / "go")))))
        free = await rolled_out(tools, policy(ADD, ADD))
        (tmp_path / "go").touch()
        return results_of(free), results_of(await blocked)

    assert asyncio.run(both()) == (["3", "3"], ["there"])


def test_an_environment_in_trls_style_has_its_own_state_prompt_and_reward(counter):
    first, same_group, other = (roll(counter, ADD, ADD, group_seed=seed) for seed in (1, 1, 2))
    assert (results_of(first), first.reward, first.environment["total"]) == (["3", "6"], 6, "6")
    draws = [literal_eval(one.environment["draws"])[1] for one in (first, same_group, other)]
    assert draws[0] == draws[1] == tuple(draws[0])
    assert set(draws[0]).isdisjoint(draws[2])
    assert first.prompt[0]["content"].startswith("Go. Draw ")
    assert first.prompt == same_group.prompt != other.prompt
    assert [tool["function"]["name"] for tool in counter.described.tools] == ["add"]


@pytest.mark.parametrize(("breaks", "error"), [("reset", "no sandbox"), ("crash", "crashed"), ("reward", "'much'")])
def test_an_environment_that_breaks_gives_no_reward(counter, breaks, error):
    assert error in roll(counter, ADD, row={"breaks": breaks}).error


def test_an_environment_in_gymnasiums_style_sums_its_rewards_and_takes_a_rows_seed():
    with closing(user_code(*FIVE_TURNS, "+rollout.environment_args.steps=3")) as code:
        trajectory, short = (roll(code, "a", "bb", row={"seed": 4}, limits=replace(ROOMY, turns=n)) for n in (3, 2))
    contents = [message["content"] for message in trajectory.prompt + trajectory.messages]
    assert contents == ["Go.\n\nSeed 4.", "a", "2 left", "bb", "1 left", "Done."]
    assert [(one.reward, one.limit) for one in (trajectory, short)] == [(8, ""), (3, "rollout.max_turns")]


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_on_the_openai_client_gives_the_tokens_that_the_same_tools_give(agent, tools, stream):
    turns = ["Now. " + '<tool_call>{"arguments":{"b":2,"a":1},"name":"add"}</tool_call>', ADD + ADD]
    trajectory = roll(agent, *turns, row={"stream": stream})
    ((row,), (expected,)) = trajectory.sequences, roll(tools, *turns).sequences
    assert (row.response_ids, row.loss_mask, trajectory.reward) == (expected.response_ids, expected.loss_mask, 3)


def test_a_rewritten_history_begins_a_row(agent):
    trajectory = roll(agent, "one", "two", row={"does": "forget"})
    trained = [(piece["row"], piece["text"]) for piece in trajectory.transcript if piece["trained"]]
    assert trained == [(0, "one</s>"), (0, "two</s>"), (1, "Done")]
    assert (
        CHAT.tokenizer.decode(trajectory.sequences[1].prompt_ids) == "<turn>user\nIn short: two</s>\n<turn>assistant\n"
    )


def test_the_prompt_of_a_later_row_takes_none_of_the_new_tokens(agent):
    (first, _) = roll(agent, "one", "two", row={"does": "forget"}).sequences
    just_enough = replace(ROOMY, new_tokens=len(first.response_ids) + 4)
    assert roll(agent, "one", "two", row={"does": "forget"}, limits=just_enough).response == "Done"


@pytest.mark.parametrize(
    ("fields", "refused"),
    [
        ({"top_p": 1, "frequency_penalty": 0, "logprobs": False, "parallel_tool_calls": True, "user": "me"}, None),
        ({"top_k": 5}, "sampling.top_k"),
        ({"temperature": 3}, "temperature"),
        ({"tool_choice": "required"}, "`tool_choice`"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"not": {}}}}}, "force"),
        *(({name: 1}, f"`{name}`") for name in ("seed", "presence_penalty", "logprobs", "guided_regex")),
        ({"chat_template_kwargs": {"mood": "calm"}}, "`chat_template_kwargs.mood`"),
        ({"parallel_tool_calls": False}, "`parallel_tool_calls`"),
    ],
)
def test_a_field_of_a_request_that_would_have_no_effect_gets_status_400(agent, fields, refused):
    error = roll(agent, row={"does": "ask", "fields": [fields]}).error
    assert (refused in error and "400" in error) if refused else not error


def test_a_refused_field_in_a_later_request_is_not_held_against_the_policy(agent):
    with pytest.raises(AgentMisused, match="`seed`"):
        roll(agent, "one", row={"does": "ask", "fields": [{}, {"seed": 1}]})


def test_an_agent_that_raises_at_a_limit_has_failed_and_keeps_its_tokens(agent):
    trajectory = roll(agent, "one", row={"does": "ask", "fields": [{}] * 3}, limits=replace(ROOMY, turns=1))
    assert (trajectory.reward, trajectory.limit, trajectory.response) == (None, "rollout.max_turns", "one")
    assert "400" in trajectory.error


def test_a_row_chooses_among_a_dict_of_environments_as_in_trl():
    with closing(user_code(f"rollout.environment={CODE}/environments.py:BY_NAME")) as code:
        counted, shown = (roll(code, ADD, row={"environment": name, "level": 1}) for name in ("counter", "columns"))
    assert (results_of(counted), counted.reward) == (["3"], 3)
    assert (shown.prompt[0]["content"], shown.reward, results_of(shown)) == ("Go. level prompt", None, [])
    assert "tool add" not in shown.transcript[0]["text"]


@pytest.mark.slow
def test_the_policy_reads_all_of_an_mcp_tools_result_and_nothing_twice():
    calls = called("report") + called("report", fails=True) + called("primes") + called("point") + called("files")
    with closing(user_code(MCP_OVER_STDIO)) as code:
        report, failed, primes, point, files, bare = results_of(roll(code, calls, called("report", is_bare=True)))
    assert report == 'See below.\n{"depth": 4, "port": "Tromsø"}'
    assert (failed, bare) == (str({"error": report}), report.removeprefix("See below.\n"))
    assert (primes, json.loads(point)) == ("2\n3", {"x": 1})
    assert files == "[resource_link: file:///map, map, The harbour.]\na,b\n[image: image/png]"


def test_at_a_limit_an_agent_still_gives_its_reward(agent):
    trajectory = roll(agent, ADD, ADD, ADD, limits=replace(ROOMY, turns=2))
    assert (trajectory.reward, trajectory.limit, trajectory.error) == (2, "rollout.max_turns", "")


def test_an_agent_that_asks_for_ever_after_a_limit_is_ended_and_counts(agent, monkeypatch):
    monkeypatch.setattr(agent.settings, "timeout_s", 5)
    monkeypatch.setattr(agent.settings, "limit_reward", -2)
    trajectory = roll(agent, ADD, row={"does": "insist"}, limits=replace(ROOMY, turns=1))
    assert (trajectory.reward, trajectory.limit, trajectory.error) == (-2, "rollout.max_turns", "")


@pytest.mark.slow
def test_openai_agents_gives_its_reward_at_a_limit():
    with closing(user_code(f"rollout.agent={CODE}/on_agents_sdk.py:agent")) as code:
        trajectory = roll(code, ADD, ADD, ADD, limits=replace(ROOMY, turns=2))
    assert (trajectory.reward, trajectory.limit) == (2, "rollout.max_turns")


@pytest.mark.slow
def test_openai_agents_makes_no_trace_of_a_rollout(monkeypatch):
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    with closing(user_code(f"rollout.agent={CODE}/on_agents_sdk.py:traced")) as code:
        assert roll(code, ADD).reward == 0


def test_a_client_that_stopped_waiting_gets_the_turn_that_was_recorded(agent):
    slowly = scripted(CHAT, ["One</s>", "Another</s>"], delay_s=1.5)
    trajectory = asyncio.run(rolled_out(agent, slowly, row={"does": "hurry"}))
    assert (trajectory.turns, trajectory.reward) == (1, len("One"))


@pytest.mark.parametrize(
    ("does", "error"),
    [("guess", "AuthenticationError"), ("embed", "Rota serves POST"), ("nothing", "without a request")],
)
def test_an_agent_that_fails_gives_no_reward_and_a_cause(agent, does, error):
    assert error in roll(agent, row={"does": does}).error


def test_an_agent_that_hangs_is_killed(agent, monkeypatch):
    monkeypatch.setattr(agent.settings, "timeout_s", 0.5)
    assert "no request for 0.5 s" in roll(agent, row={"does": "hang"}).error


@pytest.mark.parametrize(
    "fields", [{"n": 2}, {"messages": []}, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}]
)
def test_a_request_that_cannot_be_honoured_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        ChatRequest.model_validate({"messages": [{"role": "user", "content": "Hi"}]} | fields)


@pytest.mark.slow
def test_an_mcp_server_over_http_answers_and_its_errors_reach_the_model():
    port = free_port("127.0.0.1")
    with subprocess.Popen([sys.executable, CODE / "mcp_server.py", str(port)]) as server:
        try:
            url = f"http://127.0.0.1:{port}/mcp"
            Retrying(stop=stop_after_delay(120), wait=wait_fixed(0.2))(httpx.head, url, trust_env=False)
            with closing(user_code(f"+rollout.mcp_servers.sums.url={url}")) as code:
                trajectory = roll(code, ADD, called("read"), called("add", a="x"))
        finally:
            server.kill()
    assert (results_of(trajectory)[:2], trajectory.tool_errors) == (["served 3", "Milk."], 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": ["add"]}, "Write `file.py:name`"),
        ({"tools": [f"{CODE}/tools.py:ad"]}, "rollout.tools: .* has no 'ad'"),
        ({"tools": [f"{CODE}/environments.py:Counter"]}, "A tool is a function"),
        ({"agent": f"{CODE}/tools.py:add"}, r"as agent\(row, base_url, api_key\)"),
        ({"environment": f"{CODE}/environments.py:FiveSteps", "environment_args": {"stepz": 1}}, "stepz"),
    ],
)
def test_code_that_does_not_suit_its_setting_is_refused(settings, message):
    with pytest.raises(Refusal, match=message):
        load(RolloutConfig(**settings))


ONE_TOOL = f"rollout.tools={CODE}/tools.py:add"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([ONE_TOOL, "workflow=sft"], "rollout.tools would do nothing"),
        ([ONE_TOOL, "rollout.agent=a:b"], "rollout.agent makes its own calls"),
        ([ONE_TOOL, "sampling.tokens_per_round=4", "rollout.concurrency=2"], "keeps its process"),
        (["+rollout.mcp_servers.one.comand=x"], "rollout.mcp_servers.one must be"),
        (["rollout.agent=a:b", "rollout.host=192.0.2.1"], "cannot listen"),
        ([f"rollout.environment={CODE}/environments.py:Unrewarded", "models.reward.path=null"], "Nothing gives a"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ([ONE_TOOL], "no place for its 'tools'"),
                ([f"rollout.tools={CODE}/tools.py:undocumented"], "'undocumented' cannot be described"),
                ([ONE_TOOL, f"rollout.environment={CODE}/environments.py:Counter"], "named 'add'"),
                ([ONE_TOOL, *FIVE_TURNS], "takes each turn as its action"),
                (["+rollout.mcp_servers.one.command=/no/such/program"], "one did not list its tools"),
            ]
        ),
    ],
)
def test_the_plan_refuses_what_could_not_run(settings, message):
    config = load_config(["+experiment=tiny", *settings])
    with pytest.raises(Refusal, match=message):
        check_user_code(config, plan_for(config))


def test_a_servers_token_is_stored_as_its_variable(monkeypatch):
    monkeypatch.setenv("SEARCH_TOKEN", "a long secret")
    server = {"url": "http://127.0.0.1/mcp", "headers": {"Authorization": "Bearer ${oc.env:SEARCH_TOKEN}"}}
    config = load_config({"rollout": {"mcp_servers": {"search": server}}})
    assert config.rollout.mcp_servers["search"]["headers"] == {"Authorization": "Bearer a long secret"}
    assert public_settings(config)["rollout"]["mcp_servers"]["search"] == server


def test_the_calculator_does_arithmetic_and_nothing_else():
    assert [calculator(text) for text in ("123 * 456", " -(1 + 2) / 4", "0.1 + 0.2")] == [56088, -0.75, 0.3]
    for text in ("__import__('os')", "9 ** 9 ** 9", "'a' * 9"):
        with pytest.raises(ValueError, match="Only numbers"):
            calculator(text)
