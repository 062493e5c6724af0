"""Decode speculatively with a run's draft: accepted length, acceptance per position, and measured speed."""

import argparse

from harness.cli import options as shared
from harness.errors import UserError


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    if options.threshold > 1:
        raise UserError(f"--threshold {options.threshold:g} is not a chance. Use 0 to 1.")
    if options.threshold and options.calibrate:
        raise UserError("--calibrate needs every proposal verified. Run it first, and then use --threshold.")
    if options.max_new_tokens < 2:
        raise UserError("--max-new-tokens 1 leaves nothing to draft. Use 2 or more.")
    record = shared.open_run(options.run)
    if not record.trains_a_draft:
        name = record.settings["loss"]["name"]
        raise UserError(f"{options.run} trained loss={name}, not a draft. `harness export` says where its model is.")

    from harness.run.snapshot import chosen_checkpoint, exported

    checkpoint = chosen_checkpoint(record)
    calibration = record.path / (f"calibration-step{checkpoint.step}.json" if checkpoint else "calibration.json")
    of_the_run = [each for each in options.overrides if not options.prompts or each.lstrip("+").startswith("model.")]
    with exported(record, checkpoint, of_the_run) as draft:
        from harness.cli.decode_run import decode

        decode(record, draft, calibration, options)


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
