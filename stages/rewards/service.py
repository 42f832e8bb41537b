"""A reward over HTTP is a service in Rota's own protocol, or a judge behind OpenAI's chat completions."""

import json
import math
import os
import re
import time
import zlib
from contextlib import suppress
from functools import partial
from typing import Any

import httpx

from conf.errors import Refusal
from conf.redaction import REDACTED, Redactor
from conf.schema import Config, ModelConfig
from conf.schema.reward import OPENAI_KEY, CallConfig
from conf.secrets import redactor_for
from stages.images.for_users import with_data_urls, with_image_urls, without_data_urls
from stages.images.store import ImageStore
from stages.processes.failures import Diagnosis, ServiceError, back_off_s, cause_of_reply, diagnose, retry_after_s
from stages.rewards import judging, ranking
from stages.rewards.judging import read_verdict
from stages.rewards.reward import Answer, ColumnNeed, Reward, RewardCall, Sample, TrainerState, answer_of

LARGEST_REPLY = 4 * 2**20
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
ROUTE = "/chat/completions"
NO_KEY = (
    ". It was sent no key, since OPENAI_API_KEY goes only to OpenAI and to OPENAI_BASE_URL. "
    "Name this endpoint's variable in {}."
)
OPENAI_BASE_URL = "OPENAI_BASE_URL"
OPENAI_HOST = "api.openai.com"  # its regions are below it, such as eu.api.openai.com


class ServiceClient:
    """A `ServiceClient` posts JSON and returns the JSON reply. Any number of threads may use it.

    Requests are retried within a deadline, replies are bounded in size, and no error shows a secret.
    """

    def __init__(self, url: str, call: CallConfig, headers: dict[str, str] | None = None, if_denied: str = "") -> None:
        try:
            self.url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise Refusal(f"The reward service's url is not valid: {error}.") from None
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise Refusal("A reward service's url must start with http:// or https:// and a host.")
        self.call, self.redactor, self._if_denied = call, Redactor({}), if_denied
        self.headers = dict(headers or {})
        for header, variable in call.headers_from_env.items():
            self.headers[header] = secret_in(variable, f"call.headers_from_env.{header}")
        local = self.url.host in ("localhost", "127.0.0.1", "::1")  # a proxy cannot reach these
        self.client = httpx.Client(
            headers={"Accept-Encoding": "gzip", **self.headers},
            trust_env=not local,
            follow_redirects=False,  # the headers and the body hold keys that are for this host alone
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=call.concurrency),
        )

    def ask(self, body: dict[str, Any], samples: int = 1) -> Any:
        # The deadline leaves the time to say why, before this process is killed.
        deadline = time.monotonic() + 0.9 * self.call.timeout_s * samples
        for failures in range(self.call.retries):
            try:
                return self._post(body, deadline)
            except ServiceError as error:
                pause_s = back_off_s(failures, error.diagnosis.retry_after_s)
                if error.diagnosis.cause not in ("away", "unclear") or time.monotonic() + pause_s >= deadline:
                    raise
            time.sleep(pause_s)
        return self._post(body, deadline)

    def _post(self, body: dict[str, Any], deadline: float) -> Any:
        failed = f"the service at {self.url.host} failed"
        try:
            timeout_s = max(deadline - time.monotonic(), 0.01)
            with self.client.stream("POST", self.url, json=body, timeout=timeout_s) as reply:
                content = _start_of(reply, LARGEST_REPLY + 1)
        except (httpx.TransportError, zlib.error) as error:
            diagnosis = Diagnosis("away" if diagnose(error).cause == "away" else "unclear")
            raise ServiceError(f"{failed}: {type(error).__name__}: {error}", diagnosis) from None
        if reply.is_success and len(content) > LARGEST_REPLY:
            raise ServiceError(f"{failed}: its reply is over the limit of {LARGEST_REPLY >> 20} MiB", Diagnosis())
        status, text = reply.status_code, content.decode("utf-8-sig", errors="replace")
        if reply.is_success:
            with suppress(ValueError, RecursionError):  # a proxy may answer with a page of its own
                answer = json.loads(text)
                error_within = _error_in(answer)
                if not error_within:
                    return answer
                status, text = _status_of(error_within) or status, json.dumps(error_within)
        advice = self._if_denied if status in (401, 403) else ""
        raise ServiceError(
            f"{failed}: HTTP {reply.status_code}: {self.without_secrets(text)[:200]!r}{advice}",
            Diagnosis(cause_of_reply(status, text), retry_after_s(reply.headers)),
        )

    def without_secrets(self, text: str) -> str:
        text = without_data_urls(text)
        for value in self.headers.values():
            text = text.replace(value.split()[-1], REDACTED)
        return str(self.redactor.scrub(text))


