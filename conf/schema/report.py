"""What is shown: the plan, and a run's metrics."""

from dataclasses import dataclass

from conf.schema.setting import ConfigSection, setting


@dataclass
class PlanConfig(ConfigSection):
    format: str = setting("text", "How `flows.plan` prints.", choices=("text", "json", "mermaid"), changeable=True)
    require_fit: bool = setting(
        True, "Refuse a run that is estimated not to fit in memory or on disk.", changeable=True
    )
    headroom: float = setting(
        0.1, "The share of a slot that `offload=auto` keeps free if it can.", at_least=0, at_most=1, changeable=True
    )
    search: bool = setting(False, "Choose the fastest layout that fits the cluster.", changeable=True)
    keep: list[str] = setting([], "Settings that a search leaves alone. Those that you set are added.", changeable=True)
    calibrate_from: str | None = setting(None, "A run directory whose times the rates are fitted to.", changeable=True)
    response_tokens: float | None = setting(
        None, "The expected mean of a response. Default: as calibrated, or half its limit.", at_least=1, changeable=True
    )
    prompt_tokens: float | None = setting(None, "The same for a prompt.", at_least=1, changeable=True)
    rehearse: bool = setting(False, "First run the engines as one rank, on tensors with no data.", changeable=True)


@dataclass
class ReportConfig(ConfigSection):
    tensorboard: bool = setting(True, "Write metrics to `tensorboard/` in the run directory.", changeable=True)
    wandb_project: str | None = setting(None, "Send metrics to this Weights & Biases project.", changeable=True)
    samples_per_episode: int = setting(64, "Samples of an episode kept in `samples/`.", at_least=0, changeable=True)
