"""Show how the data is read, and build its cache."""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from typing import TYPE_CHECKING, Any

from harness.cli import options as shared
from harness.errors import UserError, plural
from harness.terminal import show, show_json

if TYPE_CHECKING:
    from harness.data.examples import Document, Splits

_SHOWN_CHARS = 600  # of each segment of the sample
_SHOWN_CLASSES = 10
_SOURCE = (
    "{name} ({format}, weight {weight:g}): in an epoch {examples:,} examples ({example_share:.1%}) "
    "and {targets:,} targets ({target_share:.1%})"
)
_FULL_SIZE = 2**16  # pixels a side, so that the sample is not decoded at a reduced size


def main(arguments: list[str]) -> None:
    parser = shared.parser("data", __doc__)
    shared.add_json(parser)
    shared.add_overrides(parser, "data.path=FILE loss=dpo")
    options = parser.parse_intermixed_args(arguments)
    config = shared.load_job(options).config

    from harness.data.config import TextConfig
    from harness.data.images.config import ImageConfig
    from harness.data.text.load import load_text_data
    from harness.models.source import ModelSource
    from harness.report.console import make_console, showing_tasks
    from harness.run.plugins import PluginData

    with showing_tasks(make_console(stderr=True)):
        source = ModelSource(config.model)
        if isinstance(config.data, ImageConfig):
            describe_images(config.loss.load_data(config.data, source), as_json=options.json)
        elif isinstance(config.data, PluginData):
            describe(config.load_data(source), source.tokenizer, as_json=options.json)
        else:
            splits = load_text_data(config.data.as_kind(TextConfig), source.tokenizer, pairs=config.loss.reads_pairs)
            describe(splits, source.tokenizer, as_json=options.json)


def describe(splits: Splits[Any], tokenizer: Any, *, as_json: bool) -> None:
    example = splits.train[0]
    if "format" not in splits.summary:
        raise UserError(
            f"data._target_ makes its own splits, of {len(splits.train):,} examples. There is no more to show."
        )
    pairs = len(example.documents) == 2
    names = ("chosen", "rejected") if pairs else ("document",)
    sample = {name: _segments(doc, tokenizer) for name, doc in zip(names, example.documents, strict=True)}
    if as_json:
        shown = {"index": example.index, **sample}
        show_json({**splits.summary, "fingerprint": splits.fingerprint, "sample": shown})
        return
    lines = [f"{label:<12}{value}" for label, value in _rows(splits.summary).items()]
    lines += [f"{'Source':<12}{_SOURCE.format_map(source)}" for source in splits.summary["sources"]]
    lines += [f"{'Warning':<12}{warning}" for warning in splits.summary["warnings"]]
    for name, segments in sample.items():
        title = f"Example {example.index}" + (f", {name}" if pairs else "")
        lines += ["", f"{title} (targets are between [[ and ]])", "".join(map(_marked, segments))]
    show(*lines)


def describe_images(splits: Splits[Any], *, as_json: bool) -> None:
    from harness.data.images.catalog import NONE
    from harness.data.images.dataset import ImageSplits

    assert isinstance(splits, ImageSplits)
    summary, train = splits.summary, splits.train
    sizes = Counter(splits.classes[label] for label in train.labelled().labels.tolist())
    example, label = train[0], train.labels[0]
    image = example.read(_FULL_SIZE)
    sample = {
        "index": example.index,
        "name": train.catalog.name(example.index),
        "label": None if label == NONE else splits.classes[label],
        "size": image.size if image else None,
    }
    if as_json:
        about_text = {"tokens": 0, "targets": 0, "truncated": 0}
        found = {"fingerprint": splits.fingerprint, "train_classes": dict(sorted(sizes.items())), "sample": sample}
        show_json(about_text | summary | found)
        return
    largest = [f"{name} ({count:,})" for name, count in sizes.most_common(_SHOWN_CLASSES)]
    rows = {
        "Format": summary["format"],
        "Images": "{examples:,}, of which {labelled:,} have a label".format_map(summary),
        "Split": "{train_examples:,} to train on, {eval_examples:,} to evaluate".format_map(summary),
        "Classes": f"{summary['classes']:,}"
        + ": " * bool(sizes)
        + ", ".join(largest + ["..."] * (len(sizes) > len(largest))),
        "Groups": f"{summary['groups']:,}",
        "Skipped": f"{summary['skipped']:,}" if summary["checked"] else "not known: over data.check_up_to files",
        "Sample": ", ".join(f"{key} {value}" for key, value in sample.items()),
    }
    lines = [*rows.items(), *(("Warning", warning) for warning in summary["warnings"])]
    show(*(f"{label:<12}{value}" for label, value in lines))


def _rows(summary: dict[str, Any]) -> dict[str, str]:
    reasons = ", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in summary["skip_reasons"].items())
    variables = summary["template_args"] | ({"date": summary["template_date"]} if summary["template_date"] else {})
    rows = {
        "Format": summary["format"],
        "Records": f"{summary['records']:,} in {plural(summary['files'], 'file')}",
        "Examples": f"{summary['examples']:,}",
        "Split": "{train_examples:,} to train on, {eval_examples:,} to evaluate".format_map(summary),
        "Tokens": "{tokens:,}, of which {targets:,} are targets".format_map(summary),
        "Lengths": ", ".join(f"{name} {length:,}" for name, length in summary["lengths"].items()),
        "Truncated": f"{summary['truncated']:,}",
        "Skipped": f"{summary['skipped']:,}" + (f" ({reasons})" if reasons else ""),
        "Eval sets": ", ".join(f"{name} ({count:,})" for name, count in summary["eval_sets"].items()),
        "Template": ", ".join(f"{name}={value}" for name, value in variables.items()),
        "Stops at": " ".join(summary["stop_tokens"]),
        "Cache": summary["cache"],
    }
    return {label: value for label, value in rows.items() if value}


def _segments(document: Document, tokenizer: Any) -> list[dict[str, Any]]:
    """The document's text, cut wherever targets begin or end."""
    tokens = zip(document.ids.tolist(), document.targets.tolist(), strict=True)
    return [
        {"text": tokenizer.decode([token for token, _ in segment]), "target": target}
        for target, segment in groupby(tokens, key=lambda token: token[1])
    ]


def _marked(segment: dict[str, Any]) -> str:
    text, half = segment["text"], _SHOWN_CHARS // 2
    if len(text) > _SHOWN_CHARS + 50:
        text = f"{text[:half]} (... {len(text) - _SHOWN_CHARS:,} more characters ...) {text[-half:]}"
    return f"[[{text}]]" if segment["target"] else text
