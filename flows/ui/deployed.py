"""These are the flows behind the deployments. Their signatures and docstrings are the UI's run forms."""

import logging
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from prefect import flow
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Failed
from pydantic.json_schema import SkipJsonSchema

from conf.errors import Refusal
from conf.load import load_config, options
from conf.loading.overrides import quoted
from conf.schema import Config
from conf.secrets import scrub
from flows.launch.prepare import with_directory
from flows.launch.resuming import forked_config, resumed_config
from flows.launch.session import how_to_resume, run_training, start_or_resume, start_workers
from flows.process.errors import RunFailed, gist, printable
from flows.process.signals import Watchdog
from flows.report.terminal import headline, places
from flows.runtime.inputs import ResolvedRun
from flows.store.directory import RunDirectory
from flows.ui.artifacts import Artifacts
from flows.ui.tasks import in_prefect_task, logged_to_the_run, send_logs
from stages.rewards.functions import BUILT_IN

Experiment: Any = Literal[tuple(options("experiment"))]
Workflow: Any = Literal[tuple(options("workflow"))]
Blank: Any = Annotated[None, SkipJsonSchema()]  # with a plain None, the form asks for a type before it takes a value
RUNS_FOLDER = "~/rota-runs"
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
    overrides: list[str] = [],  # noqa: B006  (the form shows an empty list, where None would need a click more)
    runs_folder: str = RUNS_FOLDER,
    reward: str | Blank = None,
    held_out_data: str | Blank = None,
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
        output_dir: The run directory. If it holds a run, that run goes on (runtime.output_dir).
        overrides: Further settings, one key=value each, as on the command line. Give a secret as ${oc.env:NAME}.
        runs_folder: Where a run with no output_dir gets its directory, which is named after this flow run's id.
        reward: A reward model's hub name or folder, a built-in such as math, your file.py:function, or a service's URL.
        held_out_data: What to evaluate on, in the same forms as data_path (runtime.eval_data_path).
    """
    fields = {
        "+experiment": experiment,
        "workflow": workflow,
        "runtime.num_episode": episodes,
        "runtime.sample_per_episode": samples_per_episode,
        "models.policy.path": model,
        "runtime.data_path": data_path,
        "runtime.eval_data_path": held_out_data,
        "runtime.seed": seed,
        "runtime.output_dir": output_dir,
    }
    trimmed = {key: value.strip() if isinstance(value, str) else value for key, value in fields.items()}
    given = [
        f"{key}={quoted(value) if isinstance(value, str) else value}"
        for key, value in trimmed.items()
        if value not in (None, "")
    ]

    def settings() -> Config:
        config = load_config([*given, *reward_overrides(reward or ""), *_filled(overrides)])
        folder = lasting(runs_folder.strip() or RUNS_FOLDER, "~")
        config.runtime.output_dir = config.runtime.output_dir and lasting(config.runtime.output_dir, folder)
        return with_directory(config, folder, suffix=flow_run.id)  # Retry keeps the id

    return _run(settings)


@flow(name="rota-resume", persist_result=False)
def resume(run_dir: str, overrides: list[str] = []) -> Any:  # noqa: B006
    """Continues a run from the stage where it stopped, wherever it was started.

    Args:
        run_dir: The run directory, which the first lines of the run's log name.
        overrides: Settings to change, one key=value each, such as runtime.num_episode=200 or algorithm.kl_coef=0.1.
    """
    return _run(lambda: resumed_config(lasting(run_dir.strip(), RUNS_FOLDER), _filled(overrides)))


@flow(name="rota-fork", persist_result=False)
def fork(run_dir: str, new_dir: str, episode: int | Blank = None, overrides: list[str] = []) -> Any:  # noqa: B006
    """Starts a new run from a checkpoint of another, with its optimizers. Retry continues the new run.

    Args:
        run_dir: The run to begin from. It is only read.
        new_dir: The new run's directory.
        episode: The checkpoint's episode. Default: the newest.
        overrides: Settings to change, one key=value each, the data's too.
    """
    parent, child = (lasting(folder.strip(), RUNS_FOLDER) for folder in (run_dir, new_dir))
    return _run(lambda: forked_config(parent, child, episode, _filled(overrides)))


def reward_overrides(reward: str) -> list[str]:
    """Return the overrides that replace the experiment's reward, of whatever kind, with `reward`."""
    reward = reward.strip()
    if not reward:
        return []
    if reward.startswith(("http://", "https://")):
        kind = "url"
    elif reward in BUILT_IN or (":" in reward and not reward.startswith("random:") and not os.path.exists(reward)):
        kind = "function"
    else:
        kind = "path"
    cleared = [f"models.reward.{other}=null" for other in ("url", "function") if other != kind]
    return [*cleared, f"models.reward.{kind}={quoted(reward)}"]


def lasting(path: str, parent: str) -> str:
    """Return an absolute path. One in a work pool's temporary folder, which is deleted, moves to `parent`."""
    absolute, here = Path(os.path.abspath(os.path.expanduser(path))), Path.cwd()
    context = FlowRunContext.get()
    on_a_work_pool = context and context.flow_run and context.flow_run.work_pool_name
    if on_a_work_pool and Path(tempfile.gettempdir()).resolve() in here.parents and absolute.is_relative_to(here):
        return str(Path(parent).expanduser() / absolute.relative_to(here))
    return str(absolute)


def _filled(overrides: list[str]) -> list[str]:
    return [override.strip() for override in overrides if override and override.strip()]


def _run(settings: Callable[[], Config]) -> Any:
    config = Config()
    try:
        config = settings()
        with logged_to_the_run(config), _watched() as watchdog:
            path = start_or_resume(config, watchdog, _train)
            log.info("%s", "\n".join(places(RunDirectory(path))))
        return None
    except (Refusal, RunFailed) as error:
        with logged_to_the_run(config):
            log.error("%s", error)
        send_logs()  # whoever sees the state finds the traceback too
        return Failed(message=printable(scrub(gist(error), config)))


def _train(resolved: ResolvedRun) -> None:
    with ExitStack() as slots:
        try:
            workers = slots.enter_context(start_workers(resolved))
            run_training(resolved, workers, in_prefect_task, [Artifacts(resolved)], slots.close)
        except TerminationSignal:
            log.warning("Stopped. %s", how_to_resume(resolved))
            slots.close()
            send_logs()  # Prefect is about to end the process without it
            raise
    log.info("Finished: %s", headline(resolved.directory.metrics.read()[-1]))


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
