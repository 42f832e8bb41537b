"""Compares what a run will write with the free space of the file systems that it writes to."""

import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from conf.schema import Config
from flows.plan.estimates.estimate import gib
from flows.plan.steps import ModelStep
from flows.plan.types import Plan
from flows.store.directory import RunDirectory
from flows.store.durable import nearest_folder
from stages.engines.kinds import DTYPE_BYTES
from stages.model_files.folders import config_at_hand, folder_at_hand, is_on_hub
from stages.model_files.metadata import has_weights


class Need(NamedTuple):
    folder: Path
    what: str
    size: float
    advice: str


def disk_shortfalls(config: Config, plan: Plan) -> Iterator[str]:
    """Yields a refusal's text for each file system with too little room."""
    by_file_system: dict[int, list[Need]] = defaultdict(list)
    for need in _needs(config, plan):
        if need.size > 0:
            by_file_system[nearest_folder(need.folder).stat().st_dev].append(need)
    for needs in by_file_system.values():
        folder, total = nearest_folder(needs[0].folder), sum(need.size for need in needs)
        usage = shutil.disk_usage(folder)
        if usage.total and total > usage.free:  # some network file systems report no size at all
            listed = ", ".join(f"{need.what} {gib(need.size)}" for need in needs)
            advice = ", or ".join(dict.fromkeys(need.advice for need in needs))
            yield (
                f"The run needs {gib(total)} on the disk of '{folder}', which has {gib(usage.free)} free ({listed}).\n"
                f"Free some space, or {advice}. To run it all the same: plan.require_fit=false"
            )


def _needs(config: Config, plan: Plan) -> Iterator[Need]:
    directory = RunDirectory(config.runtime.output_dir or "outputs")
    elsewhere = "set runtime.output_dir to a larger disk"
    checkpoint, export = plan.estimate.disk["checkpoint"], _export_bytes(plan)
    kept, saves = _checkpoints_kept_and_saved(config)
    # One more is written before the oldest is removed. The export comes after that, and takes its room.
    at_once = kept + 1 if saves > kept and checkpoint > export else min(kept, saves)
    stored = _bytes_in(directory.checkpoints.folder) if config.runtime.output_dir else 0
    fewer = f"{elsewhere}, or lower runtime.keep_checkpoints" if config.runtime.keep_checkpoints > 1 else elsewhere
    yield Need(directory.path, "checkpoints", at_once * checkpoint - stored, fewer)
    if at_once <= kept:
        yield Need(directory.path, "the export", export, fewer)
    if config.cluster.address:  # the others lie on each node's own disks
        return
    scratch = Path(config.runtime.scratch_dir or tempfile.gettempdir())
    yield Need(scratch, "offload files", plan.estimate.disk["offload"], "set runtime.scratch_dir to a larger disk")
    if downloads := _download_bytes(plan):
        from huggingface_hub.constants import HF_HUB_CACHE

        yield Need(Path(HF_HUB_CACHE), "downloads", downloads, "set HF_HOME to a larger disk")


def _checkpoints_kept_and_saved(config: Config) -> tuple[int, float]:
    """Returns the most checkpoints that the run keeps, and the most that it writes from start to end."""
    runtime = config.runtime
    keeps_best = runtime.keep_best and bool(runtime.eval_data_path or runtime.eval_sets)
    kept = runtime.keep_checkpoints + keeps_best
    if runtime.num_data_epochs:  # only the data can tell how many episodes there are
        return kept, math.inf
    saves = math.ceil(runtime.num_episode / runtime.save_episode_interval)
    if keeps_best and runtime.eval_episode_interval:
        saves += runtime.num_episode // runtime.eval_episode_interval
    return kept, runtime.num_episode if runtime.save_minutes else min(saves, runtime.num_episode)


def _export_bytes(plan: Plan) -> float:
    total = 0.0
    for step in plan.phases["export"]:
        if isinstance(step, ModelStep) and step.kind == "export" and step.model in plan.estimate.models:
            spec, sizes = plan.models[step.model].spec, plan.estimate.models[step.model]
            as_adapter = spec.lora_rank and spec.settings.lora.export == "adapter"
            total += sizes["trained_parameters" if as_adapter else "parameters"] * DTYPE_BYTES[spec.dtype]
    return total


def _download_bytes(plan: Plan) -> float:
    """Returns the least that the hub's cache still lacks: 16 bits a parameter, and nothing for a quantised model."""
    sizes = {}
    for name, estimate in plan.estimate.models.items():
        settings = plan.models[name].spec.settings
        if not is_on_hub(settings) or "quantization_config" in (config_at_hand(settings) or {}):
            continue
        folder = folder_at_hand(settings)
        if folder is None:
            sizes[settings.path, settings.revision] = 2 * estimate["parameters"]
        elif (folder / "config.json").is_file() and not has_weights(folder):
            sizes[settings.path, settings.revision] = max(2 * estimate["parameters"] - _bytes_in(folder), 0)
    return sum(sizes.values())


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
