"""These settings are the syntax of a workflow file."""

from dataclasses import dataclass, field
from typing import Any

from conf.schema.setting import ConfigSection, changeable, setting


@dataclass
class StageConfig(ConfigSection):
    op: str = setting("", "A built-in stage's name, `package.module:function` or `path/file.py:function`.")
    model: str | None = setting(None, "The model that it runs on. A stage with none runs in the driver.")
    rename: dict[str, str] = setting({}, "From the op's own column names to the workflow's.")
    reads: list[str] = setting([], "Columns to hand it beyond those that the op declares.")
    args: dict[str, Any] = setting({}, "Keyword arguments for the op.")
    when: Any = setting(True, "A false value leaves the stage out; `sampler_differs` keeps it only where it is needed.")
    sum_of: Any = setting({}, "From models to weights: run the op on each of them, and add up what it writes.")


@dataclass
class WorkflowConfig(ConfigSection):
    name: str = changeable("", "Set to the name of the workflow's file.")
    stages: dict[str, StageConfig] = field(default_factory=dict)
    eval: dict[str, StageConfig] = field(default_factory=dict)
    sync: dict[str, str] = setting({}, "From each receiver to the trainer whose weights it takes.")
    data: str = setting("prompts", "What a row of the data holds.", choices=("prompts", "completions", "pairs"))
    samples_per_prompt: int = setting(1, "Responses generated for each prompt: the size of a group.", at_least=1)
    export: str | None = changeable(None, "The trainer written to `export/`. Default: the first one.")
    best: str = setting("eval_reward_mean", "The metric that picks the best checkpoint; `-name` for lower is better.")
    blockers: list[str] = changeable([], "What imported settings lack: they are planned, but not run.")
    links: dict[str, str] = changeable({}, "Set to the workflow's `${...}`, which a resumed run goes on following.")
