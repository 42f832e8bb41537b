"""Faults that are planted in the engines, and small programs. A rank on the pretend GPU calls these by name."""

import os
import signal
import time
from contextlib import suppress
from unittest import mock

import torch

from gpu_check.on_gpu import engines, walk


def _outcome(function, *args, **kwargs):
    """The error is caught here, which spares the tests a new process."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def positions_left_on_the_host():
    from stages.models import packing

    pack = packing.Pack.__init__

    def forgetful(self, *args, **kwargs):
        pack(self, *args, **kwargs)
        self.positions = self.positions.cpu()

    with mock.patch.object(packing.Pack, "__init__", forgetful):
        return _outcome(engines.turns)


def a_decoding_step_that_reads_a_position():
    from stages.backends.sampling import kv_cache

    visible = kv_cache.visible

    def reading(positions, *rest):
        assert positions.max() >= 0
        return visible(positions, *rest)

    with mock.patch.object(kv_cache, "visible", reading):
        return _outcome(engines.turns)


def timing_that_probes_from_the_host():
    from stages.distributed import timing

    with mock.patch.object(timing, "_on_cuda", timing._on_cpu):
        engines.timed_collectives(zero_stage=2)


def a_sync_that_does_nothing():
    from stages.backends.sampling.sampler import Sampler

    with mock.patch.object(Sampler, "receive_weights"):
        return _outcome(walk.walk, "bf16")


def program(code):
    gpu, host = torch.arange(4.0, device="cuda"), torch.arange(4.0)
    graph = torch.cuda.CUDAGraph()
    names = {"torch": torch, "gpu": gpu, "host": host, "graph": graph, "capture": torch.cuda.graph(graph)}
    return _outcome(exec, code, names | {"suppress": suppress})


def waits_of(code):
    from tests.pretend_gpu.waits import counting

    names = {"torch": torch, "gpu": torch.arange(4.0, device="cuda"), "host": torch.arange(4.0)}
    with counting() as waits:
        exec(code, names)
    return [sum(wait.is_upload == is_upload for wait in waits) for is_upload in (True, False)]


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    time.sleep(3600)


def poison():
    """After an illegal memory access, every later call to CUDA in the process fails."""
    torch.cuda.is_initialized = lambda: True
    torch.cuda.synchronize = mock.Mock(side_effect=RuntimeError("CUDA error: an illegal memory access\nand advice"))


def run_out_of_memory():
    torch.empty(2**33, dtype=torch.uint8, device="cuda")


def process_id():
    return str(os.getpid())
