"""A `Probe` is the doctor's process on one slot. It takes its device and the network's variables as a worker does."""

import os
import time
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.schema import NetworkConfig
from flows.cluster.devices import apply_network, claim_gpu, use_device
from flows.process.environment import turn_telemetry_off
from stages.metrics.counters import read_counters


class Probe:
    def __init__(self) -> None:
        self._device = "cpu"
        self._local: int | None = None

    def configure(self, network: NetworkConfig, device: str, gpu: str, single_node: bool) -> dict[str, Any]:
        turn_telemetry_off()
        os.environ["OMP_NUM_THREADS"] = "1"
        apply_network(network, single_node)
        if device == "cuda":
            self._device, self._local = device, claim_gpu(gpu)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch

        from stages.metrics.probes import describe_slot

        if device == "cuda" and not torch.cuda.is_available():
            raise Refusal(f"torch {torch.__version__} finds no CUDA device.")
        use_device(self._local)
        return {**describe_slot(device), "gpu": gpu, "local_device": self._local}

    def clock(self) -> float:
        return time.time()

    def sees(self, marker: Path) -> bool:
        """Return whether `marker` is visible here. Listing its folder makes NFS look again."""
        return marker.parent.is_dir() and marker.name in os.listdir(marker.parent)

    def counters(self) -> dict[str, int]:
        return read_counters()

    def speed(self) -> float:
        from stages.metrics.probes import measure_flops

        use_device(self._local)
        return measure_flops(self._device, "bf16" if self._device == "cuda" else "fp32")

    def open_store(self, host: str) -> int:
        from stages.distributed.process_group import open_store

        return open_store(host)

    def pair(self, host: str, port: int, side: int, size: int, timeout_s: float) -> float:
        from stages.metrics.probes import time_pair

        use_device(self._local)
        return time_pair(host, port, side, size, self._device, timeout_s)

    def join(self, host: str, port: int, rank: int, ranks: int, timeout_s: float) -> None:
        from stages.distributed.process_group import join_process_group

        use_device(self._local)
        join_process_group(host, port, rank, ranks, self._device, timeout_s)

    def collective(self, name: str, count: int, repeats: int) -> tuple[float, int]:
        from stages.metrics.probes import time_collective

        use_device(self._local)
        return time_collective(name, count, repeats, self._device)
