"""Looking into a cluster and a run: the doctor's checks, and torch's profiler."""

from dataclasses import dataclass

from conf.schema.setting import ConfigSection, setting


@dataclass
class DoctorConfig(ConfigSection):
    before_run: bool = setting(False, "Check the run's slots first, and refuse the run on a fault.", changeable=True)
    format: str = setting("text", "How `flows.doctor` prints.", choices=("text", "json"), changeable=True)
    largest_mb: float | None = setting(
        None, "The largest message, in MiB. Default: 256 on CUDA, 4 on a CPU.", above=0, at_most=4096, changeable=True
    )
    rounds: int = setting(
        3, "Rounds of the bandwidth test. A node meets one other in each.", at_least=1, changeable=True
    )
    timeout_s: float = setting(30.0, "How long one probe may take before it counts as hung.", above=0, changeable=True)
    start_timeout_s: float = setting(
        180.0, "How long a probe's process may take to start and import torch.", above=0, changeable=True
    )


@dataclass
class ProfileConfig(ConfigSection):
    episodes: list[int] = setting([], "Episodes that torch's profiler records, into `profiles/`.", changeable=True)
    stages: list[str] = setting([], "The stages that it records. Default: all that run on torch.", changeable=True)
    ranks: list[int] = setting([0], "The ranks that it records.", changeable=True)
