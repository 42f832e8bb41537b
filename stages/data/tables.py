"""This module reads CSV and TSV. Every cell stays text, so `007` and `1,000` are not changed."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any, NamedTuple

from conf.errors import Refusal
from stages.chat import parsed_literal
from stages.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Origin, Rows, bounded_lines, folded, nests_too_deep

SEPARATORS = ("\t", ",", ";", "|")
ONE_COLUMN = "\x1f"  # a separator that text does not hold
NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*([eE][-+]?\d+)?\s*")
MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
OBJECT_COLUMNS = ("reward_model", "extra_info", "metadata")


class UnpairedQuotes(Refusal):
    """A table does not quote its cells as CSV does."""


class Table(NamedTuple):
    separator: str
    start: int  # the records above the header, or above the first row where there is none
    header: bool
    quoted: bool = True
    padded: bool = False  # a space follows each separator

    def records(self, lines: Iterable[str], strict: bool = False) -> Any:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=self.padded, strict=strict)


class Header(NamedTuple):
    known: int  # how many of this candidate header's cells are known column names, up to 2
    start: int
    cells: list[str]
    separator: str


def find_table(head: str, names: Collection[str], certain: bool, header: bool | None) -> Table | None:
    """Return the table that a file starts with. Unless `certain`, prose with commas is not taken for a table."""
    declared = re.match(r'"?sep=(.)"?[,;\t]*\n', head, re.I)
    separators, first = ((declared[1],), 1) if declared else (SEPARATORS, 0)
    samples = {one: _sample(head, one, first) for one in (*separators, ONE_COLUMN)}
    headers = [
        Header(min(sum(folded(cell) in names for cell in cells), 2), start, cells, separator)
        for separator, sample in samples.items()
        for start, cells in _header_rows(sample, names, certain)
        if (len(cells) > 1 or separator == ONE_COLUMN) and (certain or declared or _heads_a_table(sample, start))
    ]
    if headers and header is not False:
        best = max(headers, key=lambda one: (one.known, -one.start, _filled(one.cells)))
        wider = [one for one in headers if _filled(one.cells) > 1 and not any(samples[one.separator][one.start - 1])]
        if _filled(best.cells) == 1 and wider:  # a title that happens to be a column's name
            best = wider[0]
        padded = len(best.cells) > 1 and all(cell[:1] in " " for cell in best.cells[1:])
        return Table(best.separator, best.start, True, padded=padded)
    for separator in separators if certain or declared else ("\t",):
        sample = samples[separator]
        widths = Counter(len(cells) for cells in sample if _filled(cells))
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        indented = not any(cells[0].strip() for cells in sample if len(cells) > 1)
        if width > 1 and count >= widths.total() * (0.6 if certain else 0.9) and (certain or not indented):
            start = next(at for at, cells in enumerate(sample) if len(cells) == width and _filled(cells))
            holds_data = any(NUMBER.fullmatch(cell) or len(cell.split()) > 4 for cell in sample[start])
            named = not holds_data if header is None else header
            return Table(separator, start if named else first, named)
    return Table(ONE_COLUMN, first, header is not False) if certain else None


def read_table(opened: Callable[[], IO[str]], table: Table, origin: Origin) -> Rows:
    origin.format = "TSV" if table.separator == "\t" else "CSV"
    if table.separator in ("\t", ONE_COLUMN) and not _quotes_are_paired(opened, table, origin):
        table = table._replace(quoted=False)
        origin.notes.append(f"{origin.name} does not quote its cells as CSV does, so its quotation marks are text.")
    with opened() as text:
        records = _numbered(text, table, origin)
        above = [line for line, cells in islice(records, table.start) if _filled(cells) and cells[0][:4] != "sep="]
        if above:
            origin.notes.append(f"{origin.name}: {len(above)} line(s) above the header were taken for a title.")
        names: list[str] = []
        for line, cells in records:
            if not _filled(cells):
                continue
            if not names:
                names = _names(cells, origin, line) if table.header else [str(at + 1) for at in range(len(cells))]
                if table.header:
                    continue
            if len(cells) > len(names) and _filled(cells[len(names) :]):
                cause = f"it has {len(cells)} cells for {len(names)} columns; put quotes around a cell that holds"
                yield line, BadRow(f"{cause} {table.separator!r}")
            elif table.header and [cell.strip() for cell in cells] == names:
                origin.notes.append(f"{origin.at(line)} repeats the header, and was left out.")
            else:
                yield line, {name: cell_value(name, cell) for name, cell in zip(names, cells, strict=False)}


def _sample(head: str, separator: str, first: int) -> list[list[str]]:
    """Return the first 50 records, with those before `first` left empty."""
    return [[]] * first + list(islice(Table(separator, 0, False).records(io.StringIO(head)), first, 50))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _header_rows(sample: list[list[str]], names: Collection[str], certain: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that name a known column, and have above them only what is narrower or set apart."""
    for at, cells in enumerate(sample[:30]):
        if any(folded(cell) in names for cell in cells):
            width = _filled(cells)
            several = sum(folded(cell) in names for cell in cells) > 1
            apart = at > 0 and not _filled(sample[at - 1]) and (width > 1 or at < 4)
            one_column = certain and at < 4 and all(len(row) < 2 for row in sample[: at + 1])
            if several or apart or one_column or all(_filled(row) < width for row in sample[:at]):
                yield at, cells
                if width > 1:
                    return


