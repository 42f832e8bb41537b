"""`export/`. The marker lists the files that the run wrote there, and any other is the user's."""

import logging
import os
import re
from pathlib import Path

from flows.store import checksums, durable
from flows.store.directory import RunDirectory
from flows.store.upgrade import unlisted_export_damage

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
    new, old = checksums.digests(temporary, names), directory.metadata().export_files or {}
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
    export, written = directory.export, directory.metadata().export_files
    if written is None:
        return unlisted_export_damage(export, CONFIGS)
    found = checksums.digests(export, written)
    return next((f"{export / name} is missing or has changed" for name in written if found[name] != written[name]), "")
