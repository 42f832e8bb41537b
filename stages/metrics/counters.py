"""This module reads the system's counters: the process's peak memory, and the packets of TCP and RDMA.

A lost packet shows at both ends, as `resent` on the sender and as `gaps` on the receiver. Packets are the whole
host's, or its network namespace's. Where Linux offers none, they are absent.
"""

import re
import resource
import time
from contextlib import suppress
from pathlib import Path

TCP_FILES = (Path("/proc/net/snmp"), Path("/proc/net/netstat"))
RDMA_ROOT = Path("/sys/class/infiniband")
RDMA_FILES = {  # below each port, as the mlx5 driver names them
    "rdma_sent": ("counters/port_xmit_packets",),
    "rdma_resent": ("hw_counters/packet_seq_err", "hw_counters/local_ack_timeout_err", "hw_counters/roce_adp_retrans"),
    "rdma_gaps": ("hw_counters/out_of_sequence",),
}
IDLE_RATIO = 500  # an adapter's firmware may answer slowly, so readings lie this many times their duration apart


class PeakMemory:
    """`PeakMemory` reads the most that this process held on its GPU, or on a CPU its largest resident set."""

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


def read_counters() -> dict[str, int]:
    return _tcp() | _rdma()


class Traffic:
    def __init__(self) -> None:
        self._last, self._due = read_counters(), 0.0

    def news(self) -> dict[str, int]:
        """Return the counters' growth since the last reading, or nothing if that reading is too recent."""
        start = time.monotonic()
        if start < self._due:
            return {}
        work = time.thread_time()
        before, self._last = self._last, read_counters()
        # Only an adapter makes the reader wait. Without one, time off the processor is the machine's load.
        cost = time.monotonic() - start if "rdma_sent" in self._last else time.thread_time() - work
        self._due = start + IDLE_RATIO * cost
        return growth(before, self._last)


def growth(before: dict[str, int], after: dict[str, int]) -> dict[str, int]:
    return {name: count - before[name] for name, count in after.items() if count > before.get(name, count)}


def _tcp() -> dict[str, int]:
    found: dict[str, str] = {}
    with suppress(OSError):
        for file in TCP_FILES:
            names, values = (line.split() for line in file.read_text().splitlines() if line.startswith("Tcp"))
            found |= zip(names, values, strict=True)
    if "TCPOFOQueue" not in found:
        return {}
    # A busy receiver is sent copies of what it has, and says so. Those were not lost.
    needless = int(found.get("TCPDSACKRecvSegs", found["TCPDSACKRecv"]))
    return {
        "tcp_sent": int(found["OutSegs"]),
        "tcp_resent": int(found["RetransSegs"]) - needless,
        "tcp_gaps": int(found["TCPOFOQueue"]),
    }


def _rdma() -> dict[str, int]:
    counts: dict[str, int] = {}
    for port in RDMA_ROOT.glob("*/ports/*"):
        for name, files in RDMA_FILES.items():
            for file in files:
                with suppress(OSError, ValueError):
                    counts[name] = counts.get(name, 0) + int((port / file).read_text())
    return counts