def _heads_a_table(sample: list[list[str]], at: int) -> bool:
    """Return whether the row is a header, and not a sentence that has a column's name between its commas."""
    header, rows = sample[at], [cells for cells in sample[at + 1 :] if _filled(cells)]
    if len(header) == 1:
        return not any(map(_filled, sample[:at]))
    is_prose = any(cell.startswith(" ") for cell in header[1:]) and any(len(cell.split()) > 1 for cell in header)
    is_sentence = header[-1].rstrip().endswith((".", "?", "!"))
    as_wide = sum(len(cells) == len(header) for cells in rows)
    return bool(rows) and as_wide >= 0.6 * len(rows) and not (is_prose or is_sentence)


def _quotes_are_paired(opened: Callable[[], IO[str]], table: Table, origin: Origin) -> bool:
    with opened() as text, suppress(UnpairedQuotes):
        for _ in _numbered(text, table, origin):
            pass
        return True
    return False


def _numbered(text: IO[str], table: Table, origin: Origin) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with its first line. One of many lines is not read beyond the limit."""
    line, characters = 1, 0

    def lines() -> Iterator[str]:
        nonlocal characters
        for one in bounded_lines(text, origin):
            characters += len(one)
            if characters > MAX_ROW_CHARACTERS:
                literal = ". If its quotation marks are text, save the file as JSON Lines"
                raise origin.refusal(line, TOO_LARGE + literal)
            yield one

    reader = table.records(lines(), strict=True)
    try:
        for cells in reader:
            yield line, cells
            line, characters = reader.line_num + 1, 0
    except csv.Error:
        unpaired = 'a quoted cell does not end where it should. A " within one is written ""'
        raise UnpairedQuotes(f"{origin.at(line)}: {unpaired}.") from None


def _names(cells: list[str], origin: Origin, line: int) -> list[str]:
    while not cells[-1].strip():
        cells = cells[:-1]
    names = [cell.strip() or str(at) for at, cell in enumerate(cells, 1)]
    name, count = Counter(map(folded, names)).most_common(1)[0]
    if count > 1:
        raise origin.refusal(line, f"{count} columns are named {name!r}. Rename one, or set data.header=false")
    return names


def cell_value(name: str, cell: str) -> Any:
    """Parse a cell that holds messages or an object of verl or slime, as JSON or as the literal that pandas writes."""
    if cell.startswith(("[", "{")) and (MESSAGES.match(cell) or folded(name) in OBJECT_COLUMNS):
        value = parsed_literal(cell.replace("}\n {", "}, {"))  # NumPy prints an array with no commas
        if not (isinstance(value, str) or nests_too_deep(value)):
            return value
    return cell
