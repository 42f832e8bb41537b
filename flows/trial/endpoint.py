"""An `EndpointGenerator` takes the policy's place with a model behind OpenAI's chat completions."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from threading import Semaphore
from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from conf.schema.reward import CallConfig, JudgeConfig
from conf.secrets import redactor_for
from flows.process.threads import in_thread
from flows.trial.options import Options
from stages.batch import Batch, Ragged
from stages.chat import Message, Prompt, Unrenderable, bare_message, parsed_literal
from stages.chat.grammars import Constraint
from stages.chat.reasoning import FIELDS, reasoning_field
from stages.chat.template import called_function
from stages.chat.tokens import Chat
from stages.data.tokenizer import Tokenizer
from stages.engines.base import Engine, ModelSpec, RankContext
from stages.engines.inputs import ModelInput
from stages.engines.requests import Completion, Request
from stages.engines.responses import Responding
from stages.images.for_users import with_image_urls
from stages.images.messages import as_text_alone, with_given_images
from stages.images.spans import IMAGE_SPANS
from stages.model_files.folders import model_config
from stages.model_files.metadata import positions
from stages.processes.failures import ServiceError
from stages.rewards.service import chat_client, text_of

IN_FLIGHT, TIMEOUT_S, POLL_S = 16, 600.0, 0.05


class EndpointGenerator(Engine, Responding):
    """A reply is written in the policy's own template and tokens, as if the policy had sampled it.

    From there on it takes a run's way: its calls are parsed, its limits hold, and a reward gets its ids.
    """

    def __init__(
        self,
        options: Options,
        config: Config,
        tokenizer: Tokenizer,
        prompts: Batch,
        spec: ModelSpec,
        rank_context: RankContext,
    ) -> None:
        super().__init__(spec, rank_context)
        self._options, self._tokenizer, self._template_args = options, tokenizer, config.data.template_args
        self.max_length = positions(model_config(spec.settings))
        self._prompts = dict(zip(map(_key, _inputs(prompts)), prompts["prompt"], strict=True))
        call, key = CallConfig(timeout_s=TIMEOUT_S), JudgeConfig(api_key_env=options.api_key_env)
        self._client = chat_client(ModelConfig(url=options.url, call=call, judge=key), "--api-key-env")
        self._client.redactor = redactor_for(config)
        self._turn_taking, self._tokenizing = Semaphore(IN_FLIGHT), Semaphore()
        self._in_flight: dict[int, Future[Completion]] = {}

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        return [future.result() for future in list(map(self._start, requests))]

    def decode(self, token_ids: Ragged) -> tuple[str, ...]:
        return self._tokenizer.apply(_decoded, token_ids.tolist())

    def open_stream(self, rollouts: int) -> float:
        return self.max_length

    def exchange(self, requests: dict[int, Request]) -> dict[int, Completion]:
        self._in_flight |= {ticket: self._start(request) for ticket, request in requests.items()}
        wait(self._in_flight.values(), POLL_S, FIRST_COMPLETED)
        ended = [ticket for ticket, future in self._in_flight.items() if future.done()]
        return {ticket: self._in_flight.pop(ticket).result() for ticket in ended}

    def close_stream(self) -> None:
        self._in_flight = {}

    def close(self) -> None:
        self._client.client.close()

    def _start(self, request: Request) -> Future[Completion]:
        return in_thread("request", partial(self._complete, request))

    def _complete(self, request: Request) -> Completion:
        request = replace(request, max_tokens=request.turn_tokens or request.max_tokens)
        prompt = request.messages or self._prompts.get(_key(request.input))
        if prompt is None:
            raise Refusal("--url sends a prompt as messages, and a stage of this workflow gives it only token ids.")
        with self._turn_taking:
            message, has_stopped = self._ask(self._body(prompt, request))
        try:
            with self._tokenizing:
                ids = self._tokenizer.apply(_as_sampled, prompt, message, has_stopped)
        except Unrenderable as error:
            raise Refusal(f"A reply from --url cannot be written in the policy's template: {error}.") from None
        has_stopped, ids = has_stopped and len(ids) <= request.max_tokens, ids[: request.max_tokens]
        return Completion(np.array(ids, np.int32), np.zeros(len(ids), np.float32), has_stopped, np.zeros(len(ids), int))

    def _body(self, prompt: Prompt, request: Request) -> dict[str, Any]:
        messages: Sequence[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        sampling = request.sampling
        body = {
            "model": self._options.model,
            "messages": with_image_urls(with_given_images(list(map(_as_sent, messages))), self.settings.images),
            "tools": messages[0].get("tools") or None,
            "max_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            "seed": request.seed % 2**31,
            # A server may refuse a field that it does not know, so these are sent only if they ask for something.
            "top_p": sampling.top_p if sampling.top_p < 1 else None,
            "top_k": sampling.top_k if sampling.top_k > 0 else None,
            "stop": list(sampling.stop) or None,
            "ignore_eos": sampling.ignore_eos or None,
            "chat_template_kwargs": {**self._template_args, **messages[0].get("chat_template_kwargs", {})} or None,
            **_forcing(request.constraint),
            **self._options.request,
        }
        return {name: value for name, value in body.items() if value is not None}

    def _ask(self, body: dict[str, Any]) -> tuple[Message, bool]:
        """Return the reply as a message, and whether it has ended by itself."""
        try:
            reply = self._client.ask(body)
        except ServiceError as error:
            raise Refusal(f"--url gave no response: {error}") from None
        try:
            choice = reply["choices"][0]
            return as_text_alone(_as_received(choice["message"])), choice.get("finish_reason") != "length"
        except (LookupError, TypeError, AttributeError):
            shown = self._client.without_secrets(repr(reply))[:200]
            raise Refusal(f"The reply from --url is not a chat completion: {shown}") from None


def _inputs(prompts: Batch) -> Iterator[ModelInput]:
    for row, ids in enumerate(prompts["prompt_ids"]):
        yield ModelInput(ids, ids[:0], image_spans=prompts[IMAGE_SPANS][row] if IMAGE_SPANS in prompts else None)


def _key(given: ModelInput) -> tuple[int, ...]:
    """Return what tells prompts apart. Those with other images of one size have the same ids."""
    return tuple(given.keyed_ids.tolist())


def _forcing(constraint: Constraint | None) -> dict[str, Any]:
    """Return the fields by which an agent has asked for this constraint."""
    if not constraint:
        return {}
    if constraint.schema == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    if constraint.schema is not None:
        return {
            "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": constraint.schema}}
        }
    if len(constraint.tools) > 1:
        return {"tool_choice": "required"}
    return {"tool_choice": {"type": "function", "function": {"name": constraint.tools[0]["name"]}}}


def _as_sent(message: Message) -> Message:
    sent = {name: value for name, value in bare_message(message).items() if name not in (*FIELDS, "tool_calls")}
    for call in message.get("tool_calls") or ():
        function = called_function(call)
        function = {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        sent.setdefault("tool_calls", []).append({"id": call.get("id", ""), "type": "function", "function": function})
    return sent


def _as_received(given: Message) -> Message:
    message: Message = {"role": "assistant", "content": text_of(given.get("content"))}
    if name := reasoning_field(given):
        message[FIELDS[0]] = str(given[name])
    for number, call in enumerate(given.get("tool_calls") or ()):
        name, arguments = call["function"]["name"], parsed_literal(call["function"].get("arguments") or "{}")
        if isinstance(arguments, dict):
            function = {"name": name, "arguments": arguments}
            message.setdefault("tool_calls", []).append(
                {"id": f"call{number:05d}", "type": "function", "function": function}
            )
        else:  # as in a run, a malformed call stays text
            message["content"] += f"{name}({arguments})"
    return message


def _as_sampled(chat: Chat, prompt: Prompt, message: Message, has_stopped: bool) -> list[int]:
    """Return the ids with which the policy would have written `message`."""
    if isinstance(prompt, str) or not chat.template:
        ids = [*chat.ids(message["content"]), *chat.stop_ids[:1]]
    else:
        try:
            ids = chat.encode_exchanges([prompt], [message])[0][1]
        except Unrenderable:  # a policy that cannot reason would have written only the answer
            answer = {name: value for name, value in message.items() if name not in FIELDS}
            ids = chat.encode_exchanges([prompt], [answer])[0][1]
    return ids if has_stopped else ids[:-1] or ids


def _decoded(chat: Chat, rows: list[list[int]]) -> tuple[str, ...]:
    return tuple(map(chat.decode, rows))
