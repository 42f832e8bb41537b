"""A rank calls one of these functions first: it describes the GPUs, or takes one and joins the other ranks."""

import warnings
from typing import Any

import torch

COLLECTIVE_TIMEOUT_S = 3600  # the runner has the deadlines, and a rank may wait long for SGLang's start on its peer


def describe() -> dict[str, Any]:
    if not torch.version.cuda:
        return {"obstacle": f"torch {torch.__version__} is a build without CUDA."}
    with warnings.catch_warnings(record=True) as caught:  # torch says in a warning why, such as an old driver
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        reasons = " ".join(" ".join(str(warning.message).split()) for warning in caught)
        return {"obstacle": f"torch {torch.__version__} finds no GPU. {reasons}".strip()}
    ones = torch.ones(8, 8, device="cuda")
    (ones @ ones).sum().item()  # a build may lack the kernels for this GPU
    gpus = []
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        gpus.append({"name": gpu.name, "capability": (gpu.major, gpu.minor), "total_bytes": gpu.total_memory})
    versions = {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
    return {"gpus": gpus, "free_bytes": torch.cuda.mem_get_info()[0], "versions": versions}


def join(port: int, rank: int, size: int) -> None:
    from stages.distributed.process_group import join_process_group, load_deepspeed

    torch.set_num_threads(1)  # the models on the CPU are tiny
    torch.cuda.set_device(rank)
    join_process_group("127.0.0.1", port, rank, size, "cuda", COLLECTIVE_TIMEOUT_S)
    # The slow imports happen now, so that they do not count against the first check's time.
    load_deepspeed()
    import stages.backends.training.trainer  # noqa: F401
