"""`data.where` picks rows by their columns. With it, several tasks share the rows of one file."""

from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

from conf.errors import Refusal, suggest
from conf.schema.data import DataConfig, cell_text, wanted_cells
from stages.data.files import open_source
from stages.data.layouts import column_names, tidy_rows
from stages.data.rows import Origin, Rows, folded

ROWS_FOR_THE_COLUMNS = 200


def matches(row: dict[str, Any], wanted: dict[str, set[str]]) -> bool:
    return all(cell_text(cell(row, column)) in texts for column, texts in wanted.items())


def cell(row: dict[str, Any], column: str) -> Any:
    """Return the row's value, or None. A name matches in any case, and dots lead into nested objects."""
    if column in row:
        return row[column]
    by_name = {folded(name): value for name, value in row.items()}
    outer, _, inner = column.partition(".")
    if folded(column) not in by_name and isinstance(by_name.get(folded(outer)), dict):
        return cell(by_name[folded(outer)], inner)
    return by_name.get(folded(column))


def matching_rows(rows: Rows, where: Mapping[str, Any], origin: Origin, held_out: bool) -> Rows:
    """Yield the rows that match `where`, and the bad ones. A held-out file without its columns is taken whole."""
    if not where:
        yield from rows
        return
    wanted, first = wanted_cells(where), list(islice(rows, ROWS_FOR_THE_COLUMNS))
    sample = [row for _, row in first if isinstance(row, dict)]
    lacking = [column for column in wanted if all(cell(row, column) is None for row in sample)]
    if sample and lacking and not held_out:
        known = suggest(lacking[0], {name for row in sample for name in row})
        raise Refusal(f"{origin.name} has no column {lacking[0]!r}, which data.where names. {known}")
    for column in lacking:
        del wanted[column]
    for line, row in chain(first, rows):
        if not isinstance(row, dict) or matches(row, wanted):
            yield line, row


def require_one_task_each(
    source: Any, settings: DataConfig, wheres: Mapping[str, Mapping[str, Any]], held_out: bool
) -> None:
    """Refuse a row of a shared `source` that no task's `data.where` takes, or that several take."""
    conditions = {task: wanted_cells(where) for task, where in wheres.items()}
    columns = dict.fromkeys(column for wanted in conditions.values() for column in wanted)
    for one in source if isinstance(source, list) else [source]:
        for origin, rows in open_source(str(one), settings, column_names(settings), held_out, []):
            for line, row in matching_rows(tidy_rows(rows), settings.where, origin, held_out):
                if not isinstance(row, dict):
                    continue
                takers = [task for task, wanted in conditions.items() if matches(row, wanted)]
                if len(takers) == 1:
                    continue
                values = ", ".join(f"{column}={cell(row, column)!r:.100}" for column in columns)
                if takers:
                    raise origin.refusal(line, f"the tasks '{takers[0]}' and '{takers[1]}' both take {values}")
                fix = "Add it to some tasks.NAME.data.where, or leave such rows out by data.where"
                raise origin.refusal(line, f"no task takes a row with {values}. {fix}")
