"""These are the flows behind the deployments. Their signatures and docstrings are the UI's run forms."""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Annotated, Any, Literal

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.exceptions import Abort, Pause, TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Completed
from pydantic.json_schema import SkipJsonSchema

from conf.errors import Refusal
from conf.load import load_config, options
from conf.schema import Config
from flows.launch.flow_run import train_in_this_flow_run
from flows.launch.head_start import HeadStart
from flows.launch.resuming import forked_config, resumed_config
from flows.launch.session import start_or_resume
from flows.process.errors import Halted, RunFailed
from flows.process.signals import Watchdog
from flows.recipe.course import Course
from flows.recipe.reading import read_recipe
from flows.recipe.recording import run_in_this_flow_run
from flows.report.terminal import headline, places
from flows.runtime.inputs import ResolvedRun
from flows.store.continuity import ForkPoint
from flows.store.directory import RunDirectory
from flows.ui.controls import DELETED, Controls, Repeated, arrange_to_go_on
from flows.ui.endings import collapsed, failed_by
from flows.ui.folders import RunsFolder, safe_name
from flows.ui.form import filled, overrides_from, required, reward_fields
from flows.ui.tasks import Tasks, logged_to_the_run, send_logs

Experiment: Any = Literal[tuple(options("experiment"))]
Workflow: Any = Literal[tuple(options("workflow"))]
OnCollapse: Any = Literal["notify", "stop", "rollback"]
Blank: Any = Annotated[None, SkipJsonSchema()]  # with a plain None, the form asks for a type before it takes a value
Boxes: Any = list[str | Blank] | Blank
log = logging.getLogger("rota")


@flow(name="rota", persist_result=False)
def train(
    experiment: Experiment = "tiny",
    episodes: int | Blank = None,
    samples_per_episode: int | Blank = None,
    model: str | Blank = None,
    data_path: str | Blank = None,
    seed: int | Blank = None,
    workflow: Workflow | Blank = None,
    output_dir: str | Blank = None,
    overrides: Boxes = [],  # noqa: B006  (the form shows an empty list, where None would need a click more)
    runs_folder: str | Blank = None,
    reward: str | Blank = None,
    held_out_data: str | Blank = None,
    on_collapse: OnCollapse | Blank = None,
) -> Any:
    """Trains an experiment. Retry continues a failed run from the stage where it stopped.

    Args:
        experiment: The shipped settings to start from. A field that is left empty keeps the experiment's value.
        episodes: Rounds of generation and training (runtime.num_episode).
        samples_per_episode: Samples, not prompts, in a round (runtime.sample_per_episode).
        model: A hub name or a folder to train (models.policy.path).
        data_path: A file, folder or hub data set (runtime.data_path).
        seed: Seeds the data's order, sampling and new heads (runtime.seed).
        workflow: Another algorithm than the experiment's.
        output_dir: The run directory, in place of one that is named after the run. If it holds a run, that goes on.
        overrides: Further settings, as on the command line: one key=value a line. Give a secret as ${oc.env:NAME}.
        runs_folder: Where the run's directory is made, and where relative paths in this form start.
        reward: A reward model's hub name or folder, a built-in such as math, your file.py:function, or a service's URL.
        held_out_data: What to evaluate on, in the same forms as data_path (runtime.eval_data_path).
        on_collapse: If the learning collapses: notify and go on, stop, or rollback to before it (health.on_collapse).
    """
    fields = {
        "workflow": workflow,
        "runtime.num_episode": episodes,
        "runtime.sample_per_episode": samples_per_episode,
        "models.policy.path": model,
        "runtime.data_path": data_path,
        "runtime.eval_data_path": held_out_data,
        "runtime.seed": seed,
        "runtime.output_dir": output_dir,
        "health.on_collapse": on_collapse,
    }

    def settings(stack: ExitStack) -> Config:
        runs, (cleared, reward_field) = RunsFolder(filled(runs_folder)), reward_fields(reward)
        given = [runs.anchored(override) for override in overrides_from(fields | reward_field, overrides)]
        config = load_config([f"+experiment={experiment}", *cleared, *given])
        if not config.runtime.output_dir:
            is_named = any(override.lstrip("+").startswith("runtime.exp_name=") for override in given)
            name = config.runtime.exp_name if is_named else flow_run.name
            config.runtime.output_dir = str(stack.enter_context(runs.directory_for(name, flow_run.id)))
        return config

    return _run(settings)


@flow(name="rota-resume", persist_result=False)
def resume(
    run_dir: str | Blank,
    overrides: Boxes = [],  # noqa: B006
    episodes: int | Blank = None,
    on_collapse: OnCollapse | Blank = None,
) -> Any:
    """Continues a run from the stage where it stopped, wherever it was started.

    Args:
        run_dir: The run directory: its name in the runs folder, or the path that the first lines of its log give.
        overrides: Settings to change, one key=value a line, such as algorithm.kl_coef=0.1.
        episodes: The episode to end with. A finished run needs a higher one than it has (runtime.num_episode).
        on_collapse: If the learning collapses: notify and go on, stop, or rollback to before it (health.on_collapse).
    """

    def settings(_: ExitStack) -> Config:
        directory = _directory("run_dir", run_dir, "the directory of the run to continue")
        return resumed_config(directory, _changes(episodes, on_collapse, overrides))

    return _run(settings)


