"""One `harness regenerate`: check everything, then answer the prompts that the output file lacks."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from rich.console import Console

from harness.data.config import TextConfig
from harness.data.text.sources import builtin_source, find_sources
from harness.errors import UserError
from harness.generation.chat import ChatFormat
from harness.generation.conversation import Conversation, LengthLimits
from harness.generation.prompts import Prompt, PromptReader
from harness.models.source import ModelSource
from harness.regenerate.answers import AnswerFile
from harness.report.console import Bar
from harness.run.config import Config

# It yields each conversation as soon as it is over, and reports tokens as they are generated.
Answerer = Callable[[Iterable[Conversation], Callable[[int], None]], Iterator[Conversation]]

_ENOUGH_TO_FORECAST = 256  # answers; a batch gives its first ones only when most of its work is done


@dataclass(frozen=True)
class RegenerateOptions:
    output: Path
    max_new_tokens: int
    temperature: float
    limit: int | None
    part: tuple[int, int]  # (i, n): every nth prompt, from the ith


class RegenerateJob:
    def __init__(self, config: Config, request: RegenerateOptions, console: Console) -> None:
        self._config, self._request, self._console = config, request, console
        self._data = data = config.data.as_kind(TextConfig)
        sources = find_sources("data.path", data.path, data) if data.path else [builtin_source("instructions")]
        if any(Path(source.name).resolve() == request.output.resolve() for source in sources):
            raise UserError(f"--output {request.output} is among the files of data.path. Write it elsewhere.")
        self._reader = PromptReader(sources, data)
        self.source = ModelSource(config.model)
        self.chat_format = ChatFormat(data, self.source.tokenizer)
        positions = getattr(self.source.config, "max_position_embeddings", data.max_length)
        self._limits = LengthLimits(request.max_new_tokens, min(data.max_length, positions))
        self._too_long = self._shortened = 0

    def run(self, make_answerer: Callable[[], Answerer]) -> None:
        with closing(AnswerFile(self._request.output, self._settings())) as file:
            missing = self._survey(file)
            if file.digests:
                self._console.print(f"Continuing after {len(file.digests):,} prompts, with {missing:,} to go.")
            if missing:
                self._write(make_answerer(), missing, file)
            self._summarise(file)

    def _settings(self) -> dict[str, object]:
        """What decides the answers. The batch size, the precision and the servers may change on the way."""
        config, request = self._config, self._request
        return {
            "model.name": config.model.name,
            "model.revision": self.source.revision,
            "data.use_template": self._data.use_template,
            "data.template_args": self._data.template_args,
            "data.max_length": self._data.max_length,
            "--max-new-tokens": request.max_new_tokens,
            "--temperature": request.temperature,
            "seed": config.seed if request.temperature else None,
        }

    def _survey(self, file: AnswerFile) -> int:
        """Read every prompt once, so that a broken one stops the job now and not hours later."""
        missing = 0
        for prompt in self._prompts():
            if prompt.index not in file.digests:
                fits = self._conversation(prompt).room > 0
                missing += fits
                self._too_long += not fits
            elif file.digests[prompt.index] != prompt.digest:
                raise UserError(
                    f"{prompt.place} is not the prompt that {self._request.output} answers in its place. "
                    "Use the same data to continue it, or choose another --output."
                )
        if not (missing or file.digests):
            cure = (
                f"of fewer than {self._limits.length:,} tokens. Raise data.max_length" if self._too_long else "at all"
            )
            raise UserError(f"data.path={self._config.data.path} holds no prompt {cure}.")
        return missing

    def _prompts(self) -> Iterator[Prompt]:
        part, parts = self._request.part
        return itertools.islice(self._reader, part - 1, self._request.limit, parts)

    def _missing(self, file: AnswerFile) -> Iterator[Prompt]:
        return (each for each in self._prompts() if each.index not in file.digests)

    def _conversation(self, prompt: Prompt) -> Conversation:
        return Conversation(prompt, self.chat_format, self._limits)

    def _write(self, answer: Answerer, total: int, file: AnswerFile) -> None:
        waiting = (each for each in map(self._conversation, self._missing(file)) if each.room)
        with closing(_Meter(self._console, total)) as meter:
            for conversation in answer(waiting, meter.count_tokens):
                file.append(conversation)
                self._shortened += conversation.out_of_room
                meter.done += 1
        self._console.print(f"Generated {meter.tokens:,} tokens in {meter.seconds:,.0f} s, {meter.rate}.")

    def _summarise(self, file: AnswerFile) -> None:
        length = f"{self._limits.length:,} tokens (data.max_length, or the model's limit)"
        self._console.print(f"{self._request.output} holds {file.replies:,} answers.")
        for count, words in (
            (file.cut_off, f"Answers cut off, and marked so (--max-new-tokens {self._limits.new_tokens})"),
            (self._too_long, f"Prompts skipped for filling {length}"),
            (self._shortened, f"Conversations ended early at {length}"),
            (self._reader.broken, "Broken records skipped"),
        ):
            if count:
                self._console.print(f"{words}: {count:,}.")


class _Meter:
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
        if self.done >= min(self._total / 4, _ENOUGH_TO_FORECAST):
            status += f"  {timedelta(seconds=round(self.seconds * (self._total / self.done - 1)))} left"
        self._bar.update(self.done, status)

    def close(self) -> None:
        self._bar.close()
