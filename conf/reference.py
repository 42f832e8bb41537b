"""Writes the table of all settings from the schema: `python -m conf.reference > docs/settings.md`."""

import json
from itertools import groupby

from conf.schema import Config, ModelConfig
from conf.schema.setting import walk
from conf.schema.workflow import StageConfig

INTRODUCTION = """# Settings

Every setting, with its default. [Configuration](configuration.md) says how to give them. A resumed run may change
those that are marked. This page is made from `conf/schema/` by `python -m conf.reference`.
"""


def reference() -> str:
    config = Config(models={"NAME": ModelConfig()})
    config.workflow.stages["NAME"] = StageConfig()
    lines = [INTRODUCTION]
    for section, settings in groupby(walk(config), key=lambda setting: setting[0].split(".")[0]):
        lines += [f"## {section}", "", "| Setting | Default | Meaning | On resume |", "|---|---|---|---|"]
        for key, default, rules in settings:
            choices = f" One of {', '.join(f'`{choice}`' for choice in rules.choices)}." if rules.choices else ""
            on_resume = "yes" if rules.changeable else ""
            lines.append(f"| `{key}` | `{json.dumps(default)}` | {rules.doc}{choices} | {on_resume} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
