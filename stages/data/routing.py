"""`data.where` picks rows by their columns. With it, several tasks share the rows of one file."""

import json
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

from conf.errors import Refusal, suggest
from conf.keys import leaves
from conf.schema.data import DataConfig
from stages.data.files import open_source
from stages.data.layouts import column_names, tidy_rows
from stages.data.rows import Origin, Rows, folded

ROWS_FOR_THE_COLUMNS = 200


class Condition:
    """A `Condition` is a `data.where`. Values are compared as text, since a table's cells have no types."""

    def __init__(self, where: Mapping[str, Any]) -> None:
        self.wanted: dict[str, set[str]] = {}  # by column, with dots for nested keys
        for path, value in leaves(dict(where)):
            column = ".".join(part for part in path if isinstance(part, str))
            self.wanted.setdefault(column, set()).add(_as_text(value))

    def holds_for(self, row: dict[str, Any]) -> bool:
        return all(_as_text(cell(row, column)) in values for column, values in self.wanted.items())


def cell(row: dict[str, Any], column: str) -> Any:
    """Return the row's value, or None. A name matches in any case, and dots lead into nested objects."""
    if column in row:
        return row[column]
    by_name = {folded(name): value for name, value in row.items()}
    outer, _, inner = column.partition(".")
    if folded(column) not in by_name and isinstance(by_name.get(folded(outer)), dict):
        return cell(by_name[folded(outer)], inner)
    return by_name.get(folded(column))


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # a spreadsheet writes 3 as 3.0
        value = int(value)
    text = value.strip() if isinstance(value, str) else json.dumps(value, default=str)
    return text.lower() if text.lower() in ("true", "false") else text


def matching_rows(rows: Rows, where: Mapping[str, Any], origin: Origin, held_out: bool) -> Rows:
    """Yield the rows that match `where`, and the bad ones. A held-out file without its columns is taken whole."""
    if not where:
        yield from rows
        return
    condition, first = Condition(where), list(islice(rows, ROWS_FOR_THE_COLUMNS))
    sample = [row for _, row in first if isinstance(row, dict)]
    lacking = [column for column in condition.wanted if all(cell(row, column) is None for row in sample)]
    if sample and lacking and not held_out:
        known = suggest(lacking[0], {name for row in sample for name in row})
        raise Refusal(f"{origin.name} has no column {lacking[0]!r}, which data.where names. {known}")
    for column in lacking:
        del condition.wanted[column]
    for line, row in chain(first, rows):
        if not isinstance(row, dict) or condition.holds_for(row):
            yield line, row


def require_one_task_each(
    source: Any, settings: DataConfig, wheres: Mapping[str, Mapping[str, Any]], held_out: bool
) -> None:
    """Refuse a row of a shared `source` that no task's `data.where` takes, or that several take."""
    conditions = {task: Condition(where) for task, where in wheres.items()}
    columns = dict.fromkeys(column for condition in conditions.values() for column in condition.wanted)
    for one in source if isinstance(source, list) else [source]:
        for origin, rows in open_source(str(one), settings, column_names(settings), held_out, []):
            for line, row in matching_rows(tidy_rows(rows), settings.where, origin, held_out):
                if not isinstance(row, dict):
                    continue
                takers = [task for task, condition in conditions.items() if condition.holds_for(row)]
                if len(takers) == 1:
                    continue
                values = ", ".join(f"{column}={cell(row, column)!r:.100}" for column in columns)
                if takers:
                    raise origin.refusal(line, f"the tasks '{takers[0]}' and '{takers[1]}' both take {values}")
                fix = "Add it to some tasks.NAME.data.where, or leave such rows out by data.where"
                raise origin.refusal(line, f"no task takes a row with {values}. {fix}")
