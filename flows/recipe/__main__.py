"""Run a recipe: several runs as one flow, such as SFT and then GRPO on its export. Run again, it goes on."""

import argparse
import signal
from pathlib import Path

from flows.launch.arguments import run_command
from flows.process.errors import printable
from flows.process.signals import stopped_by
from flows.recipe.reading import read_recipe, shipped_recipes


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.recipe", description=__doc__)
    parser.add_argument("file", metavar="FILE", help=f"a YAML file, or one of: {', '.join(shipped_recipes())}")
    meaning = "such as sft.runtime.seed=1 for one step, or runtime.seed=1 for all"
    parser.add_argument("overrides", nargs="*", metavar="[STEP.]KEY=VALUE", help=meaning)
    parser.add_argument("--plan", action="store_true", help="print where each step stands and its plan; run nothing")
    given = parser.parse_intermixed_args()
    recipe = read_recipe(given.file, given.overrides)

    from flows.recipe.course import Course  # slow to import, so a fault in the file is told first
    from flows.report.terminal import showing_progress
    from flows.ui.api import prefect_api, spare_server

    course = Course(recipe, recipe.folder or Path("outputs", recipe.name).absolute())
    if given.plan:
        print(printable(course.plans()))
        return
    with showing_progress(), stopped_by(signal.SIGINT, signal.SIGTERM) as watchdog, spare_server() as spare:
        if not course.check():
            print(printable(course.summary()))
            return
        with prefect_api(spare) as api:
            from flows.recipe.recording import run_as_flow

            run_as_flow(course, watchdog, api)


if __name__ == "__main__":
    run_command(main)
