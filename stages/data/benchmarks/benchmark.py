"""A `Benchmark` is the driver's view of a task of lm-eval, which itself runs in a process of its own.

lm-eval seeds the global generators and imports torch, and neither may happen in the driver.
"""

import importlib.util
import weakref
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from conf.schema.lm_eval import LmEvalConfig
from stages.batch import Batch
from stages.chat.loading import template_options
from stages.chat.template import TemplateOptions
from stages.model_files.folders import model_folder
from stages.processes.local import LocalRunner
from stages.processes.session import Job, SessionEnded

SERVER = "stages.data.benchmarks.server:BenchmarkServer"
REQUESTS = "lm_eval_requests"  # the metric by which a reader knows a benchmark's scores


def require_lm_eval() -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise Refusal("lm-eval is not installed. Install it with: pip install 'lm-eval>=0.4.13,<0.5'")


@dataclass(frozen=True)
class Exam:
    """An `Exam` is all that decides a benchmark's requests."""

    task: str
    settings: LmEvalConfig
    limit: int | None
    model: ModelConfig
    template: TemplateOptions


@dataclass(frozen=True)
class Questions:
    requests: Batch  # with the columns that the ops of stages/ops/benchmark.py read, and their texts
    fingerprint: str
    metrics: tuple[str, ...]  # the names of what an evaluation logs


class Harness:
    """A `Harness` is the process of all of a run's benchmarks. It keeps their data between evaluations."""

    def __init__(self, timeout_s: float, may_download: bool) -> None:
        require_lm_eval()
        self._timeout_s = timeout_s
        self._printed = printed = deque[bytes](maxlen=4)  # mostly progress bars, so it is shown only after a crash
        self._runner = LocalRunner(Job(SERVER, (may_download,), is_trusted=True), printed.append)
        weakref.finalize(self, self._runner.close)
        self._open()

    def call(self, *request: Any) -> Any:
        if self._session.has_ended:
            self._session.close()
            self._open()
        try:
            result, problem = self._session.call(request, self._timeout_s)
        except TimeoutError:
            raise Refusal(f"lm-eval gave no answer in {self._timeout_s:g} s (runtime.step_timeout_s).") from None
        except SessionEnded as error:
            last_words = b"".join(self._printed).decode(errors="replace")[-1000:]
            raise Refusal(f"lm-eval gave no answer: {error}.\n{last_words}".strip()) from None
        if problem:
            raise Refusal(problem)
        return result

    def _open(self) -> None:
        self._session = self._runner.open()
        weakref.finalize(self, self._session.close)  # the newest finalizer runs first, so before the runner's


class Benchmark:
    def __init__(self, harness: Harness, task: str, config: Config, model: ModelConfig) -> None:
        """Ask lm-eval what it would ask of `model`, whose weights are not needed for that."""
        files = ModelConfig(str(model_folder(model, weights=False)), trust_remote_code=model.trust_remote_code)
        self._harness = harness
        self._exam = Exam(task, replace(config.lm_eval), config.data.eval_limit, files, template_options(config.data))
        self.questions: Questions = harness.call("questions", self._exam)

    def metrics(self, answers: Batch) -> dict[str, float]:
        """Return lm-eval's metrics for `answers`, which have a row for each request."""
        metrics: dict[str, float] = self._harness.call("metrics", self._exam, self.questions.fingerprint, answers)
        return metrics | {REQUESTS: len(answers)}
