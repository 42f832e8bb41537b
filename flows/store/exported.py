"""`export/`. The marker lists the files that the run wrote there, and any other is the user's."""

import json
import logging
import os
import re
from pathlib import Path

from jinja2 import Environment, TemplateSyntaxError
from safetensors import SafetensorError, safe_open

from flows.store import checksums, durable
from flows.store.directory import RunDirectory

CONFIGS = ("config.json", "adapter_config.json")
# What a loader would take for a part of the new model, if an export with no list had left it.
MODEL_FILE = re.compile(r"(adapter_)?(config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)")
log = logging.getLogger("rota")


def replace_export(directory: RunDirectory, temporary: Path) -> None:
    """`CONFIGS` are removed first and moved in last, so that half of an export is never taken for a model."""
    export = directory.export
    names = [str(file.relative_to(temporary)) for file in temporary.rglob("*") if file.is_file()]
    for name in names:
        durable.sync(temporary / name)
    new, old = checksums.digests(temporary, names), directory.metadata().get("export_files", {})
    in_the_way = {*old, *new, *(file.name for file, _ in durable.named(export, MODEL_FILE))}
    present = [name for name in in_the_way if os.path.lexists(export / name)]
    for name, found in checksums.digests(export, sorted(present, key=lambda name: name not in CONFIGS)).items():
        if found and found in (old.get(name), new.get(name)):
            (export / name).unlink()
        else:
            kept = directory.supersede(export / name)
            log.warning("export/%s is not known to be what the run wrote. It is kept as %s.", name, kept)
    directory.record_metadata(export_files=new)
    durable.move_into(temporary, export, last=CONFIGS)


def export_damage(directory: RunDirectory) -> str:
    """Empty if there is none."""
    export, written = directory.export, directory.metadata().get("export_files")
    if written is None:
        return _visible_damage(export)
    found = checksums.digests(export, written)
    return next((f"{export / name} is missing or has changed" for name in written if found[name] != written[name]), "")


def _visible_damage(export: Path) -> str:
    """The first release kept no list, so this goes by what a model's folder must hold."""
    needed = {"config": CONFIGS, "weights": ("*.safetensors",), "tokenizer_config.json": ("tokenizer_config.json",)}
    needed["tokenizer"] = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.*")
    for what, patterns in needed.items():
        if not any(next(export.glob(pattern), None) for pattern in patterns):
            return f"{export} lacks its {what}"
    for file in sorted(export.iterdir()):
        try:
            _try_to_read(file)
        except (OSError, ValueError, KeyError, SafetensorError, TemplateSyntaxError):
            return f"{file} is damaged"
    return ""


def _try_to_read(file: Path) -> None:
    if file.suffix == ".safetensors":
        safe_open(file, "numpy")
    elif file.name.endswith(".index.json"):
        for shard in set(json.loads(file.read_bytes())["weight_map"].values()):
            file.with_name(shard).stat()
    elif file.suffix == ".json":
        json.loads(file.read_bytes())
    elif file.suffix == ".jinja":
        text = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", file.read_text(encoding="utf-8"))
        if not text or "\0" in text:
            raise ValueError("it is empty, or holds zeros")
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(text)
