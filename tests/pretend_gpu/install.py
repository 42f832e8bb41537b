"""Turns this process's torch into one that has the pretend GPUs. It cannot be undone."""

from tests.pretend_gpu import dispatch, nccl, runtime, tensors


def install():
    runtime.install()
    tensors.install()
    nccl.install()
    dispatch.watch_new_threads()
    dispatch.watch_this_thread()
