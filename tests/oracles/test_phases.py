"""`harness phases` and `harness compare` against logs whose answers are known."""

import json

import pytest

from harness.cli import compare, phases
from tests.support.oracles import ORACLES

pytestmark = pytest.mark.oracle

FOLDER = ORACLES / "phases"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def assert_matches(found, expected, where):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key, value in expected.items():
            assert_matches(found[key], value, f"{where}.{key}")
    else:
        assert found == (pytest.approx(expected, abs=1e-6) if isinstance(expected, float) else expected), where


@pytest.mark.parametrize("name", EXPECTED["logs"])
def test_statistics(name, capsys):
    expected = EXPECTED["logs"][name]
    phases.main(["--json", str(FOLDER / name), *(f"--{key}={value}" for key, value in expected["options"].items())])
    found = json.loads(capsys.readouterr().out)
    assert_matches({key: found[key] for key in expected}, expected, name)


@pytest.mark.parametrize("case", EXPECTED["comparisons"], ids=lambda case: f"{case['a']}-{case['b']}")
def test_comparisons(case, capsys):
    try:
        code = compare.main(["--json", str(FOLDER / case["a"]), str(FOLDER / case["b"])])
    except SystemExit as ended:
        code = ended.code
    found = json.loads(capsys.readouterr().out)
    assert (found["verdict"] != "not comparable") == (code != 3) == case["comparable"]
    keys = [key for key in ("comparable", "reason", "median_delta_ms", "min_of_sums_delta_ms") if key in case]
    assert_matches({key: found[key] for key in keys}, {key: case[key] for key in keys}, case["b"])
    if "wrong_sum_of_mins_delta_ms" in case:
        assert found["verdict"] != ("faster" if case["wrong_sum_of_mins_delta_ms"] < 0 else "slower")
