"""List the runs under a folder, with their status, age and quality, and the settings in which they differ."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.cli import options as shared
from harness.config.record import as_setting
from harness.errors import UserError, listed, plural
from harness.terminal import say, show, show_json

if TYPE_CHECKING:
    from harness.report.run_table import Row

FORMAT_VERSION = 1
_MAX_SETTINGS = 8  # in the printed table
_AGES = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def main(arguments: list[str]) -> None:
    parser = shared.parser("runs", __doc__)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=Path("outputs"), metavar="FOLDER", help="default: outputs")
    where = "such as status=finished, loss=sft,dpo or 'optim.lr<1e-3'; may be repeated"
    add("--where", action="append", default=[], metavar="CONDITION", help=where)
    add("--sort", metavar="KEY", help="a column or a config key; quality puts the best first (default: started)")
    add("--reverse", action="store_true", help="the opposite order")
    add("--show", action="append", default=[], metavar="KEY", help="a further config key; may be repeated")
    add("--csv", type=Path, metavar="FILE", help="also write the table there, with every setting that differs")
    shared.add_json(parser)
    options = parser.parse_intermixed_args(arguments)
    if not (folder := options.folder.expanduser()).is_dir():
        raise UserError(f"{folder} is not a folder. Name one that has runs under it.")

    from harness.report import run_table
    from harness.report.page.run_data import Problems

    found = run_table.read_runs(folder, problems := Problems())
    for key in options.show:
        run_table.check_key(found, key)
    rows = run_table.in_order(found, options.sort or "started", reverse=options.reverse)
    for condition in options.where:
        kept = {row["folder"] for row in run_table.matching(found, condition)}
        rows = [row for row in rows if row["folder"] in kept]
    keys = list(dict.fromkeys([*options.show, *run_table.differing_keys(rows)]))
    for problem in dict.fromkeys(problems.found):
        say(f"Warning: {problem}")
    if options.csv:
        _write(options.csv.expanduser(), rows, keys)
    if options.json:
        runs = [{name: row[name] for name in run_table.COLUMNS} | {"settings": _settings(row, keys)} for row in rows]
        show_json({"version": FORMAT_VERSION, "runs": runs})
    elif rows:
        show(*_as_text(rows, keys))
    else:
        show(f"None of the {plural(len(found), 'run')} matches." if found else f"There is no run under {folder}.")


def _settings(row: "Row", keys: list[str]) -> dict[str, Any]:
    return {key: row["config"][key] for key in keys if key in row["config"]}


def _write(path: Path, rows: "list[Row]", keys: list[str]) -> None:
    from harness.io.spreadsheets import write_csv
    from harness.report.run_table import COLUMNS, value_of

    def cell(value: Any) -> Any:
        return as_setting(value) if isinstance(value, list | dict | bool) else value

    try:
        write_csv(path, [*COLUMNS, *keys], ([cell(value_of(row, key)) for key in (*COLUMNS, *keys)] for row in rows))
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Name another file.") from None


def _as_text(rows: "list[Row]", keys: list[str]) -> list[str]:
    shown, hidden = keys[:_MAX_SETTINGS], keys[_MAX_SETTINGS:]
    metrics = dict.fromkeys(row["metric"] for row in rows if row["metric"])
    table = [["Run", "Status", "Age", "Step", *(metrics if len(metrics) == 1 else ["Quality"]), *shown]]
    for row in rows:
        quality = "-" if row["quality"] is None else f"{row['quality']:.4f}" + f" {row['metric']}" * (len(metrics) > 1)
        settings = (" ".join(as_setting(row["config"].get(key, "-")).split()) for key in shown)
        step = "-" if row["step"] is None else f"{row['step']:,}"
        table.append([row["folder"], row["status"], _age(row["age"]), step, quality, *settings])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in table]
    return lines + [f"They also differ in {listed(hidden, 10)}. Use --show KEY, or --csv FILE."] * bool(hidden)


def _age(seconds: int | None) -> str:
    if seconds is None:
        return "-"
    unit, size = next((each for each in _AGES if seconds >= 2 * each[1]), _AGES[-1])
    return f"{seconds // size} {unit}"
