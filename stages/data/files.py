"""This module finds the files or the hub data set of `runtime.data_path`, and reads each by the format it has."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import IO, Any

import conf
from conf.errors import Refusal, suggest
from conf.from_python import came_from_python
from conf.schema.data import DataConfig
from conf.text_files import line_ends, marked_encoding, undecodable
from stages.data.arrow import arrow_rows, check_arrow, check_batches, check_packed, check_parquet, rows_at_once
from stages.data.json_files import looks_like_json, read_json
from stages.data.rows import Origin, Rows, bounded_lines
from stages.data.tables import find_table, read_table
from stages.sandbox.harbor.tasks import holds_tasks, task_rows

BUILT_IN = Path(conf.__file__).parent / "data"
HUB_NAME = re.compile(r"(hub:(?P<forced>[^:@]+)|(?P<name>\w[\w.-]*/[\w.-]+))(:(?P<config>[^:@]+))?(@(?P<split>.+))?")
NOT_DATA = re.compile(r"(readme|licen[cs]e|notice)(\..*)?|(dataset_infos?|dataset_dict|state)\.json", re.I)
SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val|valid|validation|eval)(?![a-z])", re.I)
PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
PACKED |= {b"BZh%d1AY" % level: bz2.open for level in range(1, 10)}
PACKED_SUFFIXES = (".gz", ".bz2", ".xz")
FORMATS = {".jsonl": "json", ".json": "json", ".ndjson": "json", ".csv": "table", ".tsv": "table", ".txt": "text"}
SUFFIXES = (*FORMATS, ".parquet", ".arrow")
UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it with `zstd -d`",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"```": "in a Markdown code fence. Remove the lines of backticks, or set data.format=text",
}


def open_source(
    source: str, settings: DataConfig, names: Collection[str], held_out: bool, notes: list[str]
) -> Iterator[tuple[Origin, Rows]]:
    """Refuse a source that does not exist. Otherwise return its files, whose rows are read lazily."""
    if hub := _on_the_hub(source):
        origin, split = Origin(source, "hub data set"), hub["split"] or ("test" if held_out else "train")
        return iter([(origin, _read_hub(hub["forced"] or hub["name"], hub["config"], split, origin))])
    if os.path.isdir(source) and holds_tasks(Path(source)):
        return iter([(Origin(source, "Harbor's tasks", unit="task"), enumerate(task_rows(Path(source)), 1))])
    files = [
        (file, Origin(str(file), folder=Path() if came_from_python(file) else file.parent))
        for file in _files(source, held_out, notes)
    ]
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


def suffix_of(file: Path) -> str:
    return (Path(file.stem) if file.suffix.lower() in PACKED_SUFFIXES else file).suffix.lower()


def read_file(file: Path, settings: DataConfig, names: Collection[str], origin: Origin) -> Rows:
    """Yield the file's rows. A table's header is found by the column `names` that are looked for."""
    try:
        with file.open("rb") as stored:
            magic = stored.read(8)
        opener: Any = next((unpack for mark, unpack in PACKED.items() if magic.startswith(mark)), open)
        if opener is not open:
            check_packed(file, opener, origin)
        opened = partial(opener, file, "rb")
        with opened() as content:
            magic = content.read(32)
        for mark, what in UNREADABLE.items():
            if magic.startswith(mark) and settings.format != "text":
                raise Refusal(f"{origin.name} is {what}.")
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from _read_columns(file, opened, magic, origin)
        else:
            yield from _read_text(opened, FORMATS.get(suffix_of(file)), settings, names, origin)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise Refusal(f"{origin.name} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def _read_columns(file: Path, opened: Callable[[], IO[bytes]], magic: bytes, origin: Origin) -> Rows:
    import pyarrow
    import pyarrow.parquet

    def batches(content: IO[bytes]) -> Iterable[Any]:
        if origin.format == "Parquet":
            reader = pyarrow.parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
            return reader.iter_batches(rows_at_once(reader.metadata), use_threads=False)
        if magic.startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(content)
            return map(reader.get_batch, range(reader.num_record_batches))
        return pyarrow.ipc.open_stream(content)

    origin.format = "Parquet" if magic.startswith(b"PAR1") else "Arrow"
    try:
        with opened() as content:
            if origin.format == "Parquet":
                check_parquet(content, file.stat().st_size, origin)
            else:
                check_arrow(file, origin)
                check_batches(batches(content), file.stat().st_size, origin)
        with opened() as content:
            sliced = (batch.slice(start, 1024) for batch in batches(content) for start in range(0, len(batch), 1024))
            yield from arrow_rows(sliced, origin)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise Refusal(f"{origin.name} is a damaged {origin.format} file: {error}") from error


def _read_text(
    opened: Callable[[], IO[bytes]], by_suffix: str | None, settings: DataConfig, names: Collection[str], origin: Origin
) -> Rows:
    with opened() as content:
        encoding = marked_encoding(content.read(4)) or settings.encoding or "utf-8"
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise Refusal(f"data.encoding is '{encoding}', which is no encoding. Try utf-8 or cp1252.") from None

    if encoding == "utf-8":
        _require_text(opened, origin)

    def as_text() -> IO[str]:
        return io.TextIOWrapper(opened(), encoding)  # every kind of line end becomes LF

    try:
        with as_text() as text:
            head = text.read(2**18).removeprefix("\ufeff")
        kind = settings.format
        if kind == "auto" and (looks_like_json(head) or by_suffix == "json"):
            kind = "json"
        certain = "table" in (kind, by_suffix)
        table = find_table(head, names, certain, settings.header) if kind in ("auto", "table") else None
        if table:
            yield from read_table(as_text, table, origin)
            return
        with as_text() as text:
            yield from read_json(text, head, origin) if kind == "json" else _read_lines(text, origin)
    except UnicodeError:
        raise Refusal(
            f"{origin.name}, {_first_bad_byte(opened, encoding)}. Save the file as UTF-8, or name its data.encoding, "
            "such as cp1252 for a Western spreadsheet."
        ) from None


def _require_text(opened: Callable[[], IO[bytes]], origin: Origin) -> None:
    """Refuse a binary file. Zero bytes are valid UTF-8, but a text has few."""
    with opened() as content:
        head = content.read(2**18)
    if head.count(0) > max(len(head) // 16, 1):
        line = 1 + line_ends(head.partition(b"\0")[0].decode(errors="replace"))
        raise Refusal(
            f"{origin.at(line)}: the byte 0x00 shows that it is neither text nor Parquet. Save it as JSON Lines, "
            "CSV or Parquet. For UTF-16 with no byte-order mark, set data.encoding=utf-16-le or utf-16-be."
        )


def _first_bad_byte(opened: Callable[[], IO[bytes]], encoding: str) -> str:
    lines, decoder = 0, io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    with opened() as content:
        try:
            while block := content.read(2**20):
                lines += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return undecodable(error, encoding, lines)
        except UnicodeError:  # the codec wants a byte-order mark
            pass
    return f"line 1: it does not begin as {encoding} does"


def _read_lines(text: IO[str], origin: Origin) -> Rows:
    origin.format = "text"
    for number, line in enumerate(bounded_lines(text, origin), 1):
        if line.strip():
            yield number, line.rstrip(" \t\n")
