"""Turns steps' records into W&B's rows: `log.every`, tables, pages and pictures."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from harness.engine.observer import StepRecord, TableRows
from harness.redaction import redact

log = logging.getLogger(__name__)

Timed = tuple[StepRecord, float]  # with its wall-clock time
_COUNTERS = ("train/empty_steps", "train/skipped_steps", "data/epoch")  # of the whole run, so the last value counts


class RowAverager:
    """Joins steps into a row every `every` steps, and at each evaluation. A number is its mean over those steps."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._held: list[Timed] = []

    def rows(self, records: Iterable[Timed]) -> Iterator[Timed]:
        for record, made_at in records:
            self._held.append((record, made_at))
            if record.step % self._every == 0 or any(name.startswith("eval/") for name in record.numbers):
                yield from self.flush()

    def flush(self) -> Iterator[Timed]:
        held, self._held = self._held, []
        if len(held) < 2:
            yield from held
            return
        row, values = StepRecord(step=held[-1][0].step), defaultdict[str, list[Any]](list)
        for record, _ in held:
            row.include(record, "")
            for name, value in record.numbers.items():
                values[name] += [value] * (value is not None and math.isfinite(value))  # not a skipped step's
        row.numbers |= {name: sum(own) / len(own) for name, own in values.items() if own and name not in _COUNTERS}
        yield row, held[-1][1]


def media_of(record: StepRecord, *, pictures: bool = False) -> dict[str, Any]:
    import wandb

    media: dict[str, Any] = {name: _table(name, rows) for name, rows in redact(record.tables).items() if rows}
    media |= {name: wandb.Html(str(page), inject=False) for name, page in record.pages.items()}
    return media | {name: wandb.Image(pixels) for name, pixels in record.pictures.items() if pictures}


def _table(name: str, rows: TableRows) -> Any:
    import wandb

    if len(rows) > (limit := wandb.Table.MAX_ROWS):
        log.warning("W&B gets the first %d of the %d rows of %s. The run's media/ has all.", limit, len(rows), name)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    data = [[row.get(column) for column in columns] for row in rows[:limit]]
    # By default, a column with both numbers and text raises.
    return wandb.Table(columns=list(map(str, columns)), data=data, allow_mixed_types=True)
