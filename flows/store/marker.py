"""`run.json`, which alone makes a folder a run directory, and the check of `config.yaml` against it."""

from pathlib import Path
from typing import Any

import yaml

from conf.errors import Refusal
from flows.store import checksums

FORMAT_VERSION = 1
MARKER, SETTINGS, COPIES = "run.json", "config.yaml", "copies"
# What the first release wrote, with no checksum.
FIRST_METADATA = {"data": dict, "models": dict, "export": list, "finished": int | None}


def read_metadata(folder: Path) -> dict[str, Any]:
    try:
        metadata = checksums.parse_json(folder / MARKER)
        version = metadata.get("format")
        if type(version) is not int or version < 1:
            raise checksums.Damaged(f"its format is {version!r:.40}, not {FORMAT_VERSION}")
        if version > FORMAT_VERSION:
            raise Refusal(f"'{folder / MARKER}' has format {version}, which is newer than this Rota. Upgrade Rota.")
        checksums.verify(metadata)
        if checksums.KEY not in metadata and not _is_of_the_first_release(metadata):
            raise checksums.Damaged("it lacks what Rota writes there")
    except checksums.Damaged as damage:
        problem = f"'{folder / MARKER}' is damaged, or is not Rota's: {damage}. So this is not a run directory."
        raise Refusal(f"{problem}\n{how_to_restore(folder) or 'Choose another runtime.output_dir.'}") from None
    return metadata


def write_metadata(folder: Path, metadata: dict[str, Any]) -> None:
    for place in (folder, folder / COPIES):
        checksums.write_json(place / MARKER, {"format": FORMAT_VERSION, **metadata})


def how_to_restore(folder: Path) -> str:
    has_copy = (folder / COPIES / MARKER).is_file()
    return f"If it was one, put '{folder / COPIES / MARKER}' in the place of {MARKER}." if has_copy else ""


def settings_text(folder: Path, metadata: dict[str, Any]) -> str:
    """The marker holds the same text, so a `config.yaml` that is missing loses nothing."""
    file, written = folder / SETTINGS, metadata.get("settings")
    if written is not None and not file.exists():
        return str(written)
    try:
        text = file.read_bytes().decode(errors="replace")
    except OSError as error:
        raise Refusal(f"'{file}' cannot be read: {error.strerror}.") from error
    if written is not None and text != written:
        raise Refusal(
            f"'{file}' is not as the run wrote it: it was edited, or is damaged.\n"
            f"To change a setting, give it as an override: python -m flows.resume RUN_DIR key=value\n"
            f"Move {SETTINGS} away first, and it is written again from {MARKER}."
        )
    if checksums.KEY not in metadata and not _ends_as_written(text):
        raise Refusal(
            f"'{file}' is cut short or damaged. Restore it from a copy.\n"
            "To change a setting, do not edit it but give an override: python -m flows.resume RUN_DIR key=value"
        )
    return text


def _is_of_the_first_release(metadata: dict[str, Any]) -> bool:
    has_all = all(key in metadata and isinstance(metadata[key], kind) for key, kind in FIRST_METADATA.items())
    return has_all and bool(metadata["data"] and metadata["models"]) and "settings" not in metadata


def _ends_as_written(text: str) -> bool:
    """Without a checksum, the last setting shows that none before it was cut off."""
    try:
        return text.endswith("\n") and isinstance(yaml.safe_load(text)["profile"]["ranks"], list)
    except (yaml.YAMLError, KeyError, TypeError):
        return False
