"""How a model's answer to each prompt changed over a run, from any evaluation table with `prompt` and `answer`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.io.files import read_json_file

_MAX_EVALUATIONS, _MAX_PROMPTS = 12, 50


class StepAnswer(NamedTuple):
    step: int
    text: str


@dataclass
class AnswerHistory:
    prompt: str
    reference: str | None
    answers: list[StepAnswer] = field(default_factory=list)


def is_samples(rows: Sequence[dict[str, Any]]) -> bool:
    return rows[0].keys() - {"reference"} == {"step", "prompt", "answer"}


def histories(files: Sequence[tuple[int, Path]]) -> list[AnswerHistory]:
    """For the prompts of the last file, as a resume may change them. A long run is shown at evenly spaced steps."""
    chosen = np.unique(np.linspace(0, len(files) - 1, _MAX_EVALUATIONS).round().astype(int))
    tables = [(files[index][0], read_json_file(files[index][1])["rows"]) for index in chosen]
    found = {row["prompt"]: AnswerHistory(row["prompt"], row.get("reference")) for row in tables[-1][1][:_MAX_PROMPTS]}
    for step, rows in tables:
        for prompt, answer in {row["prompt"]: row["answer"] for row in rows}.items():
            if prompt in found:
                found[prompt].answers.append(StepAnswer(step, answer))
    return list(found.values())
