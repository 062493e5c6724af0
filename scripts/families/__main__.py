"""Tries a tiny random model of each causal family in transformers. Exits with 1 if one is wrong or crashes."""

import argparse
import dataclasses
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from scripts.families.trial import Result, Trial

CHECKS = ("training", "export", "lora", "decoding")


def try_family(family: str) -> Result:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        result = Trial(family, Path(folder)).run()
    result.reasons = {check: reason.replace(f"{folder}/model", "MODEL") for check, reason in result.reasons.items()}
    return result


def as_markdown(results: Sequence[Result]) -> str:
    """The list in docs/families.md."""
    groups: dict[str, list[str]] = {}
    for result in results:
        lacking = [check for check in CHECKS if result.outcomes.get(check, "ok") != "ok"]
        title = "; ".join(f"{check} {result.outcomes[check]}" for check in lacking).capitalize()
        groups.setdefault(title or f"Works, with `collator={result.collator}`", []).append(result.family)
    order = sorted(groups, key=lambda title: (not title.startswith("Works"), title))
    rows = [f"| {title} | {len(groups[title])} | {', '.join(groups[title])} |" for title in order]
    working = sum(len(families) for title, families in groups.items() if title.startswith("Works"))
    count = f"With transformers {transformers.__version__}, {working} of {len(results)} families pass every check."
    return "\n".join([count, "", "| Outcome | Count | Families |", "|---|---|---|", *rows])


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/survey_families", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="a config's model_type; all by default")
    parser.add_argument("--json", type=Path, help="also write every outcome and reason to this file")
    options = parser.parse_args()
    families = options.families or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := [family for family in families if family not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers {transformers.__version__} has no family {unknown[0]}.")
    results = []
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        for result in pool.map(try_family, families):
            results.append(result)
            for check, reason in result.reasons.items():
                print(f"{result.family}: {check} {result.outcomes[check]}: {reason}", file=sys.stderr, flush=True)
    print(as_markdown(results))
    if options.json:
        options.json.write_text(json.dumps(list(map(dataclasses.asdict, results)), indent=2) + "\n", encoding="utf-8")
    sys.exit(any(outcome in ("wrong", "crashed") for result in results for outcome in result.outcomes.values()))


if __name__ == "__main__":
    main()
