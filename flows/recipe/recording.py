"""This module runs a recipe's steps in one flow run. Their tasks and artifacts begin with the step's name."""

import logging
import os
import signal
from functools import partial

from prefect.states import State

from conf.schema import Config
from flows.launch.flow_run import FlowRun, perform_as_flow, train_in_this_flow_run
from flows.launch.head_start import HeadStart
from flows.launch.session import start_or_resume
from flows.process.signals import Watchdog
from flows.recipe.course import GO_ON, Course
from flows.runtime.inputs import ResolvedRun
from flows.store.continuity import directory_of
from flows.ui.api import Api
from flows.ui.controls import Controls
from flows.ui.endings import collapsed
from flows.ui.tasks import Tasks, logged_to_the_run

log = logging.getLogger("rota")


def run_as_flow(course: Course, watchdog: Watchdog, api: Api) -> None:
    """Run a checked recipe from the command line, in a new flow run."""
    workflows = ", ".join(config.workflow.name for config in course.configs().values())
    # Each step keeps its own secrets out of its messages, and its errors say how to go on.
    run = FlowRun("rota-recipe", course.folder.name, workflows, course.folder, Config(), lambda: "")

    def work(controls: Controls) -> State | None:
        with logged_to_the_run(run.config):
            return run_in_this_flow_run(course, watchdog, controls, Tasks())

    perform_as_flow(run, work, api, on_deletion=partial(os.kill, os.getpid(), signal.SIGTERM))


def run_in_this_flow_run(course: Course, watchdog: Watchdog, controls: Controls, tasks: Tasks) -> State | None:
    """Run a checked recipe. Return the state Collapsed if a step has ended in a collapse."""

    def launch(step: str, config: Config) -> None:
        def train(resolved: ResolvedRun, head_start: HeadStart) -> None:
            watchdog.advise(f"Finished work is kept. {GO_ON}")
            train_in_this_flow_run(resolved, head_start, tasks, controls, step)

        start_or_resume(config, watchdog, train)

    course.run(launch)
    log.info("%s", course.summary())
    states = (collapsed(directory_of(config), config) for config in course.configs().values())
    return next(filter(None, states), None)
