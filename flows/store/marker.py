"""`run.json`, which alone makes a folder a run directory, and the check of `config.yaml` against it."""

from pathlib import Path

from conf.errors import Refusal
from flows.store import checksums, durable
from flows.store.metadata import FORMAT_VERSION, Metadata
from flows.store.upgrade import upgrade_metadata

MARKER, SETTINGS, COPIES = "run.json", "config.yaml", "copies"


def read_metadata(folder: Path) -> Metadata:
    try:
        content = checksums.parse_json(folder / MARKER)
        version = content.get("format")
        if type(version) is not int or version < 1:
            raise checksums.Damaged(f"its format is {version!r:.40}, not {FORMAT_VERSION}")
        if version > FORMAT_VERSION:
            raise Refusal(f"'{folder / MARKER}' has format {version}, which is newer than this Rota. Upgrade Rota.")
        checksums.verify(content)
        return upgrade_metadata(content, folder / SETTINGS)
    except checksums.Damaged as damage:
        problem = f"'{folder / MARKER}' is damaged, or is not Rota's: {damage}. So this is not a run directory."
        raise Refusal(f"{problem}\n{how_to_restore(folder) or 'Choose another runtime.output_dir.'}") from None


def write_metadata(folder: Path, metadata: Metadata) -> None:
    for place in (folder, folder / COPIES):
        checksums.write_json(place / MARKER, durable.finite(metadata.as_json()))


def how_to_restore(folder: Path) -> str:
    has_copy = (folder / COPIES / MARKER).is_file()
    return f"If it was one, put '{folder / COPIES / MARKER}' in the place of {MARKER}." if has_copy else ""


def settings_text(folder: Path, metadata: Metadata) -> str:
    """The marker holds the same text, so a `config.yaml` that is missing loses nothing."""
    file, written = folder / SETTINGS, metadata.settings
    if written is not None and not file.exists():
        return written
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
    if written is None:
        raise Refusal(
            f"'{file}' is cut short or damaged. Restore it from a copy.\n"
            "To change a setting, do not edit it but give an override: python -m flows.resume RUN_DIR key=value"
        )
    return text