def _error_in(answer: Any) -> Any:
    """Return the error that a reply with status 200 holds. OpenRouter's may be in a choice, and Gemini's in a list."""
    if isinstance(answer, list) and answer:
        answer = answer[0]
    if not isinstance(answer, dict) or answer.get("score") is not None:
        return None
    if answer.get("object") == "error":  # vLLM's, in its earlier releases
        return answer
    choices = answer.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    ended_in_an_error = {"finish_reason": "error"} if choice.get("finish_reason") == "error" else None
    return answer.get("error") or choice.get("error") or ended_in_an_error


def _status_of(error: Any) -> int | None:
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch(r"[45]\d\d", code) else None


def _start_of(reply: httpx.Response, size: int) -> bytes:
    """Read and unpack at most `size` bytes. httpx would unpack each piece whole, whatever it grows to."""
    content = bytearray()
    for piece in reply.iter_raw():
        content += piece
        if len(content) >= size:
            return bytes(content[:size])
    if content and reply.headers.get("Content-Encoding", "identity").lower() != "identity":
        return zlib.decompressobj(GZIP_OR_ZLIB).decompress(content, size)
    return bytes(content)


def secret_in(variable: str, setting: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value and value.isascii() and value.isprintable()):
        # The variable is not named: a user who put the token itself here would see it printed.
        raise Refusal(
            f"{setting} must name an environment variable that holds one line of text.\n"
            "Export that variable here, and wherever the run's workers start."
        )
    return value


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

    def with_images(self, sample: Sample, store: ImageStore) -> Sample:
        return sample.with_contents(partial(with_data_urls, store=store))

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        (sample,) = samples
        body = {**self._fields, "prompt": sample.prompt, "response": sample.response, "row": sample.row}
        if sample.messages is not None:
            body["messages"] = sample.messages
        return RewardCall(partial(self._endpoint.ask, body), self._answers)

    def _answers(self, reply: Any) -> list[Answer]:
        return [answer_of(reply["score"] if isinstance(reply, dict) and "score" in reply else reply)]


