"""This module runs `--multirun`: it checks every point, runs them in turn, and says how to compare them."""

import logging
import shlex
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from conf.errors import Refusal
from conf.keys import with_settings
from conf.schema import Config
from conf.schema.optimizer import OptimizerConfig
from conf.secrets import scrub
from conf.sweep import SweepPoint
from flows.cluster.connect import adopt_ray_address
from flows.health.findings import standing_collapse
from flows.launch.checks import check_run
from flows.launch.layout import choose_layout, with_layout
from flows.launch.pinning import with_pins
from flows.launch.prepare import is_finished, with_directory
from flows.launch.resolve import checked_pins, inherit, plan_that_fits
from flows.launch.row_lengths import without_assumed_lengths
from flows.launch.run_data import load_run_data
from flows.plan.hardware import embedded_hardware, plan_for
from flows.process.errors import RunFailed, printable
from flows.report.terminal import activity, headline, showing_progress
from flows.store.continuity import StoredRun, directory_of
from flows.store.directory import RunDirectory

log = logging.getLogger("rota")


def run_sweep(points: list[SweepPoint], run: Callable[[Config], None]) -> None:
    """Run every point. One that fails does not stop the others, but a signal does."""
    _give_directories(points)
    with showing_progress():
        log.info("Checking the sweep's %d runs.", len(points))
        data_read: set[str] = set()
        for point in points:
            activity.update(f"checking {point.name}")
            _check(point, data_read)
    failed = []
    for number, point in enumerate(points, 1):
        _say(point, f"\nRun {number} of {len(points)}: {' '.join(point.swept)}")
        try:
            run(point.config)
        except (RunFailed, Refusal) as error:
            failed.append(point)
            _say(point, str(error))
    print()
    for point in points:
        directory = directory_of(point.config)
        outcome = headline(directory.metrics.read()[-1]) if point not in failed else "failed"
        if collapse := standing_collapse(directory):
            outcome += f"  collapsed ({collapse.sign})"
        _say(point, f"{' '.join(point.swept) or point.name}: {outcome}")
    paths = [shlex.quote(str(directory_of(point.config).path)) for point in points if point not in failed]
    if len(paths) > 1:
        print("To compare:", printable(f"python -m flows.report {' '.join(paths)}"), sep="\n")
    if failed:
        raise RunFailed(
            f"{len(failed)} of {len(points)} runs failed. The same command with the same "
            f"runtime.output_dir ({directory_of(failed[0].config).path.parent}) goes on with them."
        )


def _give_directories(points: list[SweepPoint]) -> None:
    """Give each point a folder inside `runtime.output_dir`, unless that differs for each already."""
    given = [point.config.runtime.output_dir for point in points]
    if len(points) > 1 and all(given) and len(set(given)) == len(points):
        return
    shared = {"runtime.exp_name": f"{points[0].config.runtime.exp_name}-sweep", "runtime.output_dir": None}
    default = directory_of(with_directory(with_settings(points[0].config, shared))).path
    for point, folder in zip(points, given, strict=True):
        if folder and RunDirectory(folder).exists:
            raise Refusal(f"'{folder}' is a run directory. Give the sweep another runtime.output_dir for its runs.")
        point.config.runtime.output_dir = str(Path(folder or default, point.name))


def _check(point: SweepPoint, data_read: set[str]) -> None:
    """Refuse what a launch would, short of fetching weights or joining a cluster. No run directory is made."""
    config = deepcopy(point.config)
    adopt_ray_address(config.cluster)
    level = log.level
    log.setLevel(logging.ERROR)  # each run gives its own notices when it starts
    try:
        if is_finished(config):
            return
        stored = StoredRun.find(config)
        given = inherit(config, stored)
        if given.cluster.address and given.plan.search:
            return  # it has no plan until the cluster is joined
        config = with_layout(given, choose_layout(given, embedded_hardware(given), stored))
        plan = plan_for(config) if config.cluster.address else plan_that_fits(config, embedded_hardware(config))
        config = with_pins(config, checked_pins(config, given, plan, stored))
        plan = plan_for(config)
        check_run(without_assumed_lengths(config), plan, weights="as_stored")
        if (reading := _what_decides_the_data(config)) not in data_read:
            load_run_data(config, plan)
            data_read.add(reading)
    except Refusal as refusal:
        raise Refusal(scrub(f"At {' '.join(point.swept) or point.name}: {refusal}", config)) from None
    finally:
        log.setLevel(level)


def _what_decides_the_data(config: Config) -> str:
    """Return a key for the data, so that a sweep of learning rates or seeds reads it once."""
    models = {name: replace(model, optimizer=OptimizerConfig()) for name, model in config.models.items()}
    runtime = replace(config.runtime, seed=0, output_dir=None)
    data = replace(config.data, template_time=None)
    return repr((data, config.sampling, config.tasks, config.workflow, models, runtime))


def _say(point: SweepPoint, text: str) -> None:
    print(printable(scrub(text, point.config)), flush=True)
