"""Rank 0's console output. Rich markup is off, so users' text is printed as it is."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.text import Text

from harness.engine.observer import Observer, StepRecord
from harness.terminal import for_display
from harness.trace import Listener, listening

_REDRAW_SECONDS = 0.1
_LINE_SECONDS = 10.0  # between progress lines, where the output is a file or a pipe
_SMOOTHING = 0.2


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Rich calls it for every string that is printed, table cells included."""
        return super().render_str(for_display(text), **options)


def make_console(*, stderr: bool = False) -> Console:
    return _PlainConsole(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_fields(console: Console, fields: Mapping[str, str]) -> None:
    width = max(map(len, fields), default=0)
    for label, text in fields.items():
        console.print(f"  {label:<{width}}  {text}")


class Bar:
    """A progress bar on a terminal; elsewhere, a plain line every few seconds. It starts no thread."""

    def __init__(self, console: Console, label: str, total: int) -> None:
        self._console, self._label, self._total = console, label, total
        self._shown = time.monotonic()
        self._live: tuple[Progress, TaskID] | None = None
        if console.is_interactive:
            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(20),
                TextColumn("{task.fields[status]}", markup=False),
            )
            progress = Progress(*columns, console=console, auto_refresh=False, transient=True)
            self._live = progress, progress.add_task(label, total=total, status="")
            progress.start()

    def update(self, done: int, status: str, *, urgent: bool = False) -> None:
        if not urgent and time.monotonic() - self._shown < (_REDRAW_SECONDS if self._live else _LINE_SECONDS):
            return
        self._shown = time.monotonic()
        if self._live:
            self._live[0].update(self._live[1], completed=done, status=status, refresh=True)
        else:
            self._console.print(f"{self._label} {status}")

    def close(self) -> None:
        if self._live:
            self._live[0].stop()


class TaskProgress(Listener):
    """Draws what is reported through `trace.progress`, such as tokenising."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bars: dict[str, Bar] = {}

    def progress(self, task: str, done: int, total: int) -> None:
        if done < total:
            if task not in self._bars:
                self._bars[task] = Bar(self._console, task, total)
            self._bars[task].update(done, f"{done / total:.0%}")
        elif task in self._bars:
            self._bars.pop(task).close()

    def close(self) -> None:
        while self._bars:
            self._bars.popitem()[1].close()


@contextmanager
def showing_tasks(console: Console) -> Iterator[None]:
    with closing(TaskProgress(console)) as bars, listening(bars):
        yield


class TrainingProgress(Observer):
    def __init__(self, console: Console, steps: int, quality: str, earlier: Iterable[Mapping[str, Any]] = ()) -> None:
        """`quality` is the loss's own metric, shown beside the held-out loss. `earlier` rows precede a resume."""
        self._console, self._steps = console, steps
        self._recent: dict[str, float] = {}  # smoothed
        self._first_step: int | None = None
        self._labels = {"eval/loss": "held-out loss"}
        self._labels.setdefault(quality, quality.removeprefix("eval/"))
        self._evaluations: dict[str, list[float]] = {metric: [] for metric in self._labels}
        self._empty_steps = self._earlier_steps = 0
        for row in earlier:
            self._empty_steps, self._earlier_steps = row.get("train/empty_steps", 0), row["step"]
            for metric, values in self._evaluations.items():
                if row.get(metric) is not None:
                    values.append(row[metric])

    def __enter__(self) -> "TrainingProgress":
        self._started = time.monotonic()
        self._bar = Bar(self._console, "Training", self._steps)
        return self

    def on_step(self, record: StepRecord) -> None:
        numbers = record.numbers
        if record.step:
            self._empty_steps = int(numbers["train/empty_steps"])
            self._first_step = self._first_step or record.step
            self._bar.update(record.step, self._status(record), urgent=record.step in (self._first_step, self._steps))
        if measured := [metric for metric in self._evaluations if metric in numbers]:
            for metric in measured:
                self._evaluations[metric].append(numbers[metric])
            text = ", ".join(f"{self._labels[metric]} {numbers[metric]:.4f}" for metric in measured)
            self._console.print(f"Step {record.step}: {text}.")
        for alert in record.alerts:
            self._console.print(alert, style="yellow")
        for note in record.notes:  # after the alerts, since one may say what was done about them
            self._console.print(note)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._bar.close()

    def summary(self) -> str:
        """The metrics go from the run's first evaluation to its last, across any resume."""
        spent, done = format_seconds(time.monotonic() - self._started), self._earlier_steps
        resumed = f", {self._steps - done} of them in {spent} since the resume after step {done}"
        text = f"Finished {self._steps} steps{resumed if done else f' in {spent}'}."
        for metric, values in self._evaluations.items():
            if len(values) > 1:
                text += f" {self._labels[metric].replace('held', 'Held')} {values[0]:.4f} -> {values[-1]:.4f}."
        if self._empty_steps:
            text += f" {self._empty_steps} steps had nothing to learn from and changed no weight."
        return text

    def _status(self, record: StepRecord) -> str:
        unit = "tokens" if "data/tokens" in record.numbers else "examples"
        for name in ("time/step", f"data/{unit}"):
            value = record.numbers[name]
            self._recent[name] = _SMOOTHING * value + (1 - _SMOOTHING) * self._recent.get(name, value)
        seconds = self._recent["time/step"]
        rate, left = self._recent[f"data/{unit}"] / seconds, format_seconds(seconds * (self._steps - record.step))
        return (
            f"{record.step}/{self._steps}  loss {record.numbers['train/loss']:.3f}  {rate:,.0f} {unit}/s  {left} left"
        )


def format_seconds(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