class JudgeService(RemoteReward):
    further_columns = ("open_reasoning",)

    def __init__(self, settings: ModelConfig) -> None:
        self._judge, call = settings.judge, settings.call
        if not self._judge.model:
            raise Refusal("Set judge.model to the name that the endpoint has for its model.")
        for name in ("model", "messages", "stream"):
            if name in call.args:
                raise Refusal(f"call.args.{name} cannot be set for a judge, since Rota decides that field.")
        self._endpoint = chat_client(settings, "judge.api_key_env")
        fields = {"model": self._judge.model, "temperature": 0, **call.args}
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self.batched, self._seed = self._judge.group, 0
        self._store: ImageStore | None = None

    def with_images(self, sample: Sample, store: ImageStore) -> Sample:
        """Keep the references, since the case is quoted before its images become parts."""
        self._store = store
        return sample

    def load(self, config: Config) -> None:
        super().load(config)
        self._seed = config.runtime.seed

    def needs(self) -> list[ColumnNeed]:
        return judging.needs(self._judge)

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        judge, sample = self._judge, samples[0]
        group = ranking.Ranking(samples, judge, self._seed, state.episode)
        if len(group.shown) > 1:
            task, case = group.instructions(ranking.WITH_REASONS), group.quoted_case()
        else:
            task, case = judging.instructions(judge, judging.WITH_REASONS, sample), judging.quoted_case(sample, judge)
        asked = [{"role": "user", "content": case}]
        if self._store:
            asked = with_image_urls(asked, self._store)
        body = {**self._fields, "messages": [{"role": "system", "content": task}, *asked]}
        return RewardCall(partial(self._endpoint.ask, body, len(samples)), partial(self._answers, group))

    def _answers(self, group: ranking.Ranking, reply: Any) -> list[Answer]:
        count, is_alone = len(group.ids), len(group.shown) == 1
        try:
            choice = reply["choices"][0]
            ending = str(choice.get("finish_reason"))
            if ending.startswith(("length", "content_filter")):  # Gemini adds the filter's name, and has no message
                return [Answer(math.nan, f"the judge's reply was cut, with the finish_reason {ending[:100]!r}")] * count
            text = self._endpoint.without_secrets(text_of(choice["message"].get("content")))
        except (LookupError, TypeError, AttributeError):
            shown = self._endpoint.without_secrets(repr(reply))[:200]
            raise ServiceError(f"the judge's reply is not a chat completion: {shown}", Diagnosis("unclear")) from None
        if is_alone:
            score = read_verdict(text, self._judge, judging.judged_text(group.shown[group.ids[0]]))
            scores = None if score is None else [score] * count
        else:
            scores = group.read_scores(text)
        if scores is None:
            scale = f"from {self._judge.min_score} to {self._judge.max_score}"
            return [Answer(math.nan, f"the judge gave no score {scale}. Its reply ends: {text[-200:]!r}")] * count
        extras: dict[str, Any] = {"verdict": text}
        if self._judge.group:
            extras[ranking.ALONE] = is_alone
        return [
            answer_of(score, extras if is_alone else {**extras, "id": name})
            for score, name in zip(scores, group.ids, strict=True)
        ]


def chat_client(settings: ModelConfig, key_setting: str) -> ServiceClient:
    """Return a client of the chat completions at `settings.url`. `key_setting` is where the user names its key."""
    base, mark, query = str(settings.url).partition("?")
    url, call = base.rstrip("/").removesuffix(ROUTE) + ROUTE + mark + query, settings.call
    variable = _key_of_the_endpoint(settings)
    if variable:
        return ServiceClient(url, call, {"Authorization": f"Bearer {secret_in(variable, key_setting)}"})
    return ServiceClient(url, call, if_denied="" if call.headers_from_env else NO_KEY.format(key_setting))


def text_of(content: Any) -> str:
    """Return a message's text. Mistral's content is a list of parts, and its reasoning parts hold no verdict."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    return "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))


def key_variable(settings: ModelConfig) -> str | None:
    """Return the variable whose key a judge is sent: the one that the user has named, or OpenAI's for its own host."""
    return _key_of_the_endpoint(settings) if settings.url and settings.judge.rubric else None


def _key_of_the_endpoint(settings: ModelConfig) -> str | None:
    if any(header.lower() == "authorization" for header in settings.call.headers_from_env):
        return None
    if settings.judge.api_key_env:
        return settings.judge.api_key_env
    if os.environ.get(OPENAI_KEY, "").strip() and _takes_openais_key(str(settings.url)):
        return OPENAI_KEY
    return None


def variables_of(settings: ModelConfig) -> list[str]:
    """Return the variables that a worker needs in order to send the same keys as this process would."""
    names, key = list(settings.call.headers_from_env.values()), key_variable(settings)
    if key:
        names += [key, OPENAI_BASE_URL]
    return names


def _takes_openais_key(url: str) -> bool:
    """Return whether `url` may get OPENAI_API_KEY. Scheme and port count: another one is another listener."""
    try:
        judge = httpx.URL(url)
        if judge.scheme == "https" and judge.port is None and f".{judge.host}".endswith(f".{OPENAI_HOST}"):
            return True
        base = httpx.URL(os.environ.get(OPENAI_BASE_URL, "").strip())
    except httpx.InvalidURL:
        return False
    return (judge.scheme, judge.host, judge.port) == (base.scheme, base.host, base.port)
