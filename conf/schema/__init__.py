"""`Config` holds the typed settings. Each default stands in this package and nowhere else."""

import math
from dataclasses import dataclass, field, replace

from conf.schema.algorithm import AlgorithmConfig, SamplingConfig
from conf.schema.cluster import ClusterConfig, NetworkConfig
from conf.schema.data import ASSUMED_PROMPT_TOKENS, DataConfig, RowLengths
from conf.schema.doctor import DoctorConfig, ProfileConfig
from conf.schema.health import HealthConfig
from conf.schema.lm_eval import LmEvalConfig
from conf.schema.model import ModelConfig
from conf.schema.rollout import RolloutConfig
from conf.schema.runtime import RuntimeConfig
from conf.schema.sandbox import SandboxConfig
from conf.schema.setting import ConfigSection, changeable, no_setting
from conf.schema.task import TaskConfig, overridden
from conf.schema.workflow import WorkflowConfig


@dataclass
class PlanConfig(ConfigSection):
    format: str = changeable("text", "How `flows.plan` prints.", choices=("text", "json", "mermaid"))
    require_fit: bool = changeable(True, "Refuse a run that is estimated not to fit in memory or on disk.")
    headroom: float = changeable(
        0.1, "The share of a slot that `offload=auto` keeps free if it can.", at_least=0, at_most=1
    )
    search: bool = changeable(False, "Choose the fastest layout that fits the cluster.")
    keep: list[str] = changeable([], "Settings that a search leaves alone. Those that you set are added.")
    calibrate_from: str | None = changeable(None, "A run directory whose times the rates are fitted to.")
    response_tokens: float | None = changeable(
        None, "The expected mean of a response. Default: as calibrated, or half its limit.", at_least=1
    )
    prompt_tokens: float | None = changeable(None, "The expected mean of a prompt, in tokens.", at_least=1)
    image_tokens: float | None = changeable(
        None, "The expected mean of a sample's image tokens. Default: as measured in the data.", at_least=1
    )
    rehearse: bool = changeable(False, "First run the engines as one rank, on tensors with no data.")


@dataclass
class ReportConfig(ConfigSection):
    tensorboard: bool = changeable(True, "Write metrics to `tensorboard/` in the run directory.")
    wandb_project: str | None = changeable(None, "Send metrics to this Weights & Biases project.")
    samples_per_episode: int = changeable(64, "Samples of an episode kept in `samples/`.", at_least=0)


