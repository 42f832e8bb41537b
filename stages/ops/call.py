"""`call_stage` hands a stage its columns under the op's own names, and checks what the stage returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conf.secrets import scrub
from stages.batch import Batch, Ragged
from stages.images.spans import IMAGE_SPANS
from stages.ops.registry import find_op
from stages.processes.failures import LONGEST_ERROR, shortened
from stages.stage import Binding, Context

LONGEST_WARNING = 2 * LONGEST_ERROR  # characters. A warning may quote an error


@dataclass(frozen=True)
class Outcome:
    batch: Batch  # the columns that it wrote, under the workflow's names
    metrics: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)


def call_stage(stage: Binding, batch: Batch, context: Context[object]) -> Outcome:
    # Of a run's sets of data, only those with images have `image_spans`.
    present = {own: column for own, column in stage.reads.items() if column in batch or own != IMAGE_SPANS}
    given = Batch({own: batch[column] for own, column in present.items()})
    context.recomputes_logprobs = stage.recomputes_logprobs
    written = find_op(stage.op)(given, context, **stage.args) or {}
    if not isinstance(written, Mapping) or set(written) != set(stage.writes):
        got = sorted(written) if isinstance(written, Mapping) else type(written).__name__
        raise ValueError(f"{stage.op} must return a dict with the columns {sorted(stage.writes)}; it gave {got}")
    columns = {stage.writes[own]: _as_column(values) for own, values in written.items()}
    for name, column in columns.items():
        if len(column) != len(batch):
            raise ValueError(f"{stage.op} wrote {len(column)} rows of '{name}' for a batch of {len(batch)}")
    warnings = [shortened(scrub(warning, context.config), LONGEST_WARNING) for warning in context.warnings]
    return Outcome(Batch(columns), context.metrics, warnings, context.state)


def _as_column(values: Any) -> Any:
    """Turn a tensor into an array, and a list with an array for each row into a `Ragged`."""
    if hasattr(values, "detach"):
        return values.detach().cpu().numpy()
    if isinstance(values, list | tuple) and values and all(isinstance(row, np.ndarray) for row in values):
        return Ragged.from_rows(values, np.result_type(*{row.dtype for row in values}))
    return values
