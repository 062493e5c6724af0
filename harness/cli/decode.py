"""Decode speculatively with a run's draft: accepted length, acceptance per position, and measured speed."""

import argparse
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table

from harness.cli import options as shared
from harness.errors import UserError
from harness.report.console import make_console, show_fields, showing_tasks
from harness.terminal import show, show_json


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    if options.threshold > 1:
        raise UserError(f"--threshold {options.threshold:g} is not a probability. Use 0 to 1.")
    if options.threshold and options.calibrate:
        raise UserError("--calibrate needs every proposal verified. Run it first, and then use --threshold.")
    if options.max_new_tokens < 2:
        raise UserError("--max-new-tokens 1 leaves nothing to draft. Use 2 or more.")
    record = shared.open_run(options)

    from harness.losses.draft.base_config import DraftConfig
    from harness.losses.draft.config import PluginDraft
    from harness.run.export import builtin_loss, choose_checkpoint, exported, model_source, run_inputs
    from harness.run.spec import load_recorded_job

    name = record.settings["loss"]["name"]
    loss = builtin_loss(record) or load_recorded_job(record, [], trains=False, checks_data=False).config.loss
    if not isinstance(loss, DraftConfig):
        raise UserError(f"{options.run} trained loss={name}, not a draft. `harness export` says where its model is.")
    checkpoint = choose_checkpoint(record)
    inputs = run_inputs(record, options.overrides, other_files=options.prompts, reads_data=not options.prompt)
    # With --prompts, data.* describes that file and not the run's data.
    run_overrides = [each for each in options.overrides if not options.prompts or each.lstrip("+").startswith("model.")]

    from harness.losses.draft.decoding.command import decode

    source, placement = model_source(record, inputs.model), shared.placement(options.device, options.precision)
    own = loss.head() if isinstance(loss, PluginDraft) else None
    with exported(record, checkpoint, run_overrides) as draft, showing_tasks(make_console(stderr=True)):
        result = decode(
            record, draft, record.folder.calibration(checkpoint), source, inputs.data, placement, options, own
        )
    if options.json:
        show_json(result)
    else:
        _show(result, f"{name} on {source.name}", make_console())


def _parser() -> argparse.ArgumentParser:
    parser = shared.parser("decode", __doc__)
    shared.add_run(parser, "data.fields.prompt=NAME")
    given = parser.add_mutually_exclusive_group().add_argument
    given("--prompts", metavar="FILE", help="in any data format, or one per line; default: the run's held-out data")
    given("--prompt", action="append", metavar="TEXT", help="a user's message; may be repeated")
    add = parser.add_argument
    add("--limit", type=shared.positive_int, metavar="N", help="prompts to take from the data (default: 8)")
    add("--max-new-tokens", type=shared.positive_int, default=64, metavar="N", help="per answer (default: 64)")
    add("--temperature", type=shared.non_negative, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--seed", type=shared.count, default=0, metavar="N", help="for sampling (default: 0)")
    add("--proposals", type=shared.positive_int, metavar="N", help="per round (default: as many as a block gives)")
    add("--threshold", type=shared.non_negative, default=0.0, metavar="C", help="least confidence to verify (DSpark)")
    add("--calibrate", action="store_true", help="fit DSpark's confidence, and save the fit for --threshold")
    add("--device", choices=["auto", "cpu", "cuda", "npu"], default="auto")
    add("--precision", choices=["fp32", "bf16"], help="default: fp32 on a CPU, bf16 on accelerators")
    add("--show", action="store_true", help="print the answers too")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    return parser


def _show(result: dict[str, Any], title: str, console: Console) -> None:
    for number, answer in enumerate(result.get("answers", []), start=1):
        console.print(f"Answer {number}", style="bold")
        show(answer, "")
    sampling = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    console.print(f"{title}: {sampling}, {result['device']}, {result['precision']}", style="bold")
    show_fields(console, dict(_fields(result)))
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
    yield "Accepted length", "{accepted_length:.2f} ({tokens:,} tokens in {rounds:,} rounds)".format_map(result)
    if "accepted_length_low" in result:
        yield "95% interval", "{accepted_length_low:.2f} to {accepted_length_high:.2f}, over prompts".format_map(result)
    speeds = "{speedup:.2f}x ({tokens_per_second:,.1f} tokens/s; the target alone {target_tokens_per_second:,.1f})"
    yield "Speed", speeds.format_map(result)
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
