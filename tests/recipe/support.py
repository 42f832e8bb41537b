"""Recipes that run in this process, with no Ray or Prefect."""

import yaml

from flows.recipe.course import Course
from flows.recipe.reading import read_recipe
from tests.support.in_process import run_config

SHORT = {"experiment": "tiny", "runtime.num_episode": 2, "runtime.eval_data_path": None, "report.tensorboard": False}
SFT = "${steps.sft.export}"


def write(folder, steps, **others):
    file = folder / "plan.yaml"
    file.write_text(yaml.safe_dump({**others, "steps": steps}, sort_keys=False))
    return file


def course_of(file, *overrides):
    return Course(read_recipe(str(file), overrides), file.parent / "runs")


def run_recipe(file, *overrides, hooks=None):
    """Return the steps that were launched. `hooks` has a `before_step` for some of them."""
    course, launched = course_of(file, *overrides), []

    def launch(step, config):
        launched.append(step)
        run_config(config, **({"before_step": hooks[step]} if step in (hooks or {}) else {}))

    if course.check():
        course.run(launch)
    return launched


def stamps(folder):
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in folder.resolve().rglob("*")}
