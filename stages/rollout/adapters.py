"""How each kind of user code drives a conversation: tools, an environment in either style, or an agent."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.chat import ROW_FIELDS, Message, Prompt, Unrenderable
from stages.chat.trajectory import Trajectory
from stages.rollout.conversation import Conversation, LimitReached
from stages.rollout.endpoint import Endpoint
from stages.rollout.processes import UserCode, UserCodeFailed, UserProcess

NO_PROMPT = "(the environment gives the prompt)"  # the one row of conf/data/environment.jsonl


@dataclass(frozen=True)
class Task:
    prompt: Prompt
    row: dict[str, Any]
    seed: int
    group_seed: int  # the responses of a group are compared, so they meet the same environment


class Rollout:
    """Runs one task to its end. The user's code cannot make it raise: a failure is the trajectory's `error`."""

    def __init__(
        self, code: UserCode, log: Path | None, endpoint: Endpoint | None, conversation: Conversation, task: Task
    ) -> None:
        self._code, self._endpoint, self._conversation, self._task = code, endpoint, conversation, task
        self._trajectory, self._described = conversation.trajectory, code.described
        # Apart, so that killing a tool that is stuck does not lose the environment.
        self._program, self._environment = UserProcess(code, task.seed, log), UserProcess(code, task.group_seed, log)

    async def run(self) -> Trajectory:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._program)
            await stack.enter_async_context(self._environment)
            try:
                if self._endpoint:
                    await self._with_agent(self._endpoint)
                elif self._described.style == "gym":
                    await self._with_steps()
                else:
                    await self._with_tools()
            except (UserCodeFailed, Unrenderable, LimitReached) as error:
                self._trajectory.error = str(error)
        return await self._conversation.finish()

    async def _with_tools(self) -> None:
        """As in TRL: until a turn has no call."""
        has_environment = self._described.style == "trl"
        observation = await self._timed(self._environment, "reset", self._row()) if has_environment else None
        messages = self._opening(observation or "")
        turn = await self._conversation.reply(messages)
        with suppress(LimitReached):
            while calls := turn.message.get("tool_calls"):
                self._conversation.require_a_turn()  # no tool is called for a result that nobody reads
                messages = [*messages, turn.message, *[await self._result(call) for call in calls]]
                turn = await self._conversation.reply(messages)
        if has_environment:
            await self._end_environment()

    async def _with_steps(self) -> None:
        """As in Gymnasium: each turn is an action, and each observation the user's next message."""
        observation = await self._timed(self._environment, "reset", self._row())
        messages = self._opening(observation, separator="\n\n")
        turn = await self._conversation.reply(messages)
        with suppress(LimitReached):
            while (observation := await self._timed(self._environment, "step", turn.text)) is not None:
                messages = [*messages, turn.message, {"role": "user", "content": observation}]
                turn = await self._conversation.reply(messages)
        await self._end_environment()

    async def _with_agent(self, endpoint: Endpoint) -> None:
        """An agent that raises at a limit has failed like any other, unless the user has given that a reward."""
        limit_reward = self._code.settings.limit_reward
        try:
            await self._run_agent(endpoint)
        except UserCodeFailed:
            if limit_reward is None or not (self._trajectory.limit and self._trajectory.turns):
                raise
            self._trajectory.reward = limit_reward

    async def _run_agent(self, endpoint: Endpoint) -> None:
        limit_s = self._code.settings.timeout_s
        await self._program.start()
        async with endpoint.session(self._conversation) as session:
            call = self._program.call("agent", self._row(), endpoint.base_url, session.key, timed=False)
            agent = asyncio.create_task(call)
            try:
                while not agent.done():
                    if session.idle_s >= limit_s:
                        raise UserCodeFailed(f"The agent made no request for {limit_s:g} s (rollout.timeout_s).")
                    await asyncio.wait([agent], timeout=limit_s - session.idle_s)
            finally:
                agent.cancel()
                await asyncio.wait([agent])
        self._trajectory.reward = agent.result()
        if not self._trajectory.turns:
            raise UserCodeFailed(session.refusal or "The agent returned without a request to its base_url.")

    async def _result(self, call: Message) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        process = self._environment if name in self._described.methods else self._program
        try:
            content = await self._timed(process, "tool", name, arguments)
        except UserCodeFailed as failure:
            self._trajectory.tool_errors += 1
            if failure.is_fatal and process is self._environment:
                raise
            content = str({"error": failure.summary})
        return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": content}

    async def _end_environment(self) -> None:
        self._trajectory.reward, self._trajectory.environment = await self._timed(self._environment, "outcome")

    async def _timed(self, process: UserProcess, method: str, *arguments: Any) -> Any:
        began = time.monotonic()
        try:
            return await process.call(method, *arguments)
        finally:
            self._trajectory.tool_seconds += time.monotonic() - began

    def _opening(self, observation: str, separator: str = "") -> list[Message]:
        """The run's tools take the place of any that the row lists."""
        prompt = self._task.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(dict, prompt))
        given = messages[-1]["content"].replace(NO_PROMPT, "")
        messages[-1]["content"] = separator.join(filter(None, [given, observation]))
        first: Message = messages[0]
        first.pop("tools", None)
        if self._described.tools:
            first["tools"] = self._described.tools
        return messages

    def _row(self) -> dict[str, Any]:
        prompt = self._task.prompt
        if not isinstance(prompt, str):
            prompt = [{name: value for name, value in one.items() if name not in ROW_FIELDS} for one in prompt]
        return {**self._task.row, "prompt": prompt}
