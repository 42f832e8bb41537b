"""A `Sitting` runs lm-eval on one task: first to learn its requests, and then with each evaluation's answers."""

import hashlib
import json
import os
import random
import re
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from lm_eval import evaluator
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager

from conf.errors import Refusal, suggest
from conf.schema.lm_eval import TASK_FILES
from stages.batch import Batch
from stages.data.benchmarks.benchmark import Exam, Questions
from stages.data.benchmarks.stand_in import StandIn

BOOTSTRAP_DRAWS = 1000  # lm-eval's 100,000 take minutes for one perplexity's standard error
WHERE_IT_LIES = ("dataset_path", "dataset_kwargs", "metadata")  # of a task's configuration
ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@cache
def _manager(folders: tuple[str, ...], include_defaults: bool, model: str) -> Any:
    return TaskManager(include_path=list(folders), include_defaults=include_defaults, metadata={"pretrained": model})


class Tasks:
    """`Tasks` is a `TaskManager` that loads once, so an edit during a run changes none of its evaluations."""

    def __init__(self, exam: Exam, stand_in: StandIn) -> None:
        task, folder = exam.task, exam.settings.include_path
        if folder and not os.path.isdir(folder):
            raise Refusal(f"lm_eval.include_path is '{folder}', which is no folder.")
        is_file = task.endswith(TASK_FILES)
        if is_file and not os.path.isfile(task):
            raise Refusal(f"There is no file '{task}'.")
        is_group = is_file and bool(re.search(r"^group:", Path(task).read_text(errors="replace"), re.MULTILINE))
        folders = (*([folder] if folder else []), *([os.path.dirname(task)] if is_group else []))
        # Listing lm-eval's own tasks takes seconds, and of the files only a group's can name them.
        self._manager = _manager(folders, is_group or not is_file, str(exam.model.path))
        self.name = task
        if is_group:  # lm-eval loads a group only by its name
            self.name = next((name for name in self.all_groups if self.task_index[name].yaml_path == Path(task)), task)
        if not is_file and task not in self.all_tasks:
            raise Refusal(f"lm-eval has no task '{task}'. {_similar(task, self.all_tasks)}")
        self._exam, self._stand_in = exam, stand_in
        self.loaded: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def load(self, task_list: Any) -> Any:
        if self.loaded is None:
            loaded = self._manager.load(task_list)
            for name, task in loaded["tasks"].items():
                self._check(name, task)
            self._stand_in.reads_greedy = {name for name, task in loaded["tasks"].items() if _reads_greedy(task)}
            self.loaded, self._states = loaded, (random.getstate(), np.random.get_state())
        # A task may shuffle its choices, and must draw as it does after loading.
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        return self.loaded

    def _check(self, name: str, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False):
            raise Refusal(f"The task '{name}' runs generated code, which lm-eval would do outside any sandbox.")
        if getattr(task, "MULTIMODAL", False):
            raise Refusal(f"The task '{name}' needs images or audio, and a benchmark's prompts can only be text.")
        if self._exam.settings.num_fewshot and task.get_config("num_fewshot") == 0:
            raise Refusal(f"lm_eval.num_fewshot would do nothing: the task '{name}' fixes it at 0.")


class Sitting:
    def __init__(self, exam: Exam) -> None:
        self._exam, self._stand_in = exam, StandIn(exam)
        self._tasks = Tasks(exam, self._stand_in)
        results = self._evaluate(None)
        requests = self._stand_in.requests()
        self._digest = _digest_of(requests)
        self._questions = Questions(requests, _fingerprint(self._digest, results), tuple(self._named(results)))

    def questions(self) -> Questions:
        return self._questions

    def metrics(self, fingerprint: str, answers: Batch) -> dict[str, float]:
        if fingerprint != self._questions.fingerprint:  # the first process has ended, and this one has read anew
            raise Refusal("The task's files have changed since the launch. A resume takes them as they are now.")
        results = self._evaluate(answers)
        if _digest_of(self._stand_in.requests()) != self._digest:
            raise Refusal("The task asks other questions each time. Seed what it draws at random.")
        return self._named(results)

    def _evaluate(self, answers: Batch | None) -> Any:
        self._stand_in.begin(answers)
        settings = self._exam.settings
        # To describe the machine, lm-eval would call pip at each evaluation.
        with patch.object(evaluator, "add_env_info"):
            return evaluator.simple_evaluate(
                self._stand_in,
                tasks=[self._tasks.name],
                task_manager=self._tasks,
                num_fewshot=settings.num_fewshot,
                apply_chat_template=settings.apply_chat_template,
                gen_kwargs=dict(settings.gen_kwargs) or None,
                limit=self._exam.limit,
                bootstrap_iters=BOOTSTRAP_DRAWS,
                log_samples=answers is None,
            )

    def _named(self, results: Any) -> dict[str, float]:
        """Return the metrics as `SUBTASK_METRIC_FILTER_stderr`, each with only the parts that it needs."""
        members = {member for own in self._tasks.loaded["group_map"].values() for member in own}
        roots = [name for name in results["results"] if name not in members]
        metrics = {}
        for task, values in results["results"].items():
            for key, value in values.items():
                metric, has_filter, through = key.partition(",")
                if has_filter and isinstance(value, Real):
                    parts = ["" if roots == [task] else task, metric.removesuffix("_stderr")]
                    parts += ["" if through == "none" else through, "stderr" if metric.endswith("_stderr") else ""]
                    metrics[re.sub(r"\W+", "_", "_".join(filter(None, parts)))] = float(value)
        return metrics


def _similar(task: str, known: list[str]) -> str:
    hint = suggest(task, known)
    return hint if len(hint) < 300 else "`lm-eval ls tasks` lists them, and lm_eval.include_path adds your own."


def _reads_greedy(task: Any) -> bool:
    """Return whether a task may read `is_greedy`, which costs a second pass. lm-eval's own multiple choice need not."""
    if type(task) is not ConfigurableTask or task.OUTPUT_TYPE != "multiple_choice" or task.config.process_results:
        return True
    return "exact_match" in task.aggregation()


def _digest_of(requests: Batch) -> str:
    digest = hashlib.sha256(repr(requests["sampling"]).encode())
    for ids in (requests["prompt_ids"], requests["response_ids"]):
        digest.update(ids.lengths.tobytes() + ids.values.tobytes())
    return digest.hexdigest()


def _fingerprint(requests: str, results: Any) -> str:
    """Return a checksum of the requests, and of what scores their answers: the rows, the filters and the metrics."""
    rows = {task: [(one["doc_hash"], one["target_hash"]) for one in own] for task, own in results["samples"].items()}
    configs = {
        task: {key: value for key, value in config.items() if key not in WHERE_IT_LIES}
        for task, config in results["configs"].items()
    }
    text = ADDRESS.sub("", json.dumps([requests, rows, configs], default=str))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
