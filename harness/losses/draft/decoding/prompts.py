"""The prompts of `harness decode`: typed, from files, or those that a run held out."""

import itertools
from argparse import Namespace
from collections.abc import Iterator

from harness.data.config import TextConfig
from harness.data.text.load import load_text_data
from harness.data.text.records import Chat
from harness.data.text.sources import find_sources
from harness.data.text.summary import listing_warnings
from harness.errors import UserError
from harness.generation.chat import ChatFormat
from harness.generation.prompts import Conversation, LengthLimits, PromptReader, Reply, held_out_prompts
from harness.io.run_folder import RunRecord
from harness.losses.draft.decoding.decoder import DecodeOptions, SpeculativeDecoder
from harness.terminal import say

Asked = list[int] | Conversation

_DEFAULT_LIMIT = 8


def read_prompts(
    record: RunRecord | None, options: Namespace, data: TextConfig, chat_format: ChatFormat, positions: int
) -> dict[str, list[Asked]]:
    """For each `--prompts`, or else in one group without a name."""
    groups: dict[str, Iterator[Asked]]
    if options.prompts:
        lengths = LengthLimits(options.max_new_tokens, positions)
        groups = {path: _from_file(path, data, chat_format, lengths) for path in options.prompts}
    elif record and not options.prompt:
        groups = {"": _held_out(record, data, chat_format)}
    else:
        chats = (Chat([{"role": "user", "content": text}]) for text in options.prompt)
        groups = {"": (chat_format.prompt(chat, "--prompt") for chat in chats)}
    limit = options.limit or len(options.prompt or ()) or _DEFAULT_LIMIT
    taken = {path: list(itertools.islice(prompts, limit)) for path, prompts in groups.items()}
    for path, prompts in taken.items():
        _check(path, prompts, positions)
    if options.calibrate and sum(map(len, taken.values())) < 2:
        raise UserError("--calibrate fits on some prompts and is tested on others. Give at least two.")
    return taken


def _from_file(path: str, data: TextConfig, chat_format: ChatFormat, lengths: LengthLimits) -> Iterator[Asked]:
    listing = find_sources("--prompts", path, data)
    for warning in listing_warnings(listing, for_training=False):
        say(f"Warning: {warning}")
    yield from (Conversation(prompt, chat_format, lengths) for prompt in PromptReader(listing.sources, data))


def _held_out(record: RunRecord, data: TextConfig, chat_format: ChatFormat) -> Iterator[Asked]:
    splits = load_text_data(data, chat_format.tokenizer, pairs=False)
    if splits.fingerprint != record.metadata["data"]["fingerprint"]:
        say("The data has changed or is now read differently, so the run may have trained on these prompts.")
    yield from held_out_prompts(splits.eval)


def _check(path: str, prompts: list[Asked], positions: int) -> None:
    if not prompts:
        subject = f"--prompts {path} holds no prompt" if path else "The run held nothing out"
        raise UserError(f"{subject}. Give some with --prompts FILE or --prompt TEXT.")
    for number, asked in enumerate(prompts, start=1):
        name, ids = (
            (asked.prompt.location, asked.ids) if isinstance(asked, Conversation) else (f"Prompt {number}", asked)
        )
        if isinstance(asked, Conversation) and asked.failure:
            raise UserError(asked.failure)
        if len(ids) + 2 > positions:
            raise UserError(
                f"{name} has {len(ids):,} tokens, which leaves no room in the target's {positions:,} positions. "
                "Shorten it."
            )


def each_turn(
    asked: Asked,
    decoder: SpeculativeDecoder,
    options: DecodeOptions,
    chat_format: ChatFormat,
    seed: int,
) -> Iterator[list[int]]:
    """The prompt of each turn. Later ones hold the target's own answers, and every timed loop gets the same."""
    if not isinstance(asked, Conversation):
        yield asked
        return
    while asked.max_tokens > 1:
        yield asked.ids
        if len(asked.replies) + 1 == asked.prompt.turns.count(None):
            return
        tokens = decoder.target_only(asked.ids, options, asked.rng(seed)).tokens
        stopped = tokens[-1] in options.stop_tokens
        content = chat_format.content(tokens[:-1] if stopped else tokens)
        asked.add(Reply({"role": "assistant", "content": content}, cut_off=not stopped))
    if asked.failure:
        raise UserError(asked.failure)
