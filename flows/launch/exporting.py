"""This module exports a checkpoint of a run. The run's directory is only read, so the run may be going on."""

import logging
import os
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.errors import Refusal, suggest
from conf.load import reload_config
from conf.loading.overrides import parse_override
from conf.redaction import REDACTED
from conf.schema import AlgorithmConfig, Config
from conf.schema.model import PARALLEL_SIZES
from conf.secrets import without_variables
from flows.launch.pinning import pin_revision
from flows.plan.compiler.compile import stage_graphs
from flows.plan.compiler.models import resolve_models
from flows.plan.types import Hardware
from flows.store import durable
from flows.store.code import with_stored_objects
from flows.store.continuity import identity_of
from flows.store.directory import CONFIGS, RunDirectory
from stages.chat.loading import template_text
from stages.engines.base import ModelSpec
from stages.model_files.folders import is_on_hub

MOVED_STAGE = re.compile(r"workflow\.(stages|eval)\.\w+\.op")
LEFTOVER = re.compile(r"export\.\d{19}\.partial")
log = logging.getLogger("rota")


def export_run(
    run_dir: str,
    out_dir: str,
    episode: int | str | None = None,
    model: str | None = None,
    overrides: Sequence[str] = (),
) -> int:
    """Export the checkpoint to `out_dir`, and return its episode."""
    directory, target = RunDirectory(run_dir), Path(out_dir).expanduser().absolute()
    directory.require_marker()
    checkpoint = directory.checkpoints.find(episode)
    _require_empty(target)
    config = _settings(directory, overrides)
    spec = _trainer(directory, config, model or config.workflow.export)
    _require_an_effect(overrides, spec)
    source = directory.checkpoints.path(checkpoint.episode)
    files = {name: entry for name, entry in checkpoint.files.items() if name.startswith(f"{spec.name}/")}
    if damage := directory.checkpoints.damage(replace(checkpoint, files=files)):
        raise Refusal(f"'{source}' is damaged: {damage}. Export another one.")

    from stages.backends.training.export import export_checkpoint  # torch, after all that can refuse

    temporary = target / f"export.{time.time_ns()}.partial"
    log.info("Exporting '%s' from %s.", spec.name, source)
    try:
        durable.make_folder(temporary)
        export_checkpoint(spec, config, source / spec.name, temporary)
        for file in temporary.rglob("*"):
            durable.sync(file)
        durable.move_into(temporary, target, last=CONFIGS)
    except OSError as error:
        if not directory.checkpoints.has(checkpoint.episode) or str(error.filename).startswith(str(source)):
            raise Refusal(f"'{source}' was removed while it was read. Export a newer checkpoint.") from error
        raise Refusal(f"'{target}' cannot be written: {error}.") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    return checkpoint.episode


def _require_empty(target: Path) -> None:
    if os.path.lexists(target) and not target.is_dir():
        raise Refusal(f"'{target}' is a file. Name a new or empty folder.")
    names = sorted(os.listdir(target)) if target.is_dir() else []
    if taken := [name for name in names if not LEFTOVER.fullmatch(name) and not name.startswith(".")]:
        raise Refusal(f"'{target}' already holds {taken[0]}, and nothing is overwritten. Name a new or empty folder.")
    for name in filter(LEFTOVER.fullmatch, names):  # of an export that was killed
        shutil.rmtree(target / name, ignore_errors=True)


def _settings(directory: RunDirectory, overrides: Sequence[str]) -> Config:
    # An export needs no service's key, so a variable may be unset.
    config = reload_config(without_variables(directory.settings(), read_those_set=True), overrides)
    if REDACTED in str(config.data.template_args):
        raise Refusal("data.template_args holds a secret, which was not stored. Export the variable that it names.")
    config.workflow = with_stored_objects(Config(config.workflow), directory).workflow  # it says what each model is
    config.algorithm = replace(config.algorithm, loss=AlgorithmConfig.loss, loss_args={})  # its file may be gone
    config.data.chat_template = directory.metadata().pinned.chat_template or template_text(config.data.chat_template)
    return config


def _trainer(directory: RunDirectory, config: Config, name: str | None) -> ModelSpec:
    """Return the trainer on one rank of the device that the run had, which decides an automatic dtype."""
    if not directory.has_plan():
        raise Refusal(f"'{directory.path / 'plan.json'}' cannot be read. Resuming the run writes it again.")
    hardware = Hardware.from_json(directory.plan()["hardware"])
    stages = [node.stage for node in stage_graphs(config, hardware)["train"].values()]
    trainers = {name: spec for name, spec in resolve_models(stages, config, hardware).items() if spec.trains}
    name = config.workflow.sync.get(name, name) if name else next(iter(trainers))
    if name not in trainers:
        raise Refusal(f"The run trains no model '{name}'. {suggest(name, trainers)}")
    spec, metadata = trainers[name], directory.metadata()
    path, began_with = str(spec.settings.path), metadata.models.get(name)
    if began_with not in (None, identity_of(path)):
        problem = "holds other weights than the run began with" if os.path.exists(path) else "is not where it was"
        raise Refusal(f"'{path}' {problem}, and the export needs that model's files. Add models.{name}.path=FOLDER.")
    if is_on_hub(spec.settings):
        spec.settings.revision = pin_revision(spec, metadata.pinned)["commit"]
    one_rank: dict[str, Any] = dict.fromkeys(PARALLEL_SIZES, 1)
    return replace(spec, settings=replace(spec.settings, **one_rank))


def _require_an_effect(overrides: Sequence[str], spec: ModelSpec) -> None:
    settings = ["dtype", "path", "trust_remote_code", *(["lora.export"] if spec.lora_rank else [])]
    keys = [*(f"models.{spec.name}.{setting}" for setting in settings), "runtime.bucket_mb"]
    for override in map(parse_override, overrides):
        if override.key not in keys and not MOVED_STAGE.fullmatch(override.key):
            raise Refusal(f"{override.key} has no effect on the export of '{spec.name}'. It takes {', '.join(keys)}.")
