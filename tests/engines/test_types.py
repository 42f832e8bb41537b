"""Engines and stages against the protocols of stages/engines/base.py."""

import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args, get_type_hints

import pytest

from conf.schema import Config, ModelConfig
from stages import Context
from stages.engines.base import Engine, Generator, ModelSpec, Predictor, Scorer, Trainable
from stages.engines.kinds import KINDS, Kind
from stages.ops.registry import built_in_ops

NEEDED = {None: None, "sampling": Generator, "logprobs": Predictor, "values": Predictor, "scores": Scorer}
PROGRAM = """
from stages import Batch, Context
from stages.engines.base import Checkpointed, Generator, Predictor, Receiver, Scorer, Trainable
from stages.backends.forward.frozen import FrozenModel
from stages.backends.sampling.sampler import Sampler
from stages.backends.sglang.engine import SglangEngine
from stages.backends.training.trainer import Trainer
from stages.rewards.engine import CallableEngine

def stages(batch: Batch, bare: Context, generator: Context[Generator], predictor: Context[Predictor]) -> None:
    bare.model.anything()
    predictor.model.logprobs(batch, 1.0)
    predictor.model.logprobs(batch)  # call-arg
    generator.model.logprobs(batch, 1.0)  # attr-defined

def kinds(trainer: Trainer, frozen: FrozenModel, sampler: Sampler, server: SglangEngine, rule: CallableEngine) -> None:
    trainable: Trainable = trainer
    predictor: Predictor = frozen
    scorer: Scorer = rule
    generators: list[Generator] = [sampler, server]
    receivers: list[Receiver] = [frozen, sampler, server]
    checkpointed: list[Checkpointed] = [trainer, frozen, sampler]
    trainable = frozen  # assignment
"""


@pytest.mark.slow
def test_mypy_rejects_a_call_that_the_engine_does_not_offer(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--disallow-any-generics", program]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if ": error:" in line]
    found = [(int(line.split(":")[1]), line.rpartition("[")[2].rstrip("]")) for line in errors]
    marked = [(number, line.partition("# ")[2]) for number, line in enumerate(PROGRAM.split("\n"), 1) if "#" in line]
    assert found == marked, output


@pytest.mark.parametrize("name", built_in_ops())
def test_a_built_in_stage_is_typed_by_what_it_needs(name):
    op = built_in_ops()[name]
    needs = None if name == "converse" else op.needs  # its step calls the generator, and it only lays out the rollouts
    assert get_type_hints(op.function)["context"] == Context[Trainable if op.trains else NEEDED[needs]]


def test_a_context_needs_no_type_and_no_model():
    assert Context(Config()).model is None


def test_each_kind_has_a_row_whose_engine_does_what_the_row_says():
    assert set(KINDS) == set(get_args(Kind))
    for kind in KINDS.values():
        engine = resolve_name(kind.engine)
        assert issubclass(engine, Engine)
        assert (hasattr(engine, "step"), hasattr(engine, "generate")) == (kind.trains, kind.generates)


@pytest.mark.parametrize(
    ("kind", "dtype", "running"),
    [
        ("trainer", "fp32", [0, 1, 2, 3]),
        ("trainer", "bf16", [2, 1, 2, 3]),
        ("frozen", "bf16", [0, 0, 0, 3]),
        ("sampler", "bf16", [0, 0, 0, 0]),
        ("sglang", "bf16", [0, 0, 0, 0]),
    ],
)
def test_the_zero_stage_that_runs(kind, dtype, running):
    specs = [ModelSpec("model", ModelConfig(zero_stage=stage), kind, dtype=dtype) for stage in range(4)]
    assert [spec.zero_stage for spec in specs] == running
