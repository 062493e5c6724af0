"""Times Lockstep against its peers. Linux only.

A ratio is that of the total times, with its standard error over the rounds.
"""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ |= {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}

from devices import has_bf16, parse_with_device

from versus import drafts, eagle3, engine, ibot, policy, scoreboard, sinkhorn
from versus.contest import Contest, ContestError, hold


def contests(questions: Path | None, pairs: Path | None) -> dict[str, Callable[[], Contest]]:
    return {
        "dspark": partial(drafts.contest, "dspark", tokens=256, anchors=128),
        "dspark-long": partial(drafts.contest, "dspark", tokens=2048, anchors=512),
        "domino": partial(drafts.contest, "domino", tokens=256, anchors=128),
        "dflash": partial(drafts.contest, "dflash", tokens=256, anchors=128),
        "dspark-bf16": partial(drafts.in_bf16, "dspark", tokens=256, anchors=128),
        "domino-bf16": partial(drafts.in_bf16, "domino", tokens=256, anchors=128),
        "dflash-bf16": partial(drafts.in_bf16, "dflash", tokens=256, anchors=128),
        "chunk-size": partial(drafts.chunk_sizes, "dspark", tokens=256, anchors=128),
        "eagle3": partial(eagle3.contest, tokens=512, prompt=256),
        "eagle3-text": partial(eagle3.contest, tokens=512, prompt=8),
        "sinkhorn": partial(sinkhorn.contest, 2048, 16384),
        "sinkhorn-wide": partial(sinkhorn.contest, 1024, 65536),
        "ibot": ibot.contest,
        "sft": partial(policy.contest, "sft", questions),
        "sft-bf16": partial(policy.in_bf16, questions),
        "dpo": partial(policy.contest, "dpo", pairs),
        "sft-lora": partial(policy.contest, "sft", questions, lora=True),
        "dpo-lora": partial(policy.contest, "dpo", pairs, lora=True),
        "overhead": engine.overhead,
        "overhead-parts": engine.overhead_parts,
        "two-ranks": partial(engine.two_ranks, questions),
    }


def parse_arguments() -> argparse.Namespace:
    names = list(contests(None, None))
    parser = argparse.ArgumentParser(prog="scripts/bench/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CONTEST", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--questions", type=Path, help="for sft and two-ranks, such as GSM8K; else the built-in data")
    parser.add_argument("--pairs", type=Path, help="preference pairs for dpo; else the built-in ones")
    parser.add_argument("--rounds", type=int, help="timed turns of each side; by default each contest's own")
    parser.add_argument("--against", default="", metavar="TEXT", help="only the sides with this in their names")
    parser.add_argument("--json", type=Path, help="also write every lap and ratio to this file")
    options = parse_with_device(parser)
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"there is no contest {unknown[0]}. Choose from {', '.join(names)}.")
    if options.rounds is not None and options.rounds < 2:
        parser.error("a spread needs --rounds 2 or more.")
    for path in filter(None, (options.questions, options.pairs, options.json and options.json.parent)):
        if not path.exists():
            parser.error(f"{path} does not exist.")
    options.names = options.names or names
    return options


def main() -> None:
    options, failed = parse_arguments(), False
    record = {"machine": scoreboard.machine(options.device), "contests": {}}
    for name in options.names:
        contest = contests(options.questions, options.pairs)[name]()
        contest = dataclasses.replace(contest, rounds=options.rounds or contest.rounds, device=options.device)
        if contest.needs_bf16 and not has_bf16(options.device):
            print(f"{name} is skipped, since this processor has no bfloat16 instructions.", end="\n\n", flush=True)
            continue
        try:
            scored = scoreboard.score(contest, hold(contest.against(options.against)))
        except ContestError as error:
            print(f"Error in {name}: {error}", file=sys.stderr, flush=True)
            scored, failed = {"title": contest.title, "error": str(error)}, True
        else:
            print(scoreboard.as_text(scored), end="\n\n", flush=True)
        record["contests"][name] = scored
        if options.json:
            options.json.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    sys.exit(failed)


if __name__ == "__main__":
    main()
