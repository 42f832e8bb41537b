"""The typed settings. Each default stands here and nowhere else."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from conf.schema.algorithm import AlgorithmConfig, SamplingConfig
from conf.schema.cluster import ClusterConfig, NetworkConfig
from conf.schema.data import ASSUMED_PROMPT_TOKENS, DataConfig, RowLengths
from conf.schema.doctor import DoctorConfig, ProfileConfig
from conf.schema.model import ModelConfig
from conf.schema.report import PlanConfig, ReportConfig
from conf.schema.rollout import RolloutConfig
from conf.schema.runtime import RuntimeConfig
from conf.schema.setting import ConfigSection, no_setting
from conf.schema.workflow import StageConfig, WorkflowConfig


@dataclass
class Config(ConfigSection):
    workflow: WorkflowConfig = field(default_factory=WorkflowConfig)
    models: dict[str, ModelConfig] = field(default_factory=dict)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    data: DataConfig = field(default_factory=DataConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    report: ReportConfig = field(default_factory=ReportConfig)
    doctor: DoctorConfig = field(default_factory=DoctorConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)

    # Loading notes where the settings came from.
    from_environment: dict[str, str] = no_setting(dict)  # what `${oc.env:NAME}` read, by which secrets are known
    typed: frozenset[str] = no_setting(frozenset)  # the keys that the user typed
    as_loaded: dict[str, object] = no_setting(dict)  # every value, which shows what a program has assigned since
    of_the_experiment: dict[str, object] = no_setting(dict)  # see conf/experiment_data.py
    implied_rewards: list[str] = no_setting(list)  # the entries of `algorithm.rewards` that nobody wrote

    # A launch notes what it has found in the data.
    row_lengths: RowLengths | None = no_setting(lambda: None)
    data_columns: tuple[str, ...] = no_setting(tuple)  # of any scored row. A reward in TRL's style gets them all

    @property
    def samples_in_rounds(self) -> bool:
        """Whether an episode may train on samples from earlier episodes' rounds, and so from older weights."""
        return bool(self.runtime.max_staleness or self.runtime.refill or self.sampling.tokens_per_round)

    @property
    def row_limit(self) -> int | None:
        """The limit of tokens that the settings put on a whole row of the data, if any."""
        return self.data.max_prompt_tokens if self.workflow.data == "prompts" else self.data.max_tokens

    @property
    def longest_prompt(self) -> int:
        """The tokens of a prompt that the plan has room for. Held-out rows may be longer than the limit."""
        limit, measured = self.data.max_prompt_tokens, self.row_lengths
        if limit:
            return max(limit, measured.prompt) if measured else limit
        longest = measured.prompt if measured else ASSUMED_PROMPT_TOKENS
        if self.rollout.gives_rewards:  # an environment or an agent writes prompts that are in no data
            longest = max(longest, ASSUMED_PROMPT_TOKENS)
        return max(longest, math.ceil(self.plan.prompt_tokens or 0))

    @property
    def longest_response(self) -> int:
        """The most tokens of a sample that may be scored. Under `data.max_tokens` that is nearly all of them."""
        if self.workflow.data == "prompts":
            return self.sampling.max_new_tokens
        if self.data.max_tokens:
            return self.longest_sample
        return self.row_lengths.response if self.row_lengths else self.sampling.max_new_tokens

    @property
    def longest_sample(self) -> int:
        """The tokens of a prompt with its response that the plan has room for. A model's positions may allow fewer."""
        if self.workflow.data == "prompts":
            return self.longest_prompt + self.sampling.max_new_tokens
        limit, measured = self.data.max_tokens, self.row_lengths
        if limit:
            return max(limit, measured.sample) if measured else limit
        longest = measured.sample if measured else self.longest_prompt + self.sampling.max_new_tokens
        return max(longest, math.ceil((self.plan.prompt_tokens or 0) + (self.plan.response_tokens or 0)))


def with_settings(config: Config, values: Mapping[str, Any]) -> Config:
    """Return `config` with other values for these dotted keys. Unchanged sections are shared with `config`.

    A model or a stage that `config` lacks is added.
    """

    def changed(section: Any, path: list[str], value: Any, new_entry: type) -> Any:
        if not path:
            return value
        name, *rest = path
        if isinstance(section, dict):
            return section | {name: changed(section.get(name) or new_entry(), rest, value, new_entry)}
        return replace(section, **{name: changed(getattr(section, name), rest, value, new_entry)})

    for key, value in values.items():
        config = changed(config, key.split("."), value, ModelConfig if key.startswith("models.") else StageConfig)
    return config
