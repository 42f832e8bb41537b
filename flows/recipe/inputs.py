"""This module takes a checksum of each input of a step. An input counts by its content, wherever it lies."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.from_python import CODE_KEY
from conf.keys import is_url, leaves, look_up, with_settings
from conf.schema import Config
from conf.schema.data import DataConfig
from conf.schema.lm_eval import benchmark_task
from conf.secrets import public_settings, without_variables
from conf.tasks import each_task, held_out_paths
from flows.launch.benchmarks import load_benchmarks
from flows.report.model_card import CARD
from flows.store.code import Shipment, code_references
from flows.store.continuity import directory_of, identity_of
from flows.store.deciding import SOURCE, deciding_settings
from flows.store.directory import RunDirectory
from stages.chat.loading import template_text
from stages.data.files import open_source
from stages.data.images import ImageReader, RowWithImages
from stages.data.layouts import column_names, tidy_rows
from stages.data.lengths import token_models
from stages.model_files.metadata import ADAPTER_CONFIG, read_json, side_files
from stages.worker.record_format import digest

SCRIPTS = (".py", ".js", ".mjs", ".ts", ".sh")
Inputs = dict[str, str]  # a checksum by the name of each input


def inputs_of(config: Config, upstream: Iterable[RunDirectory]) -> Inputs:
    """Return the inputs of a step, which may name the exports of the finished runs `upstream`."""
    exports = {str(directory.export): _export(directory) for directory in upstream}
    public = without_variables(public_settings(config))  # a key that is rotated changes no input
    inputs = {
        key: checksum_of(_content(key, value, look_up(public, key), exports))
        for key, value in deciding_settings(config).items()
    }
    inputs |= _benchmarks(config) | _images(config)
    return inputs | {f"the file {name}": checksum for name, checksum in sorted(_code(config))}


def changed(before: Inputs, now: Inputs) -> list[str]:
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]


def _content(key: str, value: Any, public: Any, exports: Mapping[str, Any]) -> Any:
    if SOURCE.fullmatch(key):
        held_out = not key.endswith(".data_path")
        return [[place, _data(str(source), held_out)] for place, source in leaves(value) if source]
    if key.startswith("models.") and key.endswith(".path"):
        return exports.get(value) or _model(value)
    if key.endswith("data.chat_template"):
        return template_text(value)
    if CODE_KEY.fullmatch(key) and not is_url(value):
        return [os.path.basename(reference) for _, reference in leaves(value)]
    return [public, *(files for export, files in exports.items() if export in str(value))]


def _export(directory: RunDirectory) -> dict[str, Any]:
    """Return the checksums of an export's files. Its card says how the model was made, and is no part of the model."""
    return {name: checksum for name, checksum in (directory.metadata().export_files or {}).items() if name != CARD}


def _model(path: str) -> Any:
    folder = Path(path)
    if not folder.is_dir():
        return path
    content = [identity_of(path), {str(name): digest(folder / name) for name in side_files(folder)}]
    if (folder / ADAPTER_CONFIG).is_file():
        adapter = read_json(folder / ADAPTER_CONFIG)
        base = str(adapter.pop("base_model_name_or_path", ""))
        content += [adapter, identity_of(base)]
    return content


def _data(source: str, held_out: bool) -> list[str | None]:
    """Return a checksum of each file. A data set on the hub counts by its name."""
    if benchmark_task(source) is not None:  # `_benchmarks` has its content
        return []
    origins = (origin for origin, _ in open_source(source, DataConfig(), (), held_out, []))
    return [digest(Path(origin.name)) if os.path.isfile(origin.name) else origin.name for origin in origins]


def _images(config: Config) -> Inputs:
    """Return a checksum of the images that the data's files name, since a file stays the same when they change."""
    sources = {
        (str(source), held_out, alone.data.image_key): None
        for alone in each_task(config).values()
        for held_out, paths in ((False, alone.runtime.data_path), (True, held_out_paths(alone)))
        for _, source in leaves(paths)
        if source and benchmark_task(source) is None
    }
    digests = [digest for source in sources for digest in _image_digests(*source, config.runtime.scratch_dir)]
    return {"the data's images": checksum_of(digests)} if digests else {}


def _image_digests(source: str, held_out: bool, image_key: str | None, scratch_dir: str | None) -> Iterator[str]:
    settings = DataConfig(image_key=image_key)
    reader = ImageReader(settings, scratch_dir)
    for origin, rows in open_source(source, settings, column_names(settings), held_out, []):
        if os.path.isfile(origin.name):
            with suppress(Refusal):  # the step's own launch says what is wrong with its data
                for _, row in reader.read(tidy_rows(rows), origin):
                    yield from sorted(image.digest for image in row.images) if isinstance(row, RowWithImages) else ()


def _benchmarks(config: Config) -> Inputs:
    """Return the fingerprint of each task of lm-eval, since only lm-eval knows which files a task reads."""
    if not config.runtime.benchmarks:
        return {}
    on_any_day = with_settings(config, {"data.template_time": config.data.template_time or "2000-01-01"})
    loaded = load_benchmarks(on_any_day, token_models(config)[0], held_out_paths(config))
    return {f"the task of {phase}": one.questions.fingerprint for phase, one in loaded.items()}


def _code(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the name and the checksum of each file that a run copies with the user's code, and of MCP's scripts."""
    shipment = Shipment(config, directory_of(config))
    files = {file for reference in code_references(config).values() for file in shipment.files_of(reference)}
    for server in (server for rollout in config.rollouts for server in rollout.mcp_servers.values()):
        if isinstance(server, dict) and "command" in server:
            words = [str(word) for _, word in leaves([server["command"], server.get("args") or []])]
            files |= {Path(server["cwd"], word) for word in words if word.endswith(SCRIPTS)}
    for name in {file.name for file in files}:
        yield name, checksum_of(sorted(digest(file) or "" for file in files if file.name == name))


def checksum_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
