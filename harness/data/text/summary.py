"""Turns a store's statistics into a summary and warnings."""

from typing import Any

import numpy as np

from harness.data.config import TextConfig
from harness.data.text.sources import Source
from harness.data.text.store import DatasetStats, Store

_SKIPS = {
    "no_targets": "nothing in them is a target (empty text, no assistant reply, or a mask of zeros). "
    "Check the records and data.fields",
    "targets_cut_off": "their first target lies beyond data.max_length={limit}. Raise it",
    "too_long": "they are longer than data.max_length={limit}. Raise it, or change data.overlong",
}
_NOTES = {
    "no template": "With no chat template, {records} became 'User: ...' and 'Assistant: ...' paragraphs.",
    "empty replies": "There is an empty reply in {records}, which teaches the model to stop at once.",
    "identical pairs": "Chosen and rejected are the same in {records}, which can teach no preference.",
}
_LEFT_OUT = (
    "The chat template leaves out the {kind} of {records}. "
    "Choose a model whose template has them, or set data.use_template=false."
)


def counts(store: Store) -> dict[str, Any]:
    stats, lengths = store.manifest.stats, store.lengths()
    percentiles = np.percentile(lengths, [0, 50, 90, 99, 100], method="nearest")
    return {
        "format": "+".join(sorted(stats.formats)),
        "records": stats.formats.total() + stats.skipped["broken"],
        "examples": stats.examples,
        "tokens": stats.tokens,
        "targets": stats.targets,
        "skipped": stats.skipped.total(),
        "skip_reasons": dict(sorted(stats.skipped.items())),
        "truncated": stats.truncated,
        "split_into_windows": stats.split,
        "lengths": dict(zip(("min", "p50", "p90", "p99", "max"), percentiles.tolist(), strict=True)),
    }


def stats_warnings(stats: DatasetStats, sources: list[Source], config: TextConfig) -> list[str]:
    sentences = _skips(stats, sources, config)
    if stats.truncated:
        sentences.append(
            f"Truncated {_plural(stats.truncated, 'example')} at data.max_length={config.max_length}. "
            "Raise it to keep the endings."
        )
    if len(stats.formats) > 1:
        mix = ", ".join(f"{count:,} {name}" for name, count in sorted(stats.formats.items()))
        sentences.append(f"The records are of several formats: {mix}.")
    for kind, count in sorted(stats.notes.items()):
        if kind != "no template" or config.use_template:
            sentences.append(_NOTES.get(kind, _LEFT_OUT).format(kind=kind, records=_plural(count, "record")))
    return sentences


def empty_data_message(stats: DatasetStats, sources: list[Source], config: TextConfig) -> str:
    name = sources[0].name + (f" and {_plural(len(sources) - 1, 'other file')}" if len(sources) > 1 else "")
    reasons = _skips(stats, sources, config) or ["There are no records. Check the path and the content."]
    return " ".join([f"No example is left from {name}.", *reasons])


def _skips(stats: DatasetStats, sources: list[Source], config: TextConfig) -> list[str]:
    sentences = [
        f"Skipped {_plural(count, 'example')}: {reason.format(limit=config.max_length)}."
        for name, reason in _SKIPS.items()
        if (count := stats.skipped[name])
    ]
    if stats.broken:
        first = " ".join(f"{sources[source].location(line)}: {problem}" for source, line, problem in stats.broken)
        sentences.append(f"Skipped {_plural(stats.skipped['broken'], 'broken record')}, starting with {first}")
    return sentences


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
