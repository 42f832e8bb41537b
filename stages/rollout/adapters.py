"""A `RolloutDriver` runs a conversation with the user's code: tools, an environment in either style, or an agent."""

import asyncio
import json
import math
import re
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from stages.chat import Message, Prompt, Unrenderable, without_row_fields
from stages.chat.trajectory import Trajectory
from stages.images.files import BadImage
from stages.images.references import without_images
from stages.rollout.conversation import AgentMisused, Conversation, LimitReached
from stages.rollout.endpoint import AgentEndpoint
from stages.rollout.outages import Away, NodeLost, Patience
from stages.rollout.processes import NOT_STARTED, UserCode, UserCodeFailed, UserProcess
from stages.rollout.seats import Place

NO_PROMPT = "(the environment gives the prompt)"  # the one row of conf/data/environment.jsonl
ADDRESS = re.compile(r"://|\bwww\.|\blocalhost\b|\b\d{1,3}(\.\d{1,3}){3}\b|\w\.(com|org|net|io|edu|gov)\b")


@dataclass(frozen=True)
class RolloutTask:
    prompt: Prompt
    row: dict[str, Any]
    seed: int
    group_seed: int  # the responses of a group are compared, so they meet the same environment
    inputs: dict[str, Any]  # the sample's further fields of `ModelInput`


