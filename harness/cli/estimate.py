"""Say what one rank's step needs, from the model's config alone: no accelerator, weights or data."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from harness.cli import options as shared
from harness.config.compose import without_required_keys
from harness.errors import UserError, format_bytes
from harness.report.console import make_console, show_fields
from harness.terminal import command_line, show, show_json

if TYPE_CHECKING:
    from harness.estimate.search import Remedy
    from harness.estimate.step import Estimate
    from harness.run.config import Config

FORMAT_VERSION = 1
_MAX_RANKS = 2**16
_TIGHT = 0.9  # of the memory; above this, what is not counted may not fit


def main(arguments: list[str]) -> None:
    parser = shared.parser("estimate", __doc__)
    add = parser.add_argument
    add("--ranks", type=shared.positive_int, default=1, metavar="N", help="in the whole job (default: 1)")
    add("--memory", type=shared.non_negative, default=80.0, metavar="GB", help="of one device (default: 80)")
    shared.add_json(parser)
    shared.add_overrides(parser, "loss=sft model=qwen3_8b parallel=fsdp")
    options = parser.parse_intermixed_args(arguments)
    if options.ranks > _MAX_RANKS:
        raise UserError(f"--ranks {options.ranks} is above the limit of {_MAX_RANKS:,}. Use fewer.")

    def load(overrides: Sequence[str]) -> "Config":
        with without_required_keys():
            return shared.load_job(argparse.Namespace(**vars(options) | {"overrides": overrides})).config

    config, limit = load(options.overrides), options.memory * 1e9
    if config.parallel.kind == "hsdp" and config.parallel.shard_size is None:
        raise UserError(
            "parallel=hsdp shards within a node, whose size is unknown here. Add parallel.shard_size=8, say."
        )

    from harness.estimate.search import cheapest_fit
    from harness.estimate.step import estimate

    with redirect_stdout(sys.stderr if options.json else sys.stdout):  # a user's own code may print
        found = estimate(config, options.ranks)
        fits = found.peak_bytes <= limit
        if not options.json:
            _show(found, config, options.memory)
        remedy = None if fits else cheapest_fit(load, options.overrides, found, limit)
    if options.json:
        offered = remedy and {"ranks": remedy.ranks, "overrides": remedy.overrides, **_peak(remedy.estimate)}
        verdict = {"memory_bytes": round(limit), "fits": fits, "remedy": offered}
        show_json({"version": FORMAT_VERSION, **_peak(found), **verdict, **asdict(found)})
    elif not fits:
        show(_advice(remedy, options))
    sys.exit(int(not fits))


def _peak(found: "Estimate") -> dict[str, Any]:
    return {"peak_bytes": found.peak_bytes, "parts": found.parts}


def _show(found: "Estimate", config: "Config", memory: float) -> None:
    console = make_console()
    layout = f"{found.ranks} x {found.device}, {config.parallel.kind}, {found.precision}"
    console.print(f"One rank's step of {config.loss.name} on {config.model.name}: {layout}", style="bold")
    show_fields(console, dict(_fields(found)))
    console.print(f"\nPeak memory: {format_bytes(found.peak_bytes)}", style="bold")
    show_fields(
        console, {part.replace("_", " "): f"{format_bytes(size):>10}" for part, size in found.parts.items() if size}
    )
    console.print("\nNot followed exactly", style="bold")
    for note in found.notes:
        console.print(f"  - {note}")
    share = found.peak_bytes / (memory * 1e9 or 1)
    verdict = "It fits" if share <= _TIGHT else "It fits, with little to spare," if share <= 1 else "It does not fit"
    console.print(f"\n{verdict} in {memory:g} GB.", style="bold")


def _fields(found: "Estimate") -> Iterator[tuple[str, str]]:
    most = ", ".join(
        f"{found.micro_batch[name]:,} {name}" for name in ("examples", "tokens") if name in found.micro_batch
    )
    yield "Micro-batches", f"{found.micro_batches:,} of the longest examples; each has at most {most}"
    yield "FLOPs", f"{found.flops:.2e}"
    yield "Operators", f"{found.operators:,}"
    yield (
        "Collectives",
        ", ".join(f"{kind} {format_bytes(size)}" for kind, size in found.collective_bytes.items()) or "none",
    )
    yield "Host syncs", "; ".join("{count} at {line}".format_map(sync) for sync in found.host_syncs)
    yield "Fast paths", ", ".join(found.fast_paths) or "none"


def _advice(remedy: "Remedy | None", options: argparse.Namespace) -> str:
    if remedy is None:
        return (
            "No layout, micro-batch or number of ranks makes it fit. "
            "Use devices with more memory, a lower data.max_length, or a smaller model."
        )
    ranks = f" on {remedy.ranks} ranks" if remedy.ranks != options.ranks else ""
    added = f" with: {command_line(*remedy.overrides)}" if remedy.overrides else "."
    return f"It takes {format_bytes(remedy.estimate.peak_bytes)}, and gives the same result,{ranks}{added}"