@flow(name="rota-fork", persist_result=False)
def fork(
    run_dir: str | Blank,
    new_dir: str | Blank,
    episode: int | Blank = None,
    overrides: Boxes = [],  # noqa: B006
    episodes: int | Blank = None,
    on_collapse: OnCollapse | Blank = None,
) -> Any:
    """Starts a new run from an episode of another, with its optimizers. Retry continues the new run.

    Args:
        run_dir: The run to begin from: its name in the runs folder, or its path. It is only read.
        new_dir: The new run's directory: a name for it in the runs folder, or a path.
        episode: The episode to begin after. Default: that of the newest checkpoint.
        overrides: Settings to change, one key=value a line, the data's too.
        episodes: The episode to end with, counting the parent's too. Default: as the parent (runtime.num_episode).
        on_collapse: If the learning collapses: notify and go on, stop, or rollback to before it (health.on_collapse).
    """

    def settings(_: ExitStack) -> Config:
        parent = _directory("run_dir", run_dir, "the directory of the run to begin from")
        child = _directory("new_dir", new_dir, "a name for the new run's directory")
        changes = _changes(episodes, on_collapse, overrides)
        config = forked_config(parent, child, episode, changes)
        ends_by_its_data = config.runtime.num_data_epochs and changes  # then `train` checks, once that is read
        if not (ends_by_its_data or RunDirectory(child).has_work):
            _require_an_episode(ForkPoint.find(parent, episode), config.runtime.num_episode)
        return config

    return _run(settings)


@flow(name="rota-recipe", persist_result=False)
def recipe(
    file: str | Blank = "calculator",
    overrides: Boxes = [],  # noqa: B006
    output_dir: str | Blank = None,
) -> Any:
    """Runs the steps of a recipe. Run again or retried, it goes on, and redoes only the steps whose inputs changed.

    Args:
        file: A shipped recipe's name, or a YAML file: its name in the runs folder, or its path.
        overrides: Settings, one a line: STEP.key=value for one step, and key=value for all steps.
        output_dir: The folder of the steps' run directories. Default: one in the runs folder, named after the recipe.
    """

    def work(_: Config, watchdog: Watchdog, controls: Controls) -> State | None:
        runs = RunsFolder()
        name = runs.file(required("file", file, "a recipe's name or file"))
        given = overrides_from({"runtime.output_dir": output_dir}, overrides, steps=list(read_recipe(name).steps))
        read = read_recipe(name, given, runs.anchored)
        course = Course(read, read.folder or runs.path / safe_name(read.name))
        if not course.check():
            return Completed(name="Skipped", message=f"Each step in {course.folder} is already finished.")
        return run_in_this_flow_run(course, watchdog, controls, Tasks.of_this_flow_run())

    return _run(lambda _: Config(), work)  # each step keeps its own secrets out of its messages


def _directory(field: str, typed: str | None, meaning: str) -> str:
    return RunsFolder().run_directory(field, required(field, typed, meaning))


def _changes(episodes: int | None, on_collapse: str | None, overrides: Boxes) -> list[str]:
    fields = {"runtime.num_episode": episodes, "health.on_collapse": on_collapse}
    return [RunsFolder().anchored(override) for override in overrides_from(fields, overrides)]


def _require_an_episode(start: ForkPoint, last: int) -> None:
    first = start.checkpoint.episode
    if last <= first:
        raise Refusal(
            f"The fork would train nothing: it begins after episode {first}, and ends with episode {last}. "
            f"Give the field episodes more than {first}, or give the field episode an earlier one."
        )


def _train_or_skip(config: Config, watchdog: Watchdog, controls: Controls) -> State | None:
    has_trained, tasks = False, Tasks.of_this_flow_run()

    def train(resolved: ResolvedRun, head_start: HeadStart) -> None:  # a fork may call it first to replay its parent
        nonlocal has_trained
        has_trained = True
        if resolved.fork:
            _require_an_episode(resolved.fork, resolved.last_episode)
        train_in_this_flow_run(resolved, head_start, tasks, controls)

    directory = RunDirectory(start_or_resume(config, watchdog, train))
    if has_trained:
        log.info("Finished: %s", headline(directory.metrics.read()[-1]))
    log.info("%s", "\n".join(places(directory)))
    state = collapsed(directory, config)
    if state is None and not has_trained:
        advice = " To go on, give the field episodes a higher number." if config.workflow.stages else ""
        return Completed(name="Skipped", message=f"The run in {directory.path} is already finished.{advice}")
    return state


def _run(
    settings: Callable[[ExitStack], Config], work: Callable[[Config, Watchdog, Controls], State | None] = _train_or_skip
) -> State | None:
    config = Config()
    # SIGTERM also ends a download, and the watchdog holds it to a deadline.
    controls = Controls(on_deletion=partial(os.kill, os.getpid(), signal.SIGTERM))
    try:
        with ExitStack() as stack:
            config = settings(stack)
            with logged_to_the_run(config), _watched() as watchdog, Repeated(controls.check):
                return work(config, watchdog, controls)
    except (Refusal, RunFailed) as error:
        with logged_to_the_run(config):
            log.error("%s", error)
        send_logs()  # whoever sees the state finds the traceback too
        return failed_by(error, config)
    except TerminationSignal:
        if controls.is_deleted:
            raise Abort(DELETED) from None  # Prefect would try to give a state to the run that is gone
        raise
    except (Pause, Halted) as error:
        if isinstance(error, Halted) and not controls.is_paused:
            raise
        raise Pause(state=arrange_to_go_on()) from None


@contextmanager
def _watched() -> Iterator[Watchdog]:
    """Give SIGTERM a deadline. Prefect's own handler stays, since only it can tell a Cancel from a crash."""
    watchdog = Watchdog([signal.SIGTERM])
    try:
        yield watchdog
    except TerminationSignal:
        watchdog.advise("")  # and it goes on watching, while Prefect ends the process
        raise
    except BaseException:
        watchdog.close()
        raise
    watchdog.close()
