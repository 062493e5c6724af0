"""Turns a store's statistics into a summary and warnings."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data.config import TextConfig
from harness.data.text.formats import WITHOUT
from harness.data.text.sources import Listing, Source
from harness.data.text.store import DatasetStats
from harness.errors import listed, plural

_SKIPS = {
    "no_targets": "nothing in them is a target (empty text, no assistant reply, or a mask of zeros). "
    "Check the records and data.fields",
    "targets_cut_off": "their first target lies beyond data.max_length={limit}. Raise it",
    "too_long": "they are longer than data.max_length={limit}. Raise it, or change data.overlong",
    "marked_bad": "their label marks the answer as bad. If it means something else, name it in data.ignore_fields",
}
_UNTRAINED = {
    "rewritten": "the chat template rewrites them or their context once later turns follow. "
    "Set data.rewritten_turns=split to train each in an example of its own",
    "emptied": "the chat template shows neither their text nor their calls. Set model.chat_template to one that does",
    "mixed": "the chat template puts other messages' text inside them. Set model.chat_template to another",
}
_NOTES = {
    "no template": "With no chat template, {records} became 'User: ...' and 'Assistant: ...' paragraphs.",
    "empty replies": "There is an empty reply in {records}, which teaches the model to stop at once.",
    "identical pairs": "Chosen and rejected are the same in {records}, which can teach no preference.",
    "unanswered": "The messages after the last reply of {records} are left out.",
    "templated twice": "The text of {records} already holds a chat template's markers, and is wrapped in the template "
    "again. If it is formatted already, set data.use_template=false.",
    "prompt guessed": "With no prompt field, the prompt of {records} is taken to be all the words that chosen and "
    "rejected start with. Add a prompt if the answers begin alike.",
    "prompt repeated": "Chosen and rejected of {records} both start with the prompt, which is trained on as part of "
    "the answer. Remove it from them, or set data.ignore_fields=[prompt].",
    "turns in an answer": "An answer in {records} seems to go on with further turns, all of which are trained on. "
    "Save such records as messages.",
    "above the header": "Passed over {lines} above a table's header. If they hold data, start the table with a row "
    "of column names, and name yours with data.fields.",
    "unchecked": "What the chat template leaves out of {records} could not be checked. See `harness data`.",
    "other tokens": "In {records} of {checked:,} checked, a reply's context has other tokens than a server would give "
    "it, because the tokeniser joins the end of a prompt with the start of a reply. Look for white space at either.",
}


def counts(stats: DatasetStats, lengths: NDArray[np.int64]) -> dict[str, Any]:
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
        "unread_fields": dict(sorted(stats.unread.items())),
        "left_out_by_template": dict(sorted(stats.left_out.items())),
        "untrained_replies": dict(sorted(stats.untrained.items())),
        "stop_tokens": sorted(filter(None, stats.stops)),
        "chats_without_template": stats.notes["no template"],
    }


def listing_warnings(listing: Listing, *, for_training: bool) -> list[str]:
    sentences = []
    if listing.passed_over:
        files = listed(f"{name} ({reason})" for name, reason in listing.passed_over.items())
        hint = " To read a file of unknown type, name it and set data.file_type."
        hint *= "of unknown type" in listing.passed_over.values()
        sentences.append(f"Passed over {plural(len(listing.passed_over), 'file')}: {files}.{hint}")
    for name, reason in listing.also_evaluated.items():
        sentences.append(f"Training on {name}, though {reason} too. Its evaluation does not measure held-out data.")
    if for_training and listing.test_files:
        sentences.append(
            f"Training on {listed(map(str, listing.test_files))}, which looks like a test or validation split. "
            "Name it in data.eval_path, and it is evaluated on instead."
        )
    return sentences


def stats_warnings(stats: DatasetStats, sources: list[Source], config: TextConfig, tokenizer: Any) -> Iterator[str]:
    yield from _skips(stats, sources, config)
    if stats.truncated:
        yield (
            f"Truncated {plural(stats.truncated, 'example')} at data.max_length={config.max_length}. "
            "Raise it to keep the endings."
        )
    if len(stats.formats) > 1:
        mix = ", ".join(f"{count:,} {name}" for name, count in sorted(stats.formats.items()))
        yield f"The records are of several formats: {mix}."
    if stats.unread:
        fields = listed(f"{name[:60]!r} in {plural(count, 'record')}" for name, count in sorted(stats.unread.items()))
        yield f"Fields that are not read: {fields}. Name them in data.fields to use them, or in data.ignore_fields."
    for role, name in config.fields.named().items():
        if stats.notes[WITHOUT + role] == stats.formats.total():
            yield f"data.fields.{role} has no effect: no record has a field {name!r}. Correct the name, or drop it."
    for kind, count in sorted(stats.notes.items()):
        if not kind.startswith(WITHOUT) and (kind != "no template" or config.use_template):
            yield _NOTES[kind].format(
                records=plural(count, "record"), lines=plural(count, "line"), checked=stats.checked
            )
    yield from _stop_warnings(stats.stops.items(), tokenizer.get_added_vocab())


def empty_data_message(stats: DatasetStats, sources: list[Source], config: TextConfig) -> str:
    reasons = list(_skips(stats, sources, config)) or ["There are no records. Check the path and the content."]
    return " ".join([f"No example is left from {describe_sources(sources)}.", *reasons])


def describe_sources(sources: list[Source]) -> str:
    return sources[0].name + (f" and {plural(len(sources) - 1, 'other file')}" if len(sources) > 1 else "")


def _skips(stats: DatasetStats, sources: list[Source], config: TextConfig) -> Iterator[str]:
    for name, reason in _SKIPS.items():
        if count := stats.skipped[name]:
            yield f"Skipped {plural(count, 'example')}: {reason.format(limit=config.max_length)}."
    if stats.broken:
        first = " ".join(f"{sources[source].location(line)}: {problem}" for source, line, problem in stats.broken)
        yield f"Skipped {plural(stats.skipped['broken'], 'broken record')}, starting with {first}"
    for name, count in sorted(stats.untrained.items()):
        yield f"Not training on {plural(count, 'assistant turn')}: {_UNTRAINED[name]}."
    for kind, count in sorted(stats.left_out.items()):
        switch = "Turn it on with data.template_args, if the template has a switch such as enable_thinking, or set"
        yield (
            f"The chat template leaves out the {kind} of {plural(count, 'record')}. "
            f"{switch if kind == 'reasoning' else 'Set'} model.chat_template to one that does not."
        )


def _stop_warnings(stops: Iterable[tuple[str, int]], tokens: dict[str, int]) -> Iterator[str]:
    for stop, count in sorted(stops):
        if not stop:
            yield (
                f"The chat template ends the replies of {plural(count, 'record')} with no stop token, so the model "
                "will not learn to stop. Set model.chat_template to one that ends them with a token."
            )
        elif stop not in tokens:
            yield (
                f"The chat template ends the replies of {plural(count, 'record')} with {stop}, which is not one token, "
                f"so no server will stop there. Add it: \"model.added_tokens=['{stop}']\"."
            )
