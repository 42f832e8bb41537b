"""The errors of hosted models, in the shapes that their providers document: an outage, or the sample's own."""

import json
import time
from email.utils import formatdate

import pytest

from conf.schema import ModelConfig
from conf.schema.reward import CallConfig, JudgeConfig
from stages.processes.failures import Diagnosis, ServiceError, diagnose, retry_after_s
from stages.processes.local import LARGEST_LOG
from stages.rewards.functions import load_reward
from stages.rewards.reward import Sample, TrainerState
from tests.stages.scoring import scored
from tests.support.service import serving


def error(message="", **fields):
    return {"error": {"message": message, **fields}}


def choice(content="", finish_reason="stop", **fields):
    return {"choices": [{"message": {"content": content}, "finish_reason": finish_reason, **fields}]}


def answer_to(status, content, headers=()):
    def handle(request, body):
        request.send_response(status)
        for header in headers:
            request.send_header(*header)
        request.end_headers()
        request.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    with serving(handle) as url:
        settings = ModelConfig(url=url, judge=JudgeConfig(rubric="Kind?", model="any"), call=CallConfig(retries=0))
        call = load_reward(settings).call([Sample("", "", {})], TrainerState())
        try:
            return call.answers(call.run())[0]
        except ServiceError as failure:
            return failure.diagnosis


@pytest.mark.parametrize(
    ("status", "content"),
    [
        *((status, "") for status in (401, 402, 403, 408, 409, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529)),
        (429, error(code="insufficient_quota")),  # OpenAI
        (400, error("Your credit balance is too low to access the API.")),  # Anthropic
        (400, [error("API key not valid.", code=400, status="INVALID_ARGUMENT")]),  # Gemini
        (200, error("Upstream is rate-limited.", code=429)),  # OpenRouter, once a model has begun
        (200, choice("Score: 9", "error", error={"code": 502})),
        (200, choice("Score: 9", "error")),
        (200, {"error": "busy"}),
        (200, "<html>Back soon</html>"),
        (200, {"choices": None}),
    ],
)
def test_this_is_never_held_against_a_sample_that_no_other_has_shown_up(status, content):
    assert answer_to(status, content).cause in ("away", "unclear")


@pytest.mark.parametrize(
    ("status", "content"),
    [
        (400, error(code="context_length_exceeded")),  # OpenAI
        (400, {"object": "error", "message": "This model's maximum context length is 8 tokens.", "code": 400}),  # vLLM
        (400, error("prompt is too long: 9 tokens > 8 maximum")),  # Anthropic
        (413, error(type="request_too_large")),
        (400, error(code="content_filter", status=400)),  # Azure
        (403, error(code=403, metadata={"reasons": ["harm"], "flagged_input": "a"})),  # OpenRouter
        (200, error("This endpoint's maximum context length is 8 tokens.", code=400)),
        (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),  # Gemini
    ],
)
def test_this_is_the_samples_own(status, content):
    answer = answer_to(status, content)
    assert (answer.cause, isinstance(answer, Diagnosis) or bool(answer.error)) == ("sample", True)


def test_a_content_of_several_parts_is_read_without_its_reasoning():
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Kind.\n"}, {"text": "Score: 7"}]
    assert answer_to(200, choice(parts)).score == 7


def test_a_pause_is_read_in_each_of_its_forms():
    assert answer_to(429, "", [("Retry-After", "2.5")]).retry_after_s == 2.5
    assert retry_after_s({"retry-after-ms": "1500", "Retry-After": "2"}) == 1.5
    assert 3000 < retry_after_s({"Retry-After": formatdate(time.time() + 3600, usegmt=True)}) <= 3600
    assert [retry_after_s({"Retry-After": text}) for text in ("soon", "-1", "nan", "inf", "")] == [0] * 5


def test_a_clients_error_is_found_behind_another_and_in_a_group():
    def wrapped():
        try:
            raise ConnectionRefusedError
        except OSError:
            raise RuntimeError("no grade")  # noqa: B904

    with pytest.raises(RuntimeError) as raised:
        wrapped()
    assert diagnose(raised.value).cause == diagnose(ExceptionGroup("", [KeyError(), raised.value])).cause == "away"


def test_a_rewards_huge_error_and_endless_printing_have_a_size(tmp_path, capfd):
    (tmp_path / "loud.py").write_text(
        "def loud(prompt, response, row):\n    print('y' * 20_000_000)\n    raise ValueError('x' * 20_000_000)\n"
    )
    _, context = scored(ModelConfig(function=f"{tmp_path}/loud.py:loud", num_cpu=1), ["a"])
    assert "ValueError: xxx" in context.warnings[0]
    assert len(context.warnings[0]) < 2000
    assert len("".join(capfd.readouterr())) < 1.1 * LARGEST_LOG


def test_a_reward_may_use_torch_and_a_pool_of_its_module(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "held.py").write_text(
        "import concurrent.futures, torch\n"
        "A, POOL = torch.ones(2000, 2000) * 7, concurrent.futures.ThreadPoolExecutor()\n"
        "POOL.submit(int).result()\ndef held(prompt, response, row): return POOL.submit(A.abs().max).result()\n"
    )
    assert scored(ModelConfig(function=f"{tmp_path}/held.py:held", num_cpu=1), ["a", "b"])[0].tolist() == [7, 7]
