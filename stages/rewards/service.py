"""A reward over HTTP is a service in Rota's own protocol, or a judge behind OpenAI's chat completions."""

import math
from functools import partial
from typing import Any

from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from conf.secrets import redactor_for
from stages.processes.failures import Diagnosis, ServiceError
from stages.rewards import judging
from stages.rewards.endpoint import ServiceClient, secret_in
from stages.rewards.keys import key_variable
from stages.rewards.reward import ColumnNeed, Reward, RewardCall
from stages.rewards.samples import Answer, Sample, TrainerState, answer_of
from stages.rewards.verdicts import read_verdict

ROUTE = "/chat/completions"
NO_KEY = (
    ". It was sent no key, since OPENAI_API_KEY goes only to OpenAI and to OPENAI_BASE_URL. "
    "Name this endpoint's variable in judge.api_key_env."
)


class RemoteReward(Reward):
    runs = "in_threads"
    _endpoint: ServiceClient

    def load(self, config: Config) -> None:
        self._endpoint.redactor = redactor_for(config)


class Service(RemoteReward):
    """A `Service` gets `{prompt, response, row}` and a rollout's `messages`, and gives a number or a `score`."""

    def __init__(self, settings: ModelConfig) -> None:
        for name in ("prompt", "response", "row", "messages"):
            if name in settings.call.args:
                raise Refusal(f"call.args.{name} cannot be set for a service, since that field holds the sample.")
        self._endpoint, self._fields = ServiceClient(str(settings.url), settings.call), settings.call.args

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        (sample,) = samples
        body = {**self._fields, "prompt": sample.prompt, "response": sample.response, "row": sample.row}
        if sample.messages is not None:
            body["messages"] = sample.messages
        return RewardCall(partial(self._endpoint.ask, body), self._answers)

    def _answers(self, reply: Any) -> list[Answer]:
        return [answer_of(reply["score"] if isinstance(reply, dict) and "score" in reply else reply)]


class JudgeService(RemoteReward):
    def __init__(self, settings: ModelConfig) -> None:
        self._judge, call = settings.judge, settings.call
        if not self._judge.model:
            raise Refusal("Set judge.model to the name that the endpoint has for its model.")
        for name in ("model", "messages", "stream"):
            if name in call.args:
                raise Refusal(f"call.args.{name} cannot be set for a judge, since Rota decides that field.")
        base, mark, query = str(settings.url).partition("?")
        url = base.rstrip("/").removesuffix(ROUTE) + ROUTE + mark + query
        variable = key_variable(settings)
        if variable:
            key = secret_in(variable, "judge.api_key_env")
            self._endpoint = ServiceClient(url, call, {"Authorization": f"Bearer {key}"})
        else:
            self._endpoint = ServiceClient(url, call, if_denied="" if call.headers_from_env else NO_KEY)
        fields = {"model": self._judge.model, "temperature": 0, **call.args}
        self._fields = {name: value for name, value in fields.items() if value is not None}

    def needs(self) -> list[ColumnNeed]:
        return judging.needs(self._judge)

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        (sample,) = samples
        messages = [
            {"role": "system", "content": judging.instructions(self._judge, judging.WITH_REASONS, sample)},
            {"role": "user", "content": judging.quoted_case(sample, self._judge)},
        ]
        body = {**self._fields, "messages": messages}
        return RewardCall(partial(self._endpoint.ask, body), partial(self._answers, sample))

    def _answers(self, sample: Sample, reply: Any) -> list[Answer]:
        try:
            choice = reply["choices"][0]
            ending = str(choice.get("finish_reason"))
            if ending.startswith(("length", "content_filter")):  # Gemini adds the filter's name, and has no message
                return [Answer(math.nan, f"the judge's reply was cut, with the finish_reason {ending[:100]!r}")]
            text = self._endpoint.without_secrets(_text_of(choice["message"].get("content")))
        except (LookupError, TypeError, AttributeError):
            shown = self._endpoint.without_secrets(repr(reply))[:200]
            raise ServiceError(f"the judge's reply is not a chat completion: {shown}", Diagnosis("unclear")) from None
        score = read_verdict(text, self._judge, judging.judged_text(sample))
        if score is None:
            scale = f"from {self._judge.min_score} to {self._judge.max_score}"
            return [Answer(math.nan, f"the judge gave no score {scale}. Its reply ends: {text[-200:]!r}")]
        return [answer_of(score, {"verdict": text})]


def _text_of(content: Any) -> str:
    """Return a message's text. Mistral's content is a list of parts, and its reasoning parts hold no verdict."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    return "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))
