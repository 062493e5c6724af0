"""Shows the result of `harness decode`."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table

from harness.report.console import show_fields
from harness.terminal import printable, show

_LENGTH = "{accepted_length:.2f} ({tokens:,} tokens in {rounds:,} rounds)"
_SPEEDS = "{speedup:.2f}x ({tokens_per_second:,.1f} tokens/s; the target alone {target_tokens_per_second:,.1f})"


def show_decoding(result: dict[str, Any], title: str, console: Console) -> None:
    for number, answer in enumerate(result.get("answers", []), start=1):
        console.print(f"Answer {number}", style="bold")
        show(answer, "")
    sampling = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    console.print(f"{title}: {sampling}, {result['device']}, {result['precision']}", style="bold")
    show_fields(console, dict(_fields(result)))
    if server := result.get("server"):
        console.print()
        console.print(f"On {server['name']}: {printable(str(server['model']))}", style="bold")
        show_fields(console, dict(_server_fields(server, result["prompts"])))
    if len(result.get("files", ())) > 1:
        console.print()
        console.print(_by_file(result["files"]))
    table = Table(box=None, padding=(0, 0, 0, 2))
    for heading in ("Position", "Proposed", "Accepted", "Survival", "Conditional"):
        table.add_column(heading, justify="right")
    for row in result["positions"]:
        shares = ("-" if row[name] is None else f"{row[name]:.1%}" for name in ("survival", "conditional"))
        table.add_row(*(f"{row[name]:,}" for name in ("position", "proposed", "accepted")), *shares)
    if table.rows:
        console.print()
        console.print(table)


def _fields(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Prompts", "{prompts:,}".format_map(result)
    yield "Accepted length", _LENGTH.format_map(result)
    if "accepted_length_low" in result:
        yield "95% interval", "{accepted_length_low:.2f} to {accepted_length_high:.2f}, over prompts".format_map(result)
    yield "Speed", _SPEEDS.format_map(result)
    if result["matches_target"]:
        yield "Output", "the same as the target's own"
    elif result["matches_target"] is not None:
        cause = "Rounding breaks ties differently by block size" + (
            "; try --precision fp32." if result["precision"] == "bfloat16" else ", but seldom in float32."
        )
        yield "Output", f"the target's own for only {result['matching_prompts']} of {result['prompts']}. {cause}"
    if result["threshold"]:
        state = "calibrated" if result["threshold_calibrated"] else "not calibrated for this temperature"
        yield "Threshold", f"{result['threshold']:g}, {state}; {result['verified_per_round']:.2f} verified per round"
    if fit := result.get("calibration"):
        summary = (
            "{error_before:.1%} -> {error_after:.1%} on {judged_rounds:,} rounds, fitted on {fitted_rounds:,} others"
        )
        yield "Calibration error", summary.format_map(fit)
        yield "Saved in", fit["file"]


def _server_fields(server: dict[str, Any], prompts: int) -> Iterator[tuple[str, str]]:
    yield "Accepted length", _LENGTH.format_map(server) if server["rounds"] else "none: it is not speculating"
    if server["tokens_per_second"]:
        yield "Speed", (_SPEEDS if server["speedup"] else "{tokens_per_second:,.1f} tokens/s").format_map(server)
    if server["matches_target"]:
        yield "Output", "the same as the target's own here"
    elif server["matches_target"] is not None:
        cause = "Another precision explains some differences, and another model all."
        yield "Output", f"the same as the target's own here for {server['matching_prompts']} of {prompts}. {cause}"


def _by_file(files: dict[str, dict[str, Any]]) -> Table:
    def cell(values: dict[str, Any], key: str, form: str) -> str:
        return "-" if values.get(key) is None else form.format_map(values)

    rows = []
    for each in files.values():
        row = {
            "Prompts": f"{each['prompts']:,}",
            "Accepted": cell(each, "accepted_length", "{accepted_length:.2f}"),
            "95%": cell(each, "accepted_length_low", "{accepted_length_low:.2f} to {accepted_length_high:.2f}"),
            "Speed": cell(each, "speedup", "{speedup:.2f}x"),
        }
        if server := each.get("server"):
            row["On server"] = cell(server, "accepted_length", "{accepted_length:.2f}")
            row["Tokens/s"] = cell(server, "tokens_per_second", "{tokens_per_second:,.1f}")
        rows.append(row)
    table = Table(box=None, padding=(0, 0, 0, 2))
    table.add_column("File", overflow="fold")
    for heading in rows[0]:
        table.add_column(heading, justify="right", no_wrap=True)
    for path, row in zip(files, rows, strict=True):
        table.add_row(printable(path), *row.values())
    return table
