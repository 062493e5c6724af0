"""Turns a chunk of records into a shard of tokens: parse, apply the template, tokenise, enforce the length limit."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from harness.data.config import TextConfig
from harness.data.examples import Document
from harness.data.text.chat import ChatRenderer, ChatReport, Rendered
from harness.data.text.formats import FormatReader
from harness.data.text.records import BrokenRecord, Chat, Completion, Record, Sample, Text, Tokens, first_surrogate
from harness.data.text.store import DatasetStats, Shard
from harness.data.text.template import ChatTemplate, start_of_text
from harness.data.text.tokens import Request, SpanTokenizer

Documents = tuple[Document, ...]

_CHECKED_CHATS = 8  # of each chunk


class RecordChunk(NamedTuple):
    source: int  # its index in the list of sources
    records: list[Record]
    bytes_read: int  # over all sources, at the end of this chunk


class RecordRefused(Exception):
    """A record that stops the run. The arguments are its source, its line and what is wrong."""


@dataclass(frozen=True)
class _RenderedRecord:
    """A record that has been rendered but not yet tokenised."""

    line: int
    sample: Sample  # the first of a pair
    examples: list[tuple[Rendered | Tokens, ...]]


class Encoder:
    """Turns records into examples. Worker processes each get a copy."""

    def __init__(self, config: TextConfig, tokenizer: Any, *, pairs: bool) -> None:
        self._config = config
        self._formats = FormatReader(config, pairs=pairs)
        self._template, self._tokenizer = ChatTemplate(config, tokenizer), tokenizer
        max_chars = config.max_length * max(map(len, tokenizer.get_vocab()))
        self._chats = ChatRenderer(
            self._template, split=pairs or config.rewritten_turns == "split", max_chars=max_chars
        )
        self._vocab_size = len(tokenizer)
        self._start, self._end = start_of_text(tokenizer), tokenizer.eos_token or ""

    def __call__(self, chunk: RecordChunk) -> Shard:
        stats, records = DatasetStats(), []
        for record in chunk.records:
            if record.lines_passed_over:
                stats.notes["above the header"] += record.lines_passed_over
            try:
                records += self._render_record(record, stats)
            except BrokenRecord as problem:
                if not self._config.skip_broken:
                    raise RecordRefused(chunk.source, record.line, str(problem)) from None
                stats.skip_broken(chunk.source, record.line, str(problem))

        tokenizer = SpanTokenizer(self._tokenizer)
        documents = tokenizer.documents(
            Request(part, None if self._splits(item) else self._config.max_length + 1)
            for item in records
            for example in item.examples
            for part in example
            if isinstance(part, Rendered)
        )
        examples, opens_group = list[Documents](), list[bool]()
        for item in records:
            tokenised = [
                tuple(next(documents) if isinstance(part, Rendered) else _given(part) for part in example)
                for example in item.examples
            ]
            if stats.checked < _CHECKED_CHATS and isinstance(item.sample, Chat | Completion):
                self._check(tokenizer, item.examples[0][0], tokenised[0][0], stats)
            fitted = [piece for example in tokenised for piece in self._fit_length(example, item, chunk.source, stats)]
            examples += fitted
            opens_group += [index == 0 or isinstance(item.sample, Text) for index in range(len(fitted))]
        return Shard.of(examples, opens_group, stats)

    def _check(
        self, tokenizer: SpanTokenizer, part: Rendered | Tokens, document: Document, stats: DatasetStats
    ) -> None:
        if isinstance(part, Rendered) and part.spans:
            stats.checked += 1
            stats.notes.update(["other tokens"] * (not tokenizer.has_served_contexts(part, document)))

    def _render_record(self, record: Record, stats: DatasetStats) -> list[_RenderedRecord]:
        if isinstance(record.value, BrokenRecord):
            raise record.value
        parsed = self._formats.read(record.value)
        report = ChatReport(notes=set(parsed.notes), unread=set(parsed.unread))
        sides = [self._render(sample, report) for sample in parsed.samples]
        if len(sides) == 2 and any(len(side) > 1 for side in sides):
            raise BrokenRecord(
                "an answer has several replies, which the chat template cannot show in one sequence. "
                "Keep one reply in each of 'chosen' and 'rejected'."
            )
        texts = [part.text for side in sides for part in side if isinstance(part, Rendered)]
        if any(first_surrogate(text) is not None for text in texts):
            raise BrokenRecord("a message or tool holds half of an escaped surrogate pair. Remove it.")
        if report.unread:
            report.unread = {field for field in report.unread if not self._formats.ignores(field)}
            self._formats.refuse_media(parsed.format, report.unread)
        if not isinstance(record.value, Text) or record.value.opens:
            stats.formats[parsed.format] += 1
        stats.count(report)
        if not sides:
            stats.skipped["marked_bad"] += 1
            return []
        return [_RenderedRecord(record.line, parsed.samples[0], list(zip(*sides, strict=True)))]

    def _render(self, sample: Sample, report: ChatReport) -> list[Rendered | Tokens]:
        match sample:
            case Tokens(ids):
                if outside := [token for token in ids if not 0 <= token < self._vocab_size]:
                    raise BrokenRecord(
                        f"field 'input_ids' holds {outside[0]}, but the model's ids run from 0 to "
                        f"{self._vocab_size - 1}. Tokenise the data with this model's tokeniser."
                    )
                return [sample]
            case Text(text, opens, closes):
                if opens and closes and not text.strip():
                    return [Rendered("", [])]
                text = self._with_bos_eos(text, opens=opens, closes=closes)
                return [Rendered(text, None)]
            case Completion(prompt, answer, as_chat):
                if as_chat and not self._template.is_plain:
                    return self._render(as_chat, report)
                report.notes.update(["empty replies"] * (not answer.strip()))
                text = self._with_bos_eos(prompt + answer)
                return [Rendered(text, [(len(self._with_bos_eos(prompt, closes=False)), len(text))])]
            case Chat():
                return [*self._chats.sequences(sample, report)]

    def _with_bos_eos(self, text: str, *, opens: bool = True, closes: bool = True) -> str:
        start = self._start if opens and not text.startswith(self._start) else ""
        end = self._end if closes and not text.endswith(self._end) else ""
        return start + text + end

    def _splits(self, item: _RenderedRecord) -> bool:
        return self._config.overlong == "split" and isinstance(item.sample, Text)

    def _fit_length(
        self, example: Documents, item: _RenderedRecord, source: int, stats: DatasetStats
    ) -> list[Documents]:
        """Split, truncate or drop an example that exceeds `data.max_length`."""
        limit, policy = self._config.max_length, self._config.overlong
        if isinstance(item.sample, Text) and not item.sample.opens and policy != "split":
            return []  # the document's first piece was already truncated or dropped, and counted
        length = max(len(document.ids) for document in example)
        if (length <= limit or isinstance(item.sample, Tokens)) and not _has_targets(example):
            stats.skipped["no_targets"] += 1
            return []
        continues = isinstance(item.sample, Text) and not item.sample.closes
        if length > limit or continues:
            if policy == "refuse":
                hint = "Raise data.max_length, or set data.overlong to split, truncate or drop."
                raise RecordRefused(source, item.line, f"the example is longer than data.max_length={limit}. {hint}")
            if policy == "drop":
                stats.skipped["too_long"] += 1
                return []
            if policy == "split" and isinstance(item.sample, Text):
                stats.split += item.sample.opens
                return [(window,) for window in _windows(example[0], limit)]
            example = tuple(_slice(document, 0, limit) for document in example)
            if not _has_targets(example):
                stats.skipped["targets_cut_off"] += 1
                return []
            stats.truncated += 1
        if len(example) == 2 and np.array_equal(example[0].ids, example[1].ids):
            stats.notes["identical pairs"] += 1
        return [example]


def _given(tokens: Tokens) -> Document:
    return Document(np.array(tokens.ids, np.uint32), np.array(tokens.targets, np.bool_))


def _has_targets(example: Documents) -> bool:
    return all(document.targets[1:].any() for document in example)  # nothing predicts the first token


def _slice(document: Document, start: int, end: int) -> Document:
    return Document(document.ids[start:end], document.targets[start:end])


def _windows(document: Document, limit: int) -> list[Document]:
    length = len(document.ids)
    starts = list(range(0, length, limit))
    starts[-1] = min(starts[-1], length - 2)  # a last window of one token would have no target
    return [_slice(document, start, max(end, start + 2)) for start, end in pairwise([*starts, length])]
