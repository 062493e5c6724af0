import numpy as np
import pytest

from harness.errors import UserError
from harness.losses.draft.decoding import calibration
from harness.losses.draft.decoding.benchmark import Benchmark
from harness.losses.draft.decoding.decoder import Decoded, DecodeOptions
from harness.losses.draft.decoding.rounds import Round


def rounds_of_a_head(scales, count, seed):
    """Its logits are the true ones times `scales`."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(1, 1.5, (count, len(scales)))
    accepted = (rng.random(logits.shape) < 1 / (1 + np.exp(-logits))).cumprod(axis=1).sum(axis=1)
    return [
        Round(0, [], list(row * scales), len(scales), passed, passed + 1)
        for row, passed in zip(logits, accepted, strict=True)
    ]


def answers(*rounds):
    return Benchmark(DecodeOptions(8), [Decoded([], 1.0, each) for each in rounds], [])


def test_the_fit_undoes_each_depths_distortion_on_other_rounds():
    scales = [3.0, 0.4, 1.0]
    fit = answers(rounds_of_a_head(scales, 8000, seed=0), rounds_of_a_head(scales, 6000, seed=1)).calibrate()
    assert fit["scales"] == pytest.approx(scales, rel=0.3)
    assert (fit["fitted_rounds"], fit["judged_rounds"]) == (8000, 6000)
    assert fit["error_after"] < 0.02 < 0.05 < fit["error_before"]


def test_a_fit_that_does_not_carry_over_is_shown_to_be_worse():
    fit = answers(rounds_of_a_head([4.0], 2000, seed=0), rounds_of_a_head([1.0], 2000, seed=1)).calibrate()
    assert fit["error_after"] > 3 * fit["error_before"]


def test_the_error_by_hand():
    sure = float(np.log(0.9 / 0.1))
    rounds = [Round(0, [], [sure, 0.0], 2, 2, 3), Round(0, [], [sure, 0.0], 2, 0, 1), Round(0, [], [0.0, 9], 1, 1, 2)]
    first = 2 / 3 * abs(0.9 - 0.5) + 1 / 3 * abs(0.5 - 1)
    second = abs(0.45 - 0.5)  # the third round never offered this depth
    assert calibration.error(rounds, [1, 1]) == pytest.approx((first + second) / 2)


def test_too_few_rounds_are_refused():
    with pytest.raises(UserError, match="--limit"):
        answers(rounds_of_a_head([1.0], 5, seed=0), []).calibrate()


def test_each_temperature_keeps_its_own_fit(tmp_path):
    path = tmp_path / "calibration.json"
    assert calibration.load(path) == {}
    for temperature, scales in ((0.0, [9.0]), (0.7, [2.0, 3.0]), (0.0, [0.5])):
        calibration.save(path, temperature, scales)
    assert calibration.load(path) == {0.0: (0.5,), 0.7: (2.0, 3.0)}


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 2, "scales": {}}'])
def test_a_damaged_file_is_named(tmp_path, text):
    (path := tmp_path / "calibration.json").write_text(text)
    with pytest.raises(UserError, match=r"calibration\.json cannot be read"):
        calibration.load(path)
