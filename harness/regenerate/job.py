"""`harness regenerate`: validate all prompts, then answer those that are not yet in the output file."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from harness.data.config import TextConfig
from harness.data.text.sources import Listing, builtin_source, find_sources
from harness.data.text.summary import listing_warnings
from harness.errors import UserError
from harness.generation.chat import ChatFormat
from harness.generation.prompts import Conversation, LengthLimits, Prompt, PromptReader
from harness.models.source import ModelSource
from harness.models.structure import max_positions
from harness.regenerate.answers import AnswerFile
from harness.report.console import Bar, format_seconds
from harness.run.config import Config
from harness.terminal import say

# Yields each conversation when it is complete or has failed, and passes token counts to the callback as they come.
Answerer = Callable[[Iterable[Conversation], Callable[[int], None]], Iterator[Conversation]]

_MAX_LISTED = 10  # failed prompts that are named
_MIN_FOR_ETA = 256  # answers before an ETA is shown; a batch yields its first ones late


@dataclass(frozen=True)
class RegenerateOptions:
    output: Path
    max_new_tokens: int
    temperature: float
    limit: int | None
    part: tuple[int, int]  # (i, n): every nth prompt, from the ith


class RegenerateJob:
    def __init__(self, config: Config, options: RegenerateOptions, console: Console) -> None:
        self._config, self._options, self._console = config, options, console
        self._data = data = config.data.as_kind(TextConfig)
        if data.mix:
            raise UserError("data.mix applies to training. Answer each source by itself, with data.path.")
        listing = find_sources("data.path", data.path, data) if data.path else Listing([builtin_source("instructions")])
        sources = listing.sources
        for warning in listing_warnings(listing, for_training=False):
            console.print(f"Warning: {warning}")
        if any(Path(source.name).resolve() == options.output.resolve() for source in sources):
            raise UserError(f"--output {options.output} is among the files of data.path. Write it elsewhere.")
        self._reader = PromptReader(sources, data)
        self.source = ModelSource(config.model)
        self.source.require_own_vocabulary()
        self.chat_format = ChatFormat(data, self.source.tokenizer)
        positions = max_positions(self.source.config) or data.max_length
        self._limits = LengthLimits(options.max_new_tokens, min(data.max_length, positions))
        self._too_long = self._shortened = self._failed = 0

    def run(self, make_answerer: Callable[[], Answerer]) -> None:
        with closing(AnswerFile(self._options.output, self._settings())) as file:
            missing = self._count_missing(file)
            if file.digests:
                self._console.print(f"Continuing after {len(file.digests):,} prompts, with {missing:,} to go.")
            if missing:
                self._write(make_answerer(), missing, file)
            if not file.replies:
                raise UserError(f"None of the {self._failed:,} prompts could be answered. Fix the errors above.")
            self._summarise(file)

    def _settings(self) -> dict[str, object]:
        """The settings that must match on resume. The batch size, the precision and the servers may change."""
        config, options = self._config, self._options
        return {
            "model.name": config.model.name,
            "model.revision": self.source.revision,
            "model.chat_template": config.model.chat_template,
            "model.tokenizer": config.model.tokenizer,
            "data.use_template": self._data.use_template,
            "data.template_args": self._data.template_args,
            "data.max_length": self._data.max_length,
            "--max-new-tokens": options.max_new_tokens,
            "--temperature": options.temperature,
            "seed": config.seed if options.temperature else None,
        }

    def _count_missing(self, file: AnswerFile) -> int:
        """Count the unanswered prompts. Reading all of them first makes a broken one fail before any generation."""
        missing = 0
        for prompt in self._prompts():
            if prompt.index not in file.digests:
                if (conversation := self._conversation(prompt)).failure:
                    self._skip(conversation.failure)
                elif conversation.max_tokens:
                    missing += 1
                else:
                    self._too_long += 1
            elif file.digests[prompt.index] != prompt.digest:
                raise UserError(
                    f"{prompt.location} is not the prompt that {self._options.output} answers at that index. "
                    "Use the same data to continue it, or choose another --output."
                )
        if not (missing or file.digests or self._failed):
            too_long = f"of fewer than {self._limits.length:,} tokens. Raise data.max_length"
            detail = too_long if self._too_long else "at all"
            raise UserError(f"data.path={self._config.data.path} holds no prompt {detail}.")
        return missing

    def _prompts(self) -> Iterator[Prompt]:
        (part, parts), limits = self._options.part, (self._options.limit, self._data.limit)
        return itertools.islice(self._reader, part - 1, min(filter(None, limits), default=None), parts)

    def _conversation(self, prompt: Prompt) -> Conversation:
        return Conversation(prompt, self.chat_format, self._limits)

    def _write(self, answer: Answerer, total: int, file: AnswerFile) -> None:
        missing = (each for each in self._prompts() if each.index not in file.digests)
        waiting = (each for each in map(self._conversation, missing) if each.max_tokens)
        with closing(_GenerationProgress(self._console, total)) as progress:
            for conversation in answer(waiting, progress.count_tokens):
                if conversation.failure:
                    self._skip(conversation.failure)
                else:
                    file.append(conversation)
                    self._shortened += conversation.hit_length_limit
                progress.done += 1
        self._console.print(f"Generated {progress.tokens:,} tokens in {progress.seconds:,.0f} s, {progress.rate}.")

    def _skip(self, failure: str) -> None:
        self._failed += 1
        if self._failed <= _MAX_LISTED:
            say(f"Skipped {failure}")

    def _summarise(self, file: AnswerFile) -> None:
        length = f"{self._limits.length:,} tokens (data.max_length, or the model's limit)"
        self._console.print(f"{self._options.output} holds {file.replies:,} answers.")
        for count, label in (
            (file.cut_off, f"Answers cut off, and marked so (--max-new-tokens {self._limits.new_tokens})"),
            (self._too_long, f"Prompts skipped for filling {length}"),
            (self._shortened, f"Conversations ended early at {length}"),
            (self._failed, "Prompts that failed, and that the same command will try again"),
            (self._reader.broken, "Broken records skipped"),
        ):
            if count:
                self._console.print(f"{label}: {count:,}.")


class _GenerationProgress:
    def __init__(self, console: Console, total: int) -> None:
        self._total, self._started = total, time.monotonic()
        self.done = self.tokens = 0
        self._bar = Bar(console, "Answering", total)
        self._bar.update(0, f"0/{total:,}", urgent=True)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def rate(self) -> str:
        return f"{self.tokens / self.seconds:,.0f} tokens/s"

    def count_tokens(self, count: int) -> None:
        self.tokens += count
        status = f"{self.done:,}/{self._total:,}  {self.rate}"
        if self.done >= min(self._total / 4, _MIN_FOR_ETA):
            status += f"  {format_seconds(self.seconds * (self._total / self.done - 1))} left"
        self._bar.update(self.done, status)

    def close(self) -> None:
        self._bar.close()
