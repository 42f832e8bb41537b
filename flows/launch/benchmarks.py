"""This module loads the held-out sets that are tasks of lm-eval, and refuses those that a run cannot answer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from conf.errors import Refusal, suggest
from conf.given import given_settings, typed_settings
from conf.schema import Config, ModelConfig
from conf.schema.data import RowLengths
from conf.schema.lm_eval import benchmark_task
from flows.plan.compiler.benchmarks import GENERATION
from flows.plan.types import Plan
from stages.backends.sglang.support import server_sizes
from stages.batch import Batch
from stages.data.benchmarks.benchmark import Benchmark, Harness
from stages.engines.workload import Workload
from stages.ops.benchmark import is_generated

Benchmarks = dict[str, Benchmark]  # by phase


def load_benchmarks(
    config: Config, model: ModelConfig, evaluated: Mapping[str, Any], may_download: bool = True
) -> Benchmarks:
    """Load those of the `evaluated` sources that are tasks of lm-eval, with the tokenizer of `model`."""
    found, harness = {}, None
    for phase, source in evaluated.items():
        if (task := benchmark_task(source)) is not None:
            with _naming(phase):
                harness = harness or Harness(config.runtime.step_timeout_s, may_download)
                found[phase] = Benchmark(harness, task, config, model)
    return found


def check_benchmarks(config: Config, plan: Plan, benchmarks: Benchmarks) -> None:
    generating = [phase for phase, one in benchmarks.items() if is_generated(one.questions.requests).any()]
    if generating and GENERATION not in plan.graphs["eval"]:
        with _naming(generating[0]):
            raise Refusal(
                f"The task generates text, and the workflow '{plan.workflow}' has no generator. "
                "Evaluate the export with `python -m flows.evaluate`."
            )
    for name in ("gen_kwargs", "think_end_token"):
        if not generating and getattr(config.lm_eval, name) and f"lm_eval.{name}" in typed_settings(config):
            raise Refusal(f"lm_eval.{name} has no effect: no task generates text.")
    if plan.trains:
        _check_best_metric(config, benchmarks)


def require_room_in_the_server(config: Config, plan: Plan, benchmarks: Benchmarks) -> None:
    """Refuse a request that is longer than SGLang's whole cache, which is sized for the run's own samples."""
    node = plan.graphs["eval"].get(GENERATION)
    placed = plan.models[str(node.stage.model)] if node else None
    if not (placed and placed.spec.in_server):
        return
    room = server_sizes(placed.spec, Workload.of(config).for_model(placed.spec, placed.ranks)).tokens
    for phase, requests in ((phase, one.questions.requests) for phase, one in benchmarks.items()):
        longest = _lengths(requests)[0][is_generated(requests)].max(initial=0)
        if longest > room:
            with _naming(phase):
                raise Refusal(
                    f"A request has up to {longest} tokens, and SGLang's cache holds {room}. Add "
                    f"--max-total-tokens={2 * longest} to models.{placed.spec.name}.sglang.args."
                )


def with_room_for(benchmarks: Benchmarks, lengths: RowLengths) -> RowLengths:
    """Return `lengths` with those of the longest request and the longest answer."""
    measured = [_lengths(one.questions.requests) for one in benchmarks.values()]
    sample = max((whole.max() for whole, _ in measured), default=0)
    response = max((answers.max() for _, answers in measured), default=0)
    return replace(lengths, benchmark_sample=int(sample), benchmark_response=int(response))


def _lengths(requests: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Return the most tokens of each request with its answer, and of the answer alone."""
    new_tokens = [sampling.max_new_tokens if sampling else 0 for sampling in requests["sampling"]]
    answers = requests["response_ids"].lengths + new_tokens
    return requests["prompt_ids"].lengths + answers, answers


def _check_best_metric(config: Config, benchmarks: Benchmarks) -> None:
    """Refuse a `workflow.best` that only a benchmark could log, if none does."""
    best, own = config.workflow.best.removeprefix("-"), [one.questions.metrics for one in benchmarks.values()]
    known = [f"{phase}_{name}" for phase, names in zip(benchmarks, own, strict=True) for name in names]
    if best in known or all(best.removeprefix("eval_") in names for names in own) or not best.startswith("eval_"):
        return
    sets = [name for name in config.runtime.eval_sets if best.startswith(f"eval_{name}_")]
    names_one = max(sets, key=len, default=None) in config.runtime.benchmarks
    is_needed = config.runtime.export_best or "workflow.best" in given_settings(config)
    if names_one or (is_needed and not config.has_held_out_rows):
        raise Refusal(f"workflow.best is '{best}', which is no metric of this run. {suggest(best, known)}")


@contextmanager
def _naming(phase: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"runtime.eval_sets.{phase.removeprefix('eval_')}: {refusal}") from refusal
