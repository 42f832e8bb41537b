"""This program prints what torch makes of each GPU, as one line of JSON. `gpus.py` runs it."""

import json
import warnings
from typing import Any

# A GPU that another job has filled or holds is still one that this torch can use.
BUSY = ("out of memory", "busy or unavailable", "CUBLAS_STATUS_ALLOC_FAILED")


def report() -> dict[str, Any]:
    import torch

    with warnings.catch_warnings(record=True) as caught:  # torch says only in a warning that the driver is too old
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = []
    errors: dict[tuple[int, int], str | None] = {}
    for index in range(count):
        properties = torch.cuda.get_device_properties(index)
        capability = (properties.major, properties.minor)
        if capability not in errors:  # a CUDA context takes a second, so one GPU of each kind stands for the others
            errors[capability] = _error_in_computing(index)
        size = properties.total_memory
        gpus.append({"name": properties.name, "bytes": size, "capability": capability, "error": errors[capability]})
    warning = _first_line(caught[0].message) if caught else None
    return {"torch": torch.__version__, "cuda": torch.version.cuda, "gpus": gpus, "warning": warning}


def _error_in_computing(index: int) -> str | None:
    """Run a kernel, since torch also lists a GPU that it has no kernels for."""
    import torch

    try:
        matrix = torch.ones(8, 8, device=f"cuda:{index}")
        (matrix @ matrix).sum().item()
    except RuntimeError as error:
        if not any(sign in str(error) for sign in BUSY):
            return _first_line(error)
    return None


def _first_line(problem: object) -> str:
    return str(problem).strip().partition("\n")[0].partition(". ")[0]


if __name__ == "__main__":
    print(json.dumps(report()))
