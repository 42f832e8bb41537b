"""These settings are for the hardware diagnosis and for torch's profiler."""

from dataclasses import dataclass

from conf.schema.setting import ConfigSection, changeable


@dataclass
class DoctorConfig(ConfigSection):
    before_run: bool = changeable(False, "Check the run's slots first, and refuse the run on a fault.")
    format: str = changeable("text", "How `flows.doctor` prints.", choices=("text", "json"))
    largest_mb: float | None = changeable(
        None, "The largest message, in MiB. Default: 256 on CUDA, 4 on a CPU.", above=0, at_most=4096
    )
    rounds: int = changeable(3, "Rounds of the bandwidth test. A node meets one other in each.", at_least=1)
    timeout_s: float = changeable(30.0, "How long one probe may take before it counts as hung.", above=0)
    start_timeout_s: float = changeable(
        180.0, "How long a probe's process may take to start and import torch.", above=0
    )


@dataclass
class ProfileConfig(ConfigSection):
    episodes: list[int] = changeable([], "Episodes that torch's profiler records, into `profiles/`.")
    stages: list[str] = changeable([], "The stages that the profiler records. Default: all that run on torch.")
    ranks: list[int] = changeable([0], "The ranks that the profiler records.")
