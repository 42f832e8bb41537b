"""These settings describe one entry of `tasks`: a part of a mixture, with its own data, rewards and rollouts."""

from dataclasses import dataclass, field, make_dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from conf.schema.algorithm import SamplingConfig
from conf.schema.data import DataConfig
from conf.schema.rollout import RolloutConfig
from conf.schema.setting import ConfigSection, changeable, members, setting

Section = TypeVar("Section", bound=ConfigSection)
SECTIONS = ("data", "sampling", "rollout")  # which a task may override
# One generator, one endpoint and one export serve all tasks.
RUN_WIDE = (
    *("data.chat_template", "data.template_time", "data.processor_args", "data.preview"),
    *("sampling.tokens_per_round", "rollout.concurrency", "rollout.host"),
)


def _overrides_of(kind: type, section: str, name: str) -> type:
    """Return a section with the settings of `kind`, each of which is None unless the task overrides it."""
    own: list[Any] = [item for item in members(kind) if f"{section}.{item.name}" not in RUN_WIDE]
    optional = [(item.name, item.type | None, field(default=None, metadata=item.metadata)) for item in own]
    made = make_dataclass(name, optional, bases=(ConfigSection,))
    made.__module__ = __name__  # where pickle looks for it
    return made


if TYPE_CHECKING:
    TaskData: TypeAlias = DataConfig
    TaskSampling: TypeAlias = SamplingConfig
    TaskRollout: TypeAlias = RolloutConfig
else:
    TaskData = _overrides_of(DataConfig, "data", "TaskData")
    TaskSampling = _overrides_of(SamplingConfig, "sampling", "TaskSampling")
    TaskRollout = _overrides_of(RolloutConfig, "rollout", "TaskRollout")


@dataclass
class TaskConfig(ConfigSection):
    data_path: Any = changeable(None, "Its training data. Default: its rows of `runtime.data_path`, by `data.where`.")
    eval_data_path: Any = changeable(None, "Its held-out data. Default: its rows of `runtime.eval_data_path`.")
    share: Any = setting(
        None, "Its weight among an episode's prompts, or a schedule `[[episode, weight], ...]`. Default: its rows."
    )
    rewards: dict[str, float] = setting({}, "From models to weights. Default: the run's own reward.")
    data: TaskData = field(default_factory=TaskData)
    sampling: TaskSampling = field(default_factory=TaskSampling)
    rollout: TaskRollout = field(default_factory=TaskRollout)


def overridden(section: Section, overrides: Any) -> Section:
    """Return the run's `section` with a task's `overrides` of it."""
    given = {name: value for name, value in vars(overrides).items() if value is not None}
    return replace(section, **given) if given else section
