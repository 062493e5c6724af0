"""The rounds of speculative decoding, and what is reported of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.engine.observer import TableRows
from harness.intervals import student_95


@dataclass(frozen=True)
class Round:
    anchor: int  # its position
    proposals: list[int]
    confidence_logits: list[float]
    verified: int
    accepted: int
    committed: int  # accepted + 1 for the target's own token, unless an accepted one was a stop token


def accepted_length(rounds: Sequence[Round]) -> float:
    """Tokens committed per round. An answer's first token comes from no round, and is not counted."""
    return sum(each.committed for each in rounds) / len(rounds)


def length_estimate(answers: Sequence[Sequence[Round]]) -> dict[str, float]:
    """`accepted_length`, with its 95% interval if at least two answers have rounds.

    It is over prompts, since the rounds of one answer are correlated.
    """
    answers = [rounds for rounds in answers if rounds]
    mean, count = accepted_length([each for rounds in answers for each in rounds]), len(answers)
    if count < 2:
        return {"accepted_length": mean}
    squares = sum((sum(each.committed for each in rounds) - mean * len(rounds)) ** 2 for rounds in answers)
    error = math.sqrt(squares * count / (count - 1)) / sum(map(len, answers))
    margin = student_95(count - 1) * error
    return {
        "accepted_length": mean,
        "accepted_length_low": max(1.0, mean - margin),
        "accepted_length_high": mean + margin,
    }


def by_position(rounds: Sequence[Round]) -> TableRows:
    """`survival` is the acceptance rate at a depth; `conditional` counts only rounds that accepted all before it."""
    rows = []
    for depth in range(1, max(each.verified for each in rounds) + 1):
        offered = [each for each in rounds if each.verified >= depth]
        reached = sum(each.accepted >= depth - 1 for each in offered)
        accepted = sum(each.accepted >= depth for each in offered)
        rows.append(
            {
                "position": depth,
                "proposed": len(offered),
                "accepted": accepted,
                "survival": accepted / len(offered),
                "conditional": accepted / reached if reached else None,
            }
        )
    return rows
