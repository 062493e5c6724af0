"""`harness data`: how the data was understood."""

import json
import sys
from collections import Counter
from itertools import groupby
from typing import Any

from harness.data.examples import Document, Splits
from harness.data.images.catalogue import NONE
from harness.data.images.dataset import ImageSplits
from harness.errors import UserError

_SHOWN_CHARS = 600  # of each stretch of the sample
_SHOWN_CLASSES = 10
_WHOLE_IMAGE = 2**16  # pixels a side, so that the sample is not decoded at a reduced size


def describe(splits: Splits[Any], tokenizer: Any, *, as_json: bool) -> None:
    example = splits.train[0]
    if "format" not in splits.summary:
        raise UserError(
            f"data._target_ makes its own splits, of {len(splits.train):,} examples. There is no more to show."
        )
    pairs = len(example.documents) == 2
    names = ("chosen", "rejected") if pairs else ("document",)
    sample = {name: _stretches(doc, tokenizer) for name, doc in zip(names, example.documents, strict=True)}
    if as_json:
        shown = {"index": example.index, **sample}
        print(json.dumps({**splits.summary, "fingerprint": splits.fingerprint, "sample": shown}))
        return
    lines = [f"{label:<12}{value}" for label, value in _rows(splits.summary).items()]
    lines += [f"{'Warning':<12}{warning}" for warning in splits.summary["warnings"]]
    for name, stretches in sample.items():
        title = f"Example {example.index}" + (f", {name}" if pairs else "")
        lines += ["", f"{title} (targets are between [[ and ]])", "".join(map(_marked, stretches))]
    # Plain print, not rich: the text is the user's, and must be read neither as markup nor by the terminal.
    print(_printable("\n".join(lines)))


def describe_images(splits: Splits[Any], *, as_json: bool) -> None:
    assert isinstance(splits, ImageSplits)
    summary, train = splits.summary, splits.train
    sizes = Counter(splits.classes[label] for label in train.labelled().labels.tolist())
    example, label = train[0], train.labels[0]
    image = example.read(_WHOLE_IMAGE)
    sample = {
        "index": example.index,
        "name": train.catalogue.name(example.index),
        "label": None if label == NONE else splits.classes[label],
        "size": image.size if image else None,
    }
    if as_json:
        about_text = {"tokens": 0, "targets": 0, "truncated": 0}
        found = {"fingerprint": splits.fingerprint, "train_classes": dict(sorted(sizes.items())), "sample": sample}
        print(json.dumps(about_text | summary | found))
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
    print(_printable("\n".join(f"{label:<12}{value}" for label, value in lines)))


def _rows(summary: dict[str, Any]) -> dict[str, str]:
    reasons = ", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in summary["skip_reasons"].items())
    rows = {
        "Format": summary["format"],
        "Records": "{records:,} in {files:,} file".format_map(summary) + "s" * (summary["files"] != 1),
        "Examples": f"{summary['examples']:,}",
        "Split": "{train_examples:,} to train on, {eval_examples:,} to evaluate".format_map(summary),
        "Tokens": "{tokens:,}, of which {targets:,} are targets".format_map(summary),
        "Lengths": ", ".join(f"{name} {length:,}" for name, length in summary["lengths"].items()),
        "Truncated": f"{summary['truncated']:,}",
        "Skipped": f"{summary['skipped']:,}" + (f" ({reasons})" if reasons else ""),
        "Template": ", ".join(f"{name}={value}" for name, value in summary["template_args"].items()),
        "Cache": summary["cache"],
    }
    return {label: value for label, value in rows.items() if value}


def _stretches(document: Document, tokenizer: Any) -> list[dict[str, Any]]:
    """The document's text, cut wherever targets begin or end."""
    tokens = zip(document.ids.tolist(), document.targets.tolist(), strict=True)
    return [
        {"text": tokenizer.decode([token for token, _ in stretch]), "target": target}
        for target, stretch in groupby(tokens, key=lambda token: token[1])
    ]


def _marked(stretch: dict[str, Any]) -> str:
    text, half = stretch["text"], _SHOWN_CHARS // 2
    if len(text) > _SHOWN_CHARS + 50:
        text = f"{text[:half]} (... {len(text) - _SHOWN_CHARS:,} more characters ...) {text[-half:]}"
    return f"[[{text}]]" if stretch["target"] else text


def _printable(text: str) -> str:
    shown = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)
