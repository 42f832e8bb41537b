"""This module finds the files or the hub data set that an entry of `runtime.data_path` names."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from pathlib import Path

import conf
from conf.errors import Refusal, suggest
from conf.schema.data import DataConfig
from stages.data.arrow import arrow_rows
from stages.data.files import PACKED_SUFFIXES, SUFFIXES, read_file, suffix_of
from stages.data.rows import Origin, Rows

BUILT_IN = Path(conf.__file__).parent / "data"
HUB_NAME = re.compile(r"(hub:(?P<forced>[^:@]+)|(?P<name>\w[\w.-]*/[\w.-]+))(:(?P<config>[^:@]+))?(@(?P<split>.+))?")
NOT_DATA = re.compile(r"(readme|licen[cs]e|notice)(\..*)?|(dataset_infos?|dataset_dict|state)\.json", re.I)
SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val|valid|validation|eval)(?![a-z])", re.I)


def open_source(
    source: str, settings: DataConfig, names: Collection[str], held_out: bool, notes: list[str]
) -> Iterator[tuple[Origin, Rows]]:
    """Refuse a source that does not exist. Otherwise return its files, whose rows are read lazily."""
    if hub := _on_the_hub(source):
        origin, split = Origin(source, "hub data set"), hub["split"] or ("test" if held_out else "train")
        return iter([(origin, _read_hub(hub["forced"] or hub["name"], hub["config"], split, origin))])
    files = [(file, Origin(str(file))) for file in _files(source, held_out, notes)]
    return ((origin, read_file(file, settings, names, origin)) for file, origin in files)


def check_source(given: object) -> None:
    """Refuse a file or folder that is not here. The hub is not asked."""
    sources = given if isinstance(given, list) else filter(None, [given])
    for source in sources:
        open_source(str(source), DataConfig(), (), False, [])


def is_at_hand(given: object, may_download: bool) -> bool:
    """Return whether a setting names data, and each of its sources is here or may be taken from the hub."""
    sources = [str(source) for source in (given if isinstance(given, list) else [given]) if source]
    try:
        check_source(sources)
    except Refusal:
        return False
    return bool(sources) and (may_download or not any(map(_on_the_hub, sources)))


def _on_the_hub(source: str) -> re.Match[str] | None:
    hub = HUB_NAME.fullmatch(source)
    return hub if hub and (hub["forced"] or not _seems_local(hub["name"])) else None


def _seems_local(name: str) -> bool:
    return os.path.isdir(name.partition("/")[0]) or name.lower().endswith((*SUFFIXES, *PACKED_SUFFIXES, ".xlsx"))


def _files(source: str, held_out: bool, notes: list[str]) -> list[Path]:
    if source.startswith("builtin:"):
        known, name = {file.stem: file for file in BUILT_IN.glob("*.jsonl")}, source.removeprefix("builtin:")
        if name not in known:
            raise Refusal(f"There is no built-in data '{name}'. {suggest(name, known)}")
        return [known[name]]
    if os.path.isdir(source):
        return _in_folder(Path(source), held_out, notes)
    if os.path.isfile(source):
        return [Path(source)]
    if os.path.exists(source):
        raise Refusal(f"'{source}' is a pipe or a device, which a resumed run could not read again. Save it to a file.")
    if matches := [Path(match) for match in glob.glob(source, recursive=True) if os.path.isfile(match)]:
        return sorted(matches)
    if "://" in source:
        raise Refusal(f"'{source}' is an address. Copy or mount the data, and name the file.")
    folder, name = os.path.split(source)
    close = get_close_matches(name, glob.glob("*", root_dir=folder or "."), n=1)
    hint = f"Did you mean '{os.path.join(folder, close[0])}'?" if close else "A hub data set is `hub:OWNER/NAME`."
    raise Refusal(f"There is no such file or folder: '{source}'. {hint}")


def _in_folder(folder: Path, held_out: bool, notes: list[str]) -> list[Path]:
    """Return a folder's data files. If their names show splits, take only the training or the held-out ones."""
    found = sorted(Path(name) for name in glob.glob("**", root_dir=folder, recursive=True) if (folder / name).is_file())
    found = [file for file in found if not NOT_DATA.fullmatch(file.name)]
    files = [file for file in found if suffix_of(file) in SUFFIXES]
    if not files:
        raise Refusal(f"The folder '{folder}' has no data files ({', '.join(SUFFIXES)}). Name others by a glob.")
    splits = {file: [name.lower() for name in SPLIT.findall(str(file))] for file in files}
    others = [file for file in files if splits[file] and "train" not in splits[file]]
    if others and any("train" in names for names in splits.values()):
        files = others if held_out else [file for file in files if file not in others]
    if left := sorted(set(found) - set(files)):
        listed = ", ".join(map(str, left[:5])) + (", ..." if len(left) > 5 else "")
        notes.append(f"{folder}: left out {len(left)} file(s) of another split or kind: {listed}. A glob takes any.")
    return [folder / file for file in files]


def _read_hub(name: str, config: str | None, split: str, origin: Origin) -> Rows:
    import datasets

    try:
        table = datasets.load_dataset(name, config, split=split).with_format("arrow")
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise Refusal(
            f"There is no such file or folder as '{name}', and the hub did not give its split '{split}' "
            f"({type(error).__name__}: {cause}).\nWrite OWNER/NAME:CONFIG@SPLIT. A gated data set needs HF_TOKEN."
        ) from error
    yield from arrow_rows((batch for part in table.iter(1024) for batch in part.to_batches()), origin)
