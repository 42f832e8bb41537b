"""`Rates` say how fast a slot computes and moves bytes. They come from profiles of common GPUs, or of a CPU core."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from conf.schema import Config
from flows.plan.types import Hardware

GB, TERA = 1e9, 1e12
MEMORY_SHARE = 0.8  # of a stated bandwidth, what kernels reach
LINK_SHARE = 0.7  # and what collectives and copies reach
THREAD_SCALING = 0.7  # n threads are only n to this power as fast as one, since they share caches and memory
FP32_SHARE = 1 / 15  # of a GPU's bf16 speed, since fp32 products do not use its tensor cores


class Gpu(NamedTuple):
    """A `Gpu` has its maker's figures. Bandwidths are in GB/s, and those of links for one direction."""

    memory_gib: float
    tflops: float  # dense bf16
    sustained: float  # the share of that which large products are taken to reach
    memory: float
    link: float  # to the other GPUs of its node
    network: float  # its share of a usual node's adapters
    host: float


# With no `cluster.gpu`, the first with the nearest memory is taken.
GPUS = {
    "h100": Gpu(79, 989, 0.6, 3350, 450, 50, 64),
    "h200": Gpu(140, 989, 0.6, 4800, 450, 50, 64),
    "b200": Gpu(178, 2250, 0.6, 8000, 900, 50, 64),
    "h20": Gpu(95, 148, 0.9, 4000, 450, 25, 64),
    "a100": Gpu(79, 312, 0.75, 2039, 300, 25, 32),
    "a100_40gb": Gpu(39, 312, 0.75, 1555, 300, 12.5, 32),
    "l40s": Gpu(44.5, 362, 0.6, 864, 32, 12.5, 32),
    "l4": Gpu(22, 121, 0.6, 300, 32, 3, 32),
    "rtx4090": Gpu(23.5, 165, 0.9, 1008, 32, 3, 32),
}


@dataclass(frozen=True)
class Rates:
    """The fields that end in `_s` are seconds, and the others are amounts that one slot achieves in a second."""

    name: str
    flops: float
    training_flops: float
    decoding_flops: float  # a product with few rows is slower
    memory: float
    link: float
    network: float
    host: float
    disk: float
    intake: float  # of weights by a rank of an SGLang server
    layer_s: float  # to launch one layer's kernels from Python
    decoding_layer_s: float  # the same in a decoding step, which a GPU replays as a graph
    collective_s: float  # the latency of one
    step_s: float  # Prefect, Ray and the journal, for each step
    reward_s: float  # a function or service, for each sample

    def faster_by(self, factors: Mapping[str, float]) -> "Rates":
        changed = {name: getattr(self, name) * k ** (-1 if name.endswith("_s") else 1) for name, k in factors.items()}
        return replace(self, **changed)


def rates_for(config: Config, hardware: Hardware, slots: int) -> Rates:
    cluster = config.cluster
    rates = _of_a_gpu(config, hardware) if hardware.device == "cuda" else _of_cpu_cores(config, hardware, slots)
    stated = {"link": cluster.link_gb_per_s, "network": cluster.network_gb_per_s}
    changed: dict[str, float] = {name: LINK_SHARE * speed * GB for name, speed in stated.items() if speed}
    return replace(rates, **changed)  # type: ignore[arg-type]


def _of_a_gpu(config: Config, hardware: Hardware) -> Rates:
    gib = (hardware.slot_bytes or 0) / 2**30
    name = config.cluster.gpu or min(GPUS, key=lambda name: abs(GPUS[name].memory_gib - gib) if gib else 0)
    gpu = GPUS[name]
    flops = gpu.sustained * (config.cluster.peak_tflops or gpu.tflops) * TERA
    return Rates(
        name=name,
        flops=flops,
        training_flops=flops,
        decoding_flops=0.65 * flops,
        memory=MEMORY_SHARE * gpu.memory * GB,
        link=LINK_SHARE * gpu.link * GB,
        network=LINK_SHARE * gpu.network * GB,
        host=LINK_SHARE * gpu.host * GB / 2,  # two GPUs usually share a switch
        disk=0.5 * GB,
        intake=4 * GB,
        layer_s=4e-4,
        decoding_layer_s=1e-4,
        collective_s=2e-5,
        step_s=0.1,
        reward_s=2e-3,
    )


def _of_cpu_cores(config: Config, hardware: Hardware, slots: int) -> Rates:
    """Return the rates of a CPU slot, which has an equal share of its node's cores."""
    neighbours = max(min(slots, max(hardware.nodes or (slots,))), 1)
    given = os.environ.get("OMP_NUM_THREADS", "")
    cores = int(given) if given.isdigit() and int(given) else max(len(os.sched_getaffinity(0)) // neighbours, 1)
    speedup = cores**THREAD_SCALING
    flops = 0.8 * config.cluster.peak_tflops * TERA if config.cluster.peak_tflops else 0.1 * TERA * speedup
    return Rates(
        name=f"{cores} CPU core{'s' if cores > 1 else ''}",
        flops=flops,
        training_flops=flops,
        decoding_flops=flops,
        memory=15 * GB * speedup,
        link=1.5 * GB,
        network=1 * GB,
        host=5 * GB,
        disk=1.5 * GB,
        intake=1 * GB,
        layer_s=4e-4,
        decoding_layer_s=3e-4,
        collective_s=3e-4,
        step_s=0.01,
        reward_s=5e-4,
    )
