"""`python -m conf.reference > docs/settings.md` writes the table of all settings from the schema."""

import json
from itertools import groupby

from conf.keys import as_of_the_run
from conf.schema import Config, ModelConfig
from conf.schema.setting import walk
from conf.schema.task import RUN_WIDE, TaskConfig
from conf.schema.workflow import StageConfig
from conf.steering import Topic, topic_of

INTRODUCTION = """# Settings

Every setting, with its default. [Configuration](configuration.md) says how to give them. Under "On resume", `yes` marks
what any launch of a stored run may change, `fork` what only a fork may change, and `change` what `flows.resume` takes
as a [change of course](resume.md#changing-course). A model's `path` and `dtype` can change only if it is frozen.
This page is made from `conf/schema/` by `python -m conf.reference`.
"""
OVERRIDES = (
    "Under `tasks.NAME.data`, `.sampling` and `.rollout`, a task may set any setting of that section but for\n"
    + ", ".join(f"`{key}`" for key in RUN_WIDE)
    + "."
)
ON_RESUME: dict[Topic | None, str] = {None: "", "data": "fork"}


def reference() -> str:
    config = Config(models={"NAME": ModelConfig()}, tasks={"NAME": TaskConfig()})
    config.workflow.stages["NAME"] = StageConfig()
    lines = [INTRODUCTION]
    for section, settings in groupby(walk(config), key=lambda setting: setting[0].split(".")[0]):
        lines += [f"## {section}", "", "| Setting | Default | Meaning | On resume |", "|---|---|---|---|"]
        for key, default, rules in settings:
            if as_of_the_run(key) != key:
                continue
            choices = f" One of {', '.join(f'`{choice}`' for choice in rules.choices)}." if rules.choices else ""
            on_resume = "yes" if rules.changeable else ON_RESUME.get(topic_of(key), "change")
            lines.append(f"| `{key}` | `{json.dumps(default)}` | {rules.doc}{choices} | {on_resume} |")
        lines += ["", OVERRIDES, ""] if section == "tasks" else [""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
