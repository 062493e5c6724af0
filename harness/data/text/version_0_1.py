"""Whether a run of version 0.1 may find other tokens today because that version misread its data.

It recorded no digest of the files themselves, so a change to them and a corrected reading must be told apart by the
files' times, and by whether they hold anything that is now read differently.
"""

from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from typing import Any

from harness.data.config import TextConfig
from harness.data.text.chat import ChatRenderer, ChatReport
from harness.data.text.formats import FormatReader
from harness.data.text.read import read_records
from harness.data.text.records import BrokenRecord, Chat, Completion, Text
from harness.data.text.sources import Listing
from harness.data.text.template import ChatTemplate
from harness.data.text.tokens import BATCH_CHARS

_NEWLY_READ = {"history", "question", "query", "problem", "context", "label", "kto_tag"}
_NEWLY_FOUND = (".zst", ".zstd", ".xz", ".bz2", ".feather")


def may_have_been_misread(
    config: TextConfig,
    tokenizer: Any,
    listings: list[Listing],
    summary: dict[str, Any],
    recorded: dict[str, Any],
    started: datetime | None,
) -> bool:
    files = [file for listing in listings for file in listing.files]
    untouched = started is not None and all(file.stat().st_mtime <= started.timestamp() + 1 for file in files)
    if untouched and summary["files"] == recorded["files"]:
        return True
    if summary["files"] != recorded["files"]:
        linked = any(folder.is_symlink() for file in listings[0].given_files for folder in file.parents)
        return linked or bool(summary["passed_over"]) or any(file.suffix in _NEWLY_FOUND for file in files)
    if summary["records"] != recorded["records"] and not recorded["skip_reasons"].get("broken"):
        return False
    formats, template = FormatReader(config, pairs=False), ChatTemplate(config, tokenizer)
    return not all(_is_ordinary(record, formats, template) for record in _records(listings, config))


def _records(listings: list[Listing], config: TextConfig) -> Iterator[Any]:
    for source in (source for listing in listings for source in listing.sources):
        with source.open() as file, closing(read_records(source, file, config)) as records:
            yield from (record.value for record in records)


def _is_ordinary(record: Any, formats: FormatReader, template: ChatTemplate) -> bool:
    """Plain fields, which the template renders by appending each turn."""
    if not isinstance(record, dict):
        return not isinstance(record, BrokenRecord)
    try:
        parsed = formats.read(record)
        if not parsed.samples or not _is_plain(record):
            return False
        sample = parsed.samples[0]
        if isinstance(sample, Completion) and sample.as_chat and not template.is_plain:
            sample = sample.as_chat
        if not isinstance(sample, Chat):
            return not isinstance(sample, Completion) and not (
                isinstance(sample, Text) and len(sample.text) > BATCH_CHARS
            )
        *_, (text, _) = ChatRenderer(template, split=True, max_chars=BATCH_CHARS).sequences(sample, ChatReport())
        return text == template.render(sample) and not any(each["content"][:1].isspace() for each in sample.messages)
    except BrokenRecord:
        return False


def _is_plain(record: dict[str, Any]) -> bool:
    def is_plain_value(value: Any) -> bool:
        if isinstance(value, list):
            return all(
                isinstance(item, int)
                or (isinstance(item, dict) and len(item) == 2 and all(map(is_plain_value, item.values())))
                for item in value
            )
        return isinstance(value, str) and not value.startswith(("[", "{"))

    names = {key.strip().lower() for key in record}
    is_bare_pair = "chosen" in names and len(names) == 2
    return (
        all(map(is_plain_value, record.values())) and not is_bare_pair and not (names & _NEWLY_READ and len(names) > 2)
    )
