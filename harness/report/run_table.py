"""The runs under a folder, as rows to filter and sort."""

import operator
import re
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.config.record import as_setting, flattened, load_yaml
from harness.errors import UserError, nearest
from harness.io.run_folder import RunFolder, RunRecord
from harness.io.sweep_folder import find_runs
from harness.report.page.run_data import Problems
from harness.report.ranking import quality_of
from harness.terminal import shown_path

Row = dict[str, Any]

COLUMNS = ("folder", "status", "started", "age", "step", "metric", "quality")
_CONDITION = re.compile(r"([^=!<>]+)(=|!=|<=|>=|<|>)(.*)", re.DOTALL)
_ORDER: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OF_AN_ATTEMPT = ("resume", "repeat", "data.template_date", "model.revision")  # a resume writes them in


def read_runs(folder: Path, problems: Problems) -> list[Row]:
    """Oldest first. A run that cannot be read has the status `damaged`, and `problems` says why."""
    rows = []
    for run in find_runs(folder):
        unknown: Row = {**dict.fromkeys(COLUMNS), "folder": shown_path(run.path), "status": "damaged", "config": {}}
        rows.append(unknown | problems.read(run.run_json, lambda run=run: _row(run), {}))  # type: ignore[misc]
    return sorted(rows, key=lambda row: row["started"] or "")


def matching(rows: list[Row], condition: str) -> list[Row]:
    """`condition` is as in `optim.lr<1e-3`, or `status=failed,killed` for any of several values."""
    if not (match := _CONDITION.fullmatch(condition)):
        raise UserError(f"--where {condition} is not a condition. Write KEY=VALUE, or use !=, <, <=, > or >=.")
    key, sign, text = (part.strip() for part in match.groups())
    check_key(rows, key)
    if sign in _ORDER:
        if not _is_number(limit := _parsed(text)):
            raise UserError(f"--where {condition} compares with {text}, which is not a number.")
        return [row for row in rows if _is_number(value := value_of(row, key)) and _ORDER[sign](value, limit)]
    wanted = [each for part in (text, *text.split(",")) for each in (part, _parsed(part))]
    return [row for row in rows if (value_of(row, key) in wanted) == (sign == "=")]


def in_order(rows: list[Row], key: str, *, reverse: bool) -> list[Row]:
    """Lowest first, but by `quality` the best of each metric first. Runs without a value come last."""
    check_key(rows, key)

    def place(row: Row) -> tuple[str, float]:
        value = value_of(row, key)
        if key == "quality":
            return row["metric"], -value if row["higher_is_better"] else value
        if _is_number(value):
            return "", value
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), as_setting(value)), 0

    known = [row for row in rows if value_of(row, key) is not None]
    return sorted(known, key=place, reverse=reverse) + [row for row in rows if value_of(row, key) is None]


def differing_keys(rows: list[Row]) -> list[str]:
    """A key that only some runs have, as each loss has its own, counts if it differs among those.

    Keys that only repeat what earlier ones tell, as the defaults that come with a loss do, are last.
    """
    values: dict[str, set[str]] = {}
    for row in rows:
        for key, value in row["config"].items():
            values.setdefault(key, set()).add(as_setting(value))
    keys = [key for key, own in values.items() if len(own) > 1 and key not in _OF_AN_ATTEMPT]
    keys = [key for key in keys if not (key == "loss._target_" and "loss.name" in keys)]
    distinguishing, labels = list[str](), [tuple[str, ...]()] * len(rows)
    for key in keys:
        finer = [(*label, as_setting(row["config"].get(key))) for label, row in zip(labels, rows, strict=True)]
        if len(set(finer)) > len(set(labels)):
            distinguishing, labels = [*distinguishing, key], finer
    return list(dict.fromkeys([*distinguishing, *keys]))


def value_of(row: Row, key: str) -> Any:
    return row[key] if key in COLUMNS else row["config"].get("loss.name" if key == "loss" else key)


def _row(run: RunFolder) -> Row:
    if not run.config.exists():  # it ended as it started
        return {"status": run.read_metadata()["status"]}
    record = RunRecord.open(run.path)
    quality = quality_of(record)
    return {
        "status": record.status,
        "started": record.metadata["started"],
        "age": round((datetime.now(UTC) - record.started).total_seconds()),
        "step": run.last_metrics().get("step"),
        "metric": quality["metric"],
        "quality": quality["value"],
        "higher_is_better": quality["higher_is_better"],
        "config": flattened(record.settings),
    }


def check_key(rows: list[Row], key: str) -> None:
    known = {*COLUMNS, "loss", *(each for row in rows for each in row["config"])}
    if rows and key not in known:
        raise UserError(f"No run has the key {key}. Did you mean {nearest(key, sorted(known))}?")


def _parsed(text: str) -> Any:
    """As a number, a boolean, null or a list, if it is one."""
    return load_yaml(text) if re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false|null|\[[\w.,\s/-]*\]", text) else text


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
