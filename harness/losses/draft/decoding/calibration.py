"""Sequential temperature scaling of DSpark's confidence, so that it is a calibrated acceptance probability."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.errors import UserError
from harness.io.files import write_atomic
from harness.losses.draft.decoding.rounds import Round

FORMAT_VERSION = 1
_BINS = 20
_GRID = np.array(sorted(2 ** (np.arange(-32, 33) / 8), key=lambda scale: abs(np.log(scale))))  # ties go towards 1


def fit(rounds: Sequence[Round]) -> tuple[float, ...]:
    """A scale for each depth's logit in turn, with those before it fixed."""
    scales: list[float] = []
    for depth in range(1, max(each.verified for each in rounds) + 1):
        logits, survived = _outcomes(rounds, depth)
        errors = [_calibration_error(_survival(logits, [*scales, scale]), survived) for scale in _GRID]
        scales.append(float(_GRID[np.argmin(errors)]))
    return tuple(scales)


def error(rounds: Sequence[Round], scales: Sequence[float]) -> float:
    """The expected calibration error of P(the first j proposals are all accepted), averaged over depths j."""
    errors = []
    for depth in range(1, min(len(scales), max(each.verified for each in rounds)) + 1):
        logits, survived = _outcomes(rounds, depth)
        errors.append(_calibration_error(_survival(logits, scales[:depth]), survived))
    return float(np.mean(errors))


def load(path: Path) -> dict[float, tuple[float, ...]]:
    """The saved scales by sampling temperature, on which acceptance depends."""
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
        if saved["version"] != FORMAT_VERSION:
            raise ValueError(f"its version is {saved['version']}, not {FORMAT_VERSION}")
        return {float(temperature): tuple(map(float, scales)) for temperature, scales in saved["scales"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as problem:
        raise UserError(f"{path} cannot be read ({problem}). Delete it, and run --calibrate again.") from problem


def save(path: Path, temperature: float, scales: Sequence[float]) -> None:
    saved = {"version": FORMAT_VERSION, "scales": {**load(path), temperature: scales}}
    try:
        write_atomic(path, json.dumps(saved, indent=2).encode())
    except OSError as problem:
        raise UserError(f"{path} cannot be written: {problem.strerror}. Make the run's folder writable.") from problem


def _outcomes(rounds: Sequence[Round], depth: int) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    offered = [each for each in rounds if each.verified >= depth]
    logits = np.array([each.confidence_logits[:depth] for each in offered])
    return logits, np.array([each.accepted >= depth for each in offered])


def _survival(logits: NDArray[np.float64], scales: Sequence[float]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits / np.array(scales)).sum(axis=1))


def _calibration_error(predicted: NDArray[np.float64], happened: NDArray[np.bool_]) -> float:
    bins = np.minimum((predicted * _BINS).astype(np.int64), _BINS - 1)
    return float(np.abs(np.bincount(bins, predicted - happened)).sum() / len(predicted))
