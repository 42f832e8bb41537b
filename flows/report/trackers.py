"""These observers send metrics and findings to TensorBoard and to Weights & Biases."""

import importlib.util
import os
import secrets
import textwrap
import time
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import public_settings
from flows.health.findings import Finding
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
        self._is_in_session = False

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=name, simple_value=value) for name, value in _scalars(metrics).items()]
        self._add(metrics["episode"], values, first_new=metrics["episode"])

    def noticed(self, finding: Finding) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
        from tensorboard.util.tensor_util import make_tensor_proto

        # The text plugin renders Markdown, in which indented lines stay text.
        text = make_tensor_proto(textwrap.indent("\n".join(_in_words(finding).splitlines()), "    ", bool))
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        value = Summary.Value(tag=f"health/{finding.sign}", tensor=text, metadata=metadata)
        self._add(finding.episode, [value], first_new=finding.episode + 1)

    def went_back(self, episode: int) -> None:
        self._is_in_session = False

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _add(self, episode: int, values: list[Any], first_new: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = self._writer or EventFileWriter(str(self._folder))
        if not self._is_in_session:
            # Readers drop what was written for this step and later ones, as before a rollback.
            start, self._is_in_session = SessionLog(status=SessionLog.START), True
            self._writer.add_event(Event(wall_time=time.time(), step=first_new, session_log=start))
        self._writer.add_event(Event(wall_time=time.time(), step=episode, summary=Summary(value=values)))
        self._writer.flush()


class WeightsAndBiases(Observer):
    """`WeightsAndBiases` logs to one W&B run, which a resume continues."""

    def __init__(self, config: Config, directory: RunDirectory) -> None:
        self._config, self._directory = config, directory
        self._run: Any = None
        self._tried = False
        self._exit_code = 0

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        if self._has_started():
            # W&B drops a step that is not above its last, as after a rollback. So the curves' axis is `episode`.
            step = max(metrics["episode"], self._run.step)
            self._run.log({**_scalars(metrics), "episode": metrics["episode"]}, step=step, commit=True)

    def noticed(self, finding: Finding) -> None:
        if self._has_started():
            self._run.summary[f"health/{finding.sign}"] = _in_words(finding)
            level = "ERROR" if finding.severity == "collapse" else "WARN"
            self._run.alert(f"{finding.severity}: {finding.sign}", finding.describe(), level, wait_duration=0)

    def failed(self) -> None:
        self._exit_code = 1

    def close(self) -> None:
        if self._run:
            self._run.finish(self._exit_code)

    def _has_started(self) -> bool:
        if not self._tried:
            self._tried = True
            self._run = self._start()
        return bool(self._run)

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


def _in_words(finding: Finding) -> str:
    return "\n".join([finding.describe(), *(f"{name}: {text}" for name, text in (finding.sample or {}).items())])


def _scalars(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float) and name != "episode"}
