"""The most memory that this process held: on its GPU, or on a CPU its resident set."""

import re
import resource
from contextlib import suppress
from pathlib import Path


class PeakMemory:
    def __init__(self, device: str) -> None:
        self._cuda = None
        if device == "cuda":
            import torch

            self._cuda = torch.cuda

    def reset(self) -> None:
        if self._cuda:
            self._cuda.reset_peak_memory_stats()
        else:
            with suppress(OSError):  # where Linux does not allow it, the peak is the process's whole life's
                Path("/proc/self/clear_refs").write_text("5")

    def read(self) -> int:
        if self._cuda:
            return int(self._cuda.max_memory_allocated())
        with suppress(OSError):
            if found := re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text()):
                return int(found[1]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def read_device(self) -> int:
        """Return all the bytes in use on a GPU: torch's cache at its largest, NCCL, and processes such as SGLang."""
        if not self._cuda:
            return 0
        free, total = self._cuda.mem_get_info()
        returned = self._cuda.max_memory_reserved() - self._cuda.memory_reserved()
        return int(total - free + returned)