@dataclass
class Config(ConfigSection):
    workflow: WorkflowConfig = field(default_factory=WorkflowConfig)
    models: dict[str, ModelConfig] = field(default_factory=dict)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    data: DataConfig = field(default_factory=DataConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    tasks: dict[str, TaskConfig] = field(default_factory=dict)
    lm_eval: LmEvalConfig = field(default_factory=LmEvalConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    health: HealthConfig = field(default_factory=HealthConfig)
    report: ReportConfig = field(default_factory=ReportConfig)
    doctor: DoctorConfig = field(default_factory=DoctorConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)

    # Loading notes where the settings came from.
    from_environment: dict[str, str] = no_setting(dict)  # what `${oc.env:NAME}` read, by which secrets are known
    typed: frozenset[str] = no_setting(frozenset)  # the keys that the user typed
    as_loaded: dict[str, object] = no_setting(dict)  # every value, which shows what a program has assigned since
    of_the_experiment: dict[str, object] = no_setting(dict)  # what a shipped experiment says of its own data
    implied_rewards: list[str] = no_setting(list)  # the entries of `algorithm.rewards` that nobody wrote

    # A launch notes what it has found in the data.
    row_lengths: RowLengths | None = no_setting(lambda: None)
    data_columns: tuple[str, ...] = no_setting(tuple)  # those of any scored row, for rewards in TRL's style
    tokenizer_model: str = no_setting(lambda: "policy")  # the model whose tokenizer has made the samples' ids

    def with_sections_of(self, task: TaskConfig) -> "Config":
        """Return these settings with no tasks, and with the task's `data`, `sampling` and `rollout`."""
        data, sampling = overridden(self.data, task.data), overridden(self.sampling, task.sampling)
        return replace(self, tasks={}, data=data, sampling=sampling, rollout=overridden(self.rollout, task.rollout))

    @property
    def by_task(self) -> dict[str, "Config"]:
        """Return `with_sections_of` each task, by its name. A run without tasks is the one task ""."""
        return {name: self.with_sections_of(task) for name, task in self.tasks.items()} or {"": self}

    @property
    def is_multi_turn(self) -> bool:
        """Return whether any task has tools, an environment or an agent."""
        return any(rollout.is_multi_turn for rollout in self.rollouts)

    @property
    def rollouts_give_rewards(self) -> bool:
        return any(rollout.gives_rewards for rollout in self.rollouts)

    @property
    def has_agent(self) -> bool:
        return any(rollout.has_agent for rollout in self.rollouts)

    @property
    def rollouts(self) -> list[RolloutConfig]:
        return [overridden(self.rollout, task.rollout) for task in self.tasks.values()] or [self.rollout]

    @property
    def max_new_tokens(self) -> int:
        """Return the longest response that any task may sample."""
        limits = [task.sampling.max_new_tokens or self.sampling.max_new_tokens for task in self.tasks.values()]
        return max(limits, default=self.sampling.max_new_tokens)

    @property
    def has_images(self) -> bool:
        """Return whether a sample may have images. Until the data has been read, the settings tell."""
        if self.row_lengths:
            return bool(self.row_lengths.image_tokens or self.row_lengths.expects_images)
        trains_vision = any(model.train_vision for model in self.models.values())
        return bool(self.plan.image_tokens or self.data.image_key or self.data.processor_args or trains_vision)

    @property
    def most_image_tokens(self) -> int:
        """Return the image tokens of a sample that the plan has room for. Unmeasured, they may fill its prompt."""
        measured = self.row_lengths.image_tokens if self.row_lengths else 0
        return max(measured or self.longest_prompt, math.ceil(self.plan.image_tokens or 0))

    @property
    def mean_image_tokens(self) -> float:
        if self.plan.image_tokens:
            return self.plan.image_tokens
        return self.row_lengths.mean_image_tokens if self.row_lengths else self.longest_prompt / 4

    @property
    def has_curriculum(self) -> bool:
        return any(alone.data.curriculum != "none" for alone in self.by_task.values())

    @property
    def has_held_out_data(self) -> bool:
        return self.has_held_out_rows or bool(self.runtime.benchmarks)

    @property
    def has_held_out_rows(self) -> bool:
        """Return whether there is held-out data other than tasks of lm-eval."""
        runtime, tasks = self.runtime, self.tasks.values()
        reads_the_runs = not tasks or any(task.data.where for task in tasks)
        has_own = any(task.eval_data_path for task in tasks)
        return has_own or bool(reads_the_runs and (runtime.eval_data_path or runtime.sets_of_rows))

    @property
    def samples_in_rounds(self) -> bool:
        """Return whether an episode may train on samples from earlier episodes' rounds, and so from older weights."""
        return bool(self.runtime.max_staleness or self.runtime.refill or self.sampling.tokens_per_round)

    @property
    def row_limit(self) -> int | None:
        """Return the limit of tokens that the settings put on a whole row of the data, if any."""
        if self.tasks:
            limits = [one.row_limit or 0 for one in self.by_task.values()]
            return max(limits) if all(limits) else None
        return self.data.max_prompt_tokens if self.workflow.data == "prompts" else self.data.max_tokens

    @property
    def longest_prompt(self) -> int:
        """Return the tokens of a prompt that the plan has room for. Held-out rows may be longer than the limit."""
        if self.tasks:
            return max(one.longest_prompt for one in self.by_task.values())
        limit, measured = self.data.max_prompt_tokens, self.row_lengths
        if limit:
            return max(limit, measured.prompt) if measured else limit
        longest = measured.prompt if measured else ASSUMED_PROMPT_TOKENS
        if self.rollout.gives_rewards:  # an environment or an agent writes prompts that are in no data
            longest = max(longest, ASSUMED_PROMPT_TOKENS)
        return max(longest, math.ceil(self.plan.prompt_tokens or 0))

    @property
    def longest_response(self) -> int:
        """Return the most tokens of a sample that may be scored. Under `data.max_tokens` that is nearly all of them."""
        if self.workflow.data == "prompts":
            return self.max_new_tokens
        if self.tasks:
            return max(one.longest_response for one in self.by_task.values())
        if self.data.max_tokens:
            return self.longest_sample
        return self.row_lengths.response if self.row_lengths else self.sampling.max_new_tokens

    @property
    def longest_sample(self) -> int:
        """Return the tokens of a prompt with its response that the plan has room for. A model may allow fewer."""
        if self.tasks:
            return max(one.longest_sample for one in self.by_task.values())
        if self.workflow.data == "prompts":
            return self.longest_prompt + self.sampling.max_new_tokens
        limit, measured = self.data.max_tokens, self.row_lengths
        if limit:
            return max(limit, measured.sample) if measured else limit
        longest = measured.sample if measured else self.longest_prompt + self.sampling.max_new_tokens
        return max(longest, math.ceil((self.plan.prompt_tokens or 0) + (self.plan.response_tokens or 0)))
