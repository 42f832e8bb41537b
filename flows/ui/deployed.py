"""The flows behind the deployments. Their signatures and docstrings are the UI's run forms."""

import logging
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Failed
from pydantic.json_schema import SkipJsonSchema

from conf.errors import Refusal
from conf.load import load_config, options
from conf.overrides import quoted
from conf.schema import Config
from flows.episode import run_on_prefect
from flows.errors import RunFailed, gist
from flows.prepare import choose_directory, is_finished
from flows.report.terminal import headline
from flows.resume import resumed_config
from flows.session import accepted, conduct, staffed
from flows.ui.artifacts import Artifacts
from flows.ui.logs import logged_to_the_run

Experiment: Any = Literal[tuple(options("experiment"))]
Workflow: Any = Literal[tuple(options("workflow"))]
Blank: Any = Annotated[None, SkipJsonSchema()]  # with a plain None, the form asks for a type before it takes a value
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
    runs_folder: str = "~/rota-runs",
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
    """
    fields = {
        "+experiment": experiment,
        "workflow": workflow,
        "runtime.num_episode": episodes,
        "runtime.sample_per_episode": samples_per_episode,
        "models.policy.path": model,
        "runtime.data_path": data_path,
        "runtime.seed": seed,
        "runtime.output_dir": output_dir,
    }
    given = [
        f"{key}={quoted(value) if isinstance(value, str) else value}"
        for key, value in fields.items()
        if value not in (None, "")
    ]

    def settings() -> Config:
        config = load_config([*given, *filter(None, overrides)])
        choose_directory(config, os.path.expanduser(runs_folder), suffix=flow_run.id)  # Retry keeps the id
        return config

    return _run(settings)


@flow(name="rota-resume", persist_result=False)
def resume(run_dir: str, overrides: list[str] = []) -> Any:  # noqa: B006
    """Continues a run from the stage where it stopped, wherever it was started.

    Args:
        run_dir: The run directory, which the first lines of the run's log name.
        overrides: Settings to change, one key=value each, such as runtime.num_episode=200.
    """
    return _run(lambda: resumed_config(run_dir, list(filter(None, overrides))))


def _run(settings: Callable[[], Config]) -> Any:
    try:
        config = settings()
        with logged_to_the_run(config):
            if is_finished(config):
                log.info("The run in %s is already finished.", config.runtime.output_dir)
                return None
            with accepted(config) as prepared, staffed(prepared) as crew:
                log.info("Run directory: %s", prepared.directory.path)
                conduct(prepared, crew, run_on_prefect, [Artifacts(prepared)])
                log.info("Finished: %s", headline(prepared.directory.metrics.read()[-1]))
                return None
    except (Refusal, RunFailed) as error:
        with logged_to_the_run(Config()):
            log.error("%s", error)
        return Failed(message=gist(error))
