"""The token cache: opens the store for some data, or builds it under a lock while other processes wait."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from harness.data.config import TextConfig
from harness.data.text.encode import Encoder, RecordChunk, RecordRefused
from harness.data.text.read import read_records
from harness.data.text.records import Record, Text
from harness.data.text.sources import Source
from harness.data.text.store import VERSION, Manifest, Store, StoreWriter
from harness.data.text.summary import describe_sources, empty_data_message
from harness.data.text.template import ChatTemplate, start_of_text
from harness.data.text.workers import encode_all, worker_count
from harness.errors import UserError
from harness.io.cache import using_cache
from harness.io.digests import source_digest, value_digest
from harness.trace import progress

SHARD_RECORDS = 2048
SHARD_CHARS = 1 << 19
_USUAL_RECORD_BYTES = 2000
_TASK = "Tokenising"


def _tokenization_digest(config: TextConfig, tokenizer: Any, *, pairs: bool) -> str:
    """A digest of everything that determines how a record is tokenised."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"The model's tokeniser, {type(tokenizer).__name__}, gives no character offsets, "
            "which are needed to find the targets. Choose a model that has a tokenizer.json."
        )
    # This comes first: calling the tokeniser clears the padding and truncation that its last caller left.
    start = start_of_text(tokenizer)
    vocabulary = [start, tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map]
    template = [tokenizer.chat_template, config.template_args] if config.use_template else None
    settings = [dataclasses.asdict(config.fields), config.max_length, config.overlong, pairs]
    return value_digest([vocabulary, template, settings])


class InputDigests(NamedTuple):
    """All but our own code that determines a store."""

    files: str
    tokenization: str
    settings: str


def input_digests(sources: list[Source], config: TextConfig, tokenizer: Any, *, pairs: bool) -> InputDigests:
    reading = [config.file_type, config.encoding, config.skip_broken, config.limit, config.format, config.ignore_fields]
    rendering = [config.rewritten_turns, ChatTemplate(config, tokenizer).date]
    tokenization = _tokenization_digest(config, tokenizer, pairs=pairs)
    return InputDigests(_files_digest(sources), tokenization, value_digest([reading, rendering]))


def _files_digest(sources: list[Source]) -> str:
    return value_digest([(source.file_type, source.digest()) for source in sources])


def cached_store(
    sources: list[Source], config: TextConfig, tokenizer: Any, inputs: InputDigests, *, pairs: bool
) -> Store:
    root, key = config.cache_root(), value_digest([inputs, source_digest(Path(__file__).parent)])
    folder = root / "tokens" / f"v{VERSION}-{key[:32]}"
    with using_cache("token cache", root):
        if store := Store.open(folder, root):
            return store
        with _locked(folder, total=_total(sources)):
            if store := Store.open(folder, root):
                return store
            writer = StoreWriter(folder)
            _fill(writer, sources, config, Encoder(config, tokenizer, pairs=pairs), pairs=pairs)
            if _files_digest(sources) != inputs.files:
                writer.reset()
                raise UserError(
                    f"{describe_sources(sources)} changed while it was read. Run again when it is complete."
                )
            if not writer.manifest.stats.examples:
                raise UserError(empty_data_message(writer.manifest.stats, sources, config))
            writer.finish()
            return Store(folder, writer.manifest)


def _total(sources: list[Source]) -> int:
    return sum(source.size for source in sources) + 1  # the last unit is finishing the store


@contextmanager
def _locked(folder: Path, total: int) -> Iterator[None]:
    """Wait without a timeout, showing the builder's progress. The lock is released if the builder dies."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.with_suffix(".lock"))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except filelock.Timeout:
            progress(_TASK, Manifest.read(folder).bytes_read, total)
    try:
        yield
    finally:
        lock.release()
        progress(_TASK, total, total)


def _fill(writer: StoreWriter, sources: list[Source], config: TextConfig, encoder: Encoder, *, pairs: bool) -> None:
    total = _total(sources)
    progress(_TASK, writer.manifest.bytes_read, total)
    remaining = islice(_record_chunks(sources, config, pairs=pairs), writer.manifest.shards, None)
    to_read = min(total - writer.manifest.bytes_read, (config.limit or total) * _USUAL_RECORD_BYTES)
    workers = config.workers or worker_count(to_read)
    try:
        with closing(encode_all(encoder, remaining, workers)) as shards:
            for shard, bytes_read in shards:
                writer.append(shard, bytes_read)
                progress(_TASK, bytes_read, total)
    except RecordRefused as refusal:
        source, line, problem = refusal.args
        raise UserError(f"{sources[source].location(line)}: {problem}") from None


def _record_chunks(sources: list[Source], config: TextConfig, *, pairs: bool) -> Iterator[RecordChunk]:
    """Chunk boundaries depend only on the content, so a resumed build gets the same chunks."""
    bytes_before, wanted = 0, config.limit or math.inf
    for number, source in enumerate(sources):
        records, size = list[Record](), 0
        with source.open() as file, closing(read_records(source, file, config, pairs=pairs)) as reader:
            while wanted and (record := next(reader, None)):
                records.append(record)
                size += record.size
                wanted -= not isinstance(record.value, Text) or record.value.closes
                if len(records) == SHARD_RECORDS or size >= SHARD_CHARS:
                    yield RecordChunk(number, records, bytes_before + min(file.tell(), source.size))
                    records, size = [], 0
        bytes_before += source.size
        if records:
            yield RecordChunk(number, records, bytes_before)
