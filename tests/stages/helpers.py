"""Small batches and contexts for the stage tests."""

import time
from types import SimpleNamespace

import numpy as np
import psutil

from conf.schema import AlgorithmConfig, Config, ModelConfig
from stages import Batch, Context, Ragged


def ragged(rows, dtype=np.float32):
    return Ragged.from_rows(rows, dtype)


def context_for(model=None, group=1, **algorithm):
    config = Config(algorithm=AlgorithmConfig(**algorithm), models={"policy": ModelConfig()})
    config.workflow.samples_per_prompt = group
    config.workflow.sync = {"policy": "trainer"}
    return Context(config, model=model)


def named(name, **methods):
    """An engine for a stage that only passes on what the engine gives."""
    return SimpleNamespace(spec=SimpleNamespace(name=name), **{"last_error": "its score is not finite", **methods})


def metric(context, name):
    total, count = context.metrics[name]
    return total if count is None else total / count


def episode(scores, lengths=None, groups=None, **columns):
    """What an advantage stage reads, with zeros for every value and log-probability."""
    lengths = lengths or [1] * len(scores)
    zeros = ragged([[0] * length for length in lengths])
    return Batch(
        {
            "sample_id": np.arange(len(scores)),
            "group_id": np.arange(len(scores)) if groups is None else np.array(groups),
            "score": np.array(scores, dtype=np.float32),
            "finish_reason": ["stop"] * len(scores),
            "loss_mask": zeros.like(zeros.values == 0),
            "sampler_logprobs": zeros,
            "values": zeros,
            **columns,
        }
    )


def survivors(processes, wait_s=20):
    """Those that still run after a wait. A zombie has ended; only its parent is late."""

    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + wait_s
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(runs, processes))
