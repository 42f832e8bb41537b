"""These observers send metrics to TensorBoard and to Weights & Biases."""

import importlib.util
import os
import secrets
import time
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import public_settings
from flows.report.observer import Observer
from flows.store.directory import RunDirectory


def trackers(config: Config, directory: RunDirectory) -> list[Observer]:
    chosen: list[Observer] = [TensorBoard(directory)] if config.report.tensorboard else []
    return [*chosen, WeightsAndBiases(config, directory)] if config.report.wandb_project else chosen


def check_trackers(config: Config) -> None:
    if config.report.wandb_project and not importlib.util.find_spec("wandb"):
        raise Refusal("report.wandb_project is set, but wandb is not installed. Run: pip install wandb")


class TensorBoard(Observer):
    def __init__(self, directory: RunDirectory) -> None:
        self._folder = directory.path / "tensorboard"
        self._writer: Any = None

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if not self._writer:
            self._writer = EventFileWriter(str(self._folder))
            # Readers drop what was written for this step and later ones, as before a rollback.
            start = SessionLog(status=SessionLog.START)
            self._writer.add_event(Event(wall_time=time.time(), step=metrics["episode"], session_log=start))
        values = [Summary.Value(tag=name, simple_value=value) for name, value in _scalars(metrics).items()]
        self._writer.add_event(Event(wall_time=time.time(), step=metrics["episode"], summary=Summary(value=values)))
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class WeightsAndBiases(Observer):
    """`WeightsAndBiases` logs to one W&B run, which a resume continues."""

    def __init__(self, config: Config, directory: RunDirectory) -> None:
        self._config, self._directory = config, directory
        self._run: Any = None
        self._tried = False
        self._exit_code = 0

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        if not self._tried:
            self._tried = True
            self._run = self._start()
        if self._run:
            # W&B drops a step that is not above its last, as after a rollback. So the curves' axis is `episode`.
            step = max(metrics["episode"], self._run.step)
            self._run.log({**_scalars(metrics), "episode": metrics["episode"]}, step=step, commit=True)

    def failed(self) -> None:
        self._exit_code = 1

    def close(self) -> None:
        if self._run:
            self._run.finish(self._exit_code)

    def _start(self) -> Any:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        run_id = self._directory.metadata().wandb_id or secrets.token_hex(8)
        self._directory.record_metadata(wandb_id=run_id)
        run = wandb.init(
            project=self._config.report.wandb_project,
            name=self._directory.path.name,
            id=run_id,
            resume="allow",
            dir=self._directory.path,
            config=public_settings(self._config),
            # Its metadata would hold the command line, which may hold a secret.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, login_timeout=30),
        )
        run.define_metric("*", step_metric="episode")
        return run


def _scalars(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float) and name != "episode"}