class RolloutDriver:
    """A `RolloutDriver` runs one task. A failure becomes the trajectory's `error`, but an outage raises `Away`."""

    def __init__(
        self,
        code: UserCode,
        endpoint: AgentEndpoint | None,
        conversation: Conversation,
        task: RolloutTask,
        patience: Patience,
        place: Place | None = None,
    ) -> None:
        self._code, self._endpoint, self._conversation, self._task = code, endpoint, conversation, task
        self._trajectory, self._described, self._patience = conversation.trajectory, code.described, patience
        self._name = code.described.environment_of(task.row)
        self._place, runner = place, place.runner if place else code.runner
        self._base_url = ""  # the endpoint's, as the agent's node reaches it
        seed = task.group_seed if endpoint else task.seed  # an agent may draw its problem
        # These are two processes, so that killing a stuck tool does not lose the environment.
        takes_images = conversation.images.store is not None
        self._program = UserProcess(code, seed, runner, takes_images)
        self._environment = UserProcess(code, task.group_seed, runner, takes_images)
        self._connected: set[str] = set()  # the MCP servers
        self._most_tool_seconds = math.inf  # an agent's own time, without that of the policy's turns

    async def run(self) -> Trajectory:
        try:
            await self._converse()
        except (Away, AgentMisused):
            await self._require_the_node()
            raise
        if self._trajectory.error or self._trajectory.tool_errors:
            await self._require_the_node()
        return await self._conversation.finish()

    async def _require_the_node(self) -> None:
        """Raise `NodeLost` unless the node still answers. A crash or a time-out may be the first sign of its loss."""
        if self._place and await self._place.is_lost_by_now():
            raise NodeLost(self._place.node.name, self._place.loss) from None

    async def _converse(self) -> None:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._program)
            await stack.enter_async_context(self._environment)
            try:
                await (self._with_harbor() if self._code.settings.harbor else self._take_turns())
            except (UserCodeFailed, Unrenderable, LimitReached) as error:
                self._trajectory.error = str(error)

    async def _take_turns(self) -> None:
        if self._endpoint:
            await self._with_agent(self._endpoint)
        elif self._described.style == "gym":
            await self._with_steps()
        else:
            await self._with_tools()

    async def _with_harbor(self) -> None:
        """Work on a Harbor task, and add its verdict. As in Harbor, a harness may exit with an error."""
        seconds = await self._timed("the task's sandbox", self._program, "begin_task", self._row(), in_a_sandbox=True)
        self._most_tool_seconds = self._trajectory.tool_seconds + seconds
        try:
            await self._take_turns()
        except UserCodeFailed as failure:
            if failure.is_fatal or failure.trouble or not (self._code.settings.harness and self._trajectory.turns):
                raise
        verdict = await self._timed("the task's verifier", self._program, "verdict", in_a_sandbox=True)
        self._trajectory.reward = (self._trajectory.reward or 0.0) + verdict

    async def changes_with_each_reset(self) -> bool:
        """Return whether one instance gives another problem at its second reset, although it draws the same numbers."""
        with suppress(UserCodeFailed):
            async with self._environment as process:
                await self._send_images(process)
                first = await process.call("reset", self._name, self._row())
                return bool(first != await process.call("reset_again", self._row()))
        return False

    async def _with_tools(self) -> None:
        """Call tools as TRL does, until a turn has no call."""
        has_environment = self._described.style == "trl"
        messages = self._opening(await self._reset() if has_environment else "")
        turn = await self._conversation.reply(messages)
        with suppress(LimitReached):
            while calls := turn.message.get("tool_calls"):
                self._conversation.require_a_turn()  # no tool is called for a result that nobody reads
                messages = [*messages, turn.message, *[await self._result(call) for call in calls]]
                turn = await self._conversation.reply(messages)
        if has_environment:
            await self._end_environment()

    async def _with_steps(self) -> None:
        """Step a Gymnasium environment: each turn is an action, and each observation the user's next message."""
        messages = self._opening(await self._reset(), separator="\n\n")
        turn = await self._conversation.reply(messages)
        with suppress(LimitReached):
            while (observation := await self._of_environment("step", turn.text)) is not None:
                messages = [*messages, turn.message, {"role": "user", "content": await self._content(observation)}]
                turn = await self._conversation.reply(messages)
        await self._end_environment()

    async def _with_agent(self, endpoint: AgentEndpoint) -> None:
        """Run the agent. One that raises at a limit has failed, unless `rollout.limit_reward` gives it a reward."""
        limit_reward = self._code.settings.limit_reward
        try:
            await self._run_agent(endpoint)
        except UserCodeFailed as failure:
            trouble = failure.trouble
            if not (trouble and trouble.status and trouble.address == urlsplit(self._base_url).netloc):
                self._raise_if_away("the agent", failure)
            if limit_reward is None or not (self._trajectory.limit and self._trajectory.turns):
                raise
            await self._require_the_node()
            self._trajectory.reward = limit_reward
        else:
            self._patience.worked("the agent")

    async def _run_agent(self, endpoint: AgentEndpoint) -> None:
        limit_s = self._code.settings.timeout_s
        self._base_url = await self._program.url_for(endpoint.base_url)
        await self._send_images(self._program)
        async with endpoint.session(self._conversation) as session:
            call = self._program.call("agent", self._row(), self._base_url, session.key, timed=False)
            agent = asyncio.create_task(call)
            try:
                while not agent.done():
                    if session.idle_s >= limit_s:
                        idle = f"The agent made no request for {limit_s:g} s (rollout.timeout_s)."
                        raise UserCodeFailed(idle, is_fatal=True)
                    left_s = self._most_tool_seconds - self._trajectory.tool_seconds - session.idle_s
                    if left_s <= 0:
                        raise UserCodeFailed("The agent has used up its task's `timeout_sec`.", is_fatal=True)
                    await asyncio.wait([agent], timeout=min(limit_s - session.idle_s, left_s))
            finally:
                agent.cancel()
                await asyncio.wait([agent])
        endpoint.raise_if_failed()  # an agent may have caught Rota's own failure, and given a reward for it
        if agent.exception() and session.was_misused and self._trajectory.turns:
            cause = f"The agent failed on a request that was refused. {session.refusal}"
            raise AgentMisused(f"{agent.exception()}\n{cause}")
        self._trajectory.reward = agent.result()
        if not self._trajectory.turns:
            raise UserCodeFailed(session.refusal or "The agent returned without a request to its base_url.")

    async def _result(self, call: Message) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        is_method = name in self._described.methods_of[self._name]
        self._trajectory.tool_calls += 1
        try:
            if is_method:
                result = await self._timed(f"the environment's `{name}`", self._environment, "tool", name, arguments)
            else:
                result = await self._call_tool(name, arguments)
            content = await self._content(result)
        except UserCodeFailed as failure:
            self._trajectory.tool_errors += 1
            if (failure.is_fatal and is_method) or (failure.trouble and failure.trouble.has_lost_state):
                raise
            if failure.is_fatal:
                self._connected.clear()
            content = without_images(str({"error": failure.summary}))
        return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": content}

    async def _content(self, reply: Any) -> str:
        """Return the content of a message from a `user.results.Reply`. Only an image in it becomes a reference."""
        content = ""
        for piece in [reply] if isinstance(reply, str) else reply:
            if isinstance(piece, str):
                content += without_images(piece)
                continue
            try:
                content += await self._conversation.images.add(piece["image"])
            except BadImage as error:
                raise UserCodeFailed(f"The result's image {error}.") from None
        return content

    async def _send_images(self, process: UserProcess) -> None:
        """Send the row's images in a call of their own, so that the driver does not hold them while the code runs."""
        if files := await self._conversation.images.files_of(self._row()):
            await process.call("receive_images", files, timed=False)

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        """Call a tool, and again after an outage. The rollout restarts only if a server has lost its session."""
        server, has_waited = self._described.servers.get(name), False
        part = f"the MCP server '{server}'" if server else f"the tool `{name}`"
        method = ["served_tool", server] if server else ["tool"]
        in_a_sandbox = name in self._code.settings.sandboxed_tools
        while True:
            try:
                if server:
                    await self._connect(server)
                result = await self._timed(part, self._program, *method, name, arguments, in_a_sandbox=in_a_sandbox)
            except Away as away:
                if away.trouble.has_lost_state:
                    raise
                await self._patience.wait(away)
                has_waited = True
            else:
                if has_waited:
                    self._patience.recovered()
                return result

    async def _connect(self, server: str) -> None:
        if server in self._connected:
            return
        try:
            await self._program.call("connect", server)
        except UserCodeFailed as failure:
            raise Away(f"the MCP server '{server}'", failure.summary, NOT_STARTED) from None
        self._connected.add(server)

    async def _reset(self) -> str:
        await self._send_images(self._environment)
        observation = await self._content(await self._of_environment("reset", self._name, self._row()) or "")
        if self._code.may_repeat_a_problem and observation:
            self._code.openings[self._task.group_seed] = hash(observation)
        return observation

    async def _end_environment(self) -> None:
        outcome = await self._timed("the environment's reward", self._environment, "outcome")
        self._trajectory.reward, self._trajectory.environment = outcome

    async def _of_environment(self, method: str, *arguments: Any) -> Any:
        return await self._timed(f"the environment's `{method}`", self._environment, method, *arguments)

    async def _timed(
        self, part: str, process: UserProcess, method: str, *arguments: Any, in_a_sandbox: bool = False
    ) -> Any:
        """Call the user's code, and count its time. A sandbox has its own limits, in which its start does not count."""
        began = time.monotonic()
        try:
            result = await process.call(method, *arguments, timed=not in_a_sandbox)
        except UserCodeFailed as failure:
            self._raise_if_away(part, failure)
            raise
        finally:
            self._trajectory.tool_seconds += time.monotonic() - began
        self._patience.worked(part)
        return result

    def _raise_if_away(self, part: str, failure: UserCodeFailed) -> None:
        """Raise `Away` unless the policy has caused the failure, as by naming an address at which nothing answers."""
        trouble = failure.trouble
        if not trouble:
            return
        turns = [message for message in self._trajectory.messages if message["role"] == "assistant"]
        written = json.dumps(turns, ensure_ascii=False).lower()
        if trouble.address and re.search(rf"(?<![\w.-]){re.escape(trouble.address)}(?![\w-])", written):
            return
        is_of_rota = trouble.has_lost_state or part.startswith("the MCP server")
        if ADDRESS.search(written) and not is_of_rota:  # its address may have led to the one that failed
            trouble = trouble._replace(cause="unclear")
        away = Away(part, failure.summary, trouble, place=hash((written, self._trajectory.tool_calls)))
        if not self._patience.is_the_policys(away):
            raise away from None

    def _opening(self, observation: str, separator: str = "") -> list[Message]:
        """Return the prompt with `observation` added. The run's tools replace any that the row lists."""
        prompt = self._task.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(dict, prompt))
        given = messages[-1]["content"].replace(NO_PROMPT, "")
        messages[-1]["content"] = separator.join(filter(None, [given, observation]))
        first: Message = messages[0]
        first.pop("tools", None)
        if tools := self._described.tools_of[self._name]:
            first["tools"] = tools
        return messages

    def _row(self) -> dict[str, Any]:
        row = {**self._task.row, "prompt": without_row_fields(self._task.prompt)}
        if self._name:
            del row["environment"]  # as in TRL, the column that has chosen the environment is not for it
        return row
