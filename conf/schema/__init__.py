"""The typed settings. Each default stands here and nowhere else."""

from dataclasses import dataclass, field

from conf.schema.algorithm import AlgorithmConfig, SamplingConfig
from conf.schema.cluster import ClusterConfig, NetworkConfig
from conf.schema.data import DataConfig
from conf.schema.doctor import DoctorConfig, ProfileConfig
from conf.schema.model import ModelConfig
from conf.schema.report import PlanConfig, ReportConfig
from conf.schema.rollout import RolloutConfig
from conf.schema.runtime import RuntimeConfig
from conf.schema.workflow import WorkflowConfig


@dataclass
class Config:
    workflow: WorkflowConfig = field(default_factory=WorkflowConfig)
    models: dict[str, ModelConfig] = field(default_factory=dict)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    data: DataConfig = field(default_factory=DataConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    report: ReportConfig = field(default_factory=ReportConfig)
    doctor: DoctorConfig = field(default_factory=DoctorConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    # This is no setting. It holds the variables that `${oc.env:NAME}` has read, by which conf/secrets.py knows secrets.
    from_environment: dict[str, str] = field(
        default_factory=dict, repr=False, compare=False, metadata={"omegaconf_ignore": True}
    )
    # Nor are these, which conf/given.py keeps: the keys that the user typed, and every value as it was loaded.
    typed: frozenset[str] = field(default=frozenset(), repr=False, compare=False, metadata={"omegaconf_ignore": True})
    as_loaded: dict[str, object] = field(
        default_factory=dict, repr=False, compare=False, metadata={"omegaconf_ignore": True}
    )

    @property
    def samples_in_rounds(self) -> bool:
        """Whether an episode may train on samples from earlier episodes' rounds, and so from older weights."""
        return bool(self.runtime.max_staleness or self.runtime.refill or self.sampling.tokens_per_round)

    @property
    def longest_sample(self) -> int:
        """In tokens, a prompt with its response. A model's positions may allow fewer."""
        return self.data.max_tokens or self.data.max_prompt_tokens + self.sampling.max_new_tokens
