"""`harness phases` and `harness compare`, beyond the oracles."""

import gzip
import json

import numpy as np
import pytest

from harness.cli import compare, phases
from harness.errors import UserError

AUTOLOAD = "torch_backend_autoload setting=0 effective=disabled torch_imported=true torch_npu_loaded=false"


def log_text(times, rank=0, first=1, autoload=AUTOLOAD):
    lines = ["[stamp] train commit=abc version=1", autoload]
    for step, ms in enumerate(times, start=first):
        spent = {"data": 1.0, "forward": ms - 1}
        lines += [
            f"step phase={name} start_ns=0 dur_ns={own * 1e6:.0f} rank={rank} step={step}"
            for name, own in spent.items()
        ]
    return "".join(f"{line}\n" for line in lines)


def write_run(folder, *ranks, lr=0.1, torch="2.13", started="2026-01-01", **options):
    for rank, times in enumerate(ranks):
        (own := folder / "diag" / f"rank{rank}").mkdir(parents=True)
        (own / "phases.log").write_text(log_text(times, rank, **options))
    facts = {"version": 1, "world_size": len(ranks), "versions": {"torch": torch}, "started": started}
    (folder / "run.json").write_text(json.dumps(facts | {"status": "finished"}))
    (folder / "config.yaml").write_text(f"seed: 0\noptim:\n  lr: {lr}\n")
    return folder


@pytest.fixture
def ask(capsys):
    def answer(command, *arguments):
        try:
            code = command.main(["--json", *map(str, arguments)]) or 0
        except SystemExit as ended:
            code = ended.code
        return {**json.loads(capsys.readouterr().out), "exit": code}

    return answer


def noisy(rng, ms, steps=100):
    """Neighbouring steps are alike, as on a real machine."""
    return ms * (1 + np.convolve(rng.normal(0, 0.03, steps + 4), np.ones(5), "valid") / 5**0.5)


SAVED_AS = {
    "crlf and a BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell's UTF-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "torchrun's prefix and colours": lambda text: "".join(
        f"[default0]:\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()
    ).encode(),
    "bad bytes and no last newline": lambda text: b"\xff\x80 noise\n" + text.rstrip().encode(),
    "lines run together": lambda text: text.replace("\nstep phase=forward", "step phase=forward").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, ask, form):
    text = log_text([90, 10, 12, 14])
    (plain := tmp_path / "plain.log").write_text(text)
    (saved := tmp_path / "saved.log").write_bytes(SAVED_AS[form](text))
    assert ask(phases, saved) == ask(phases, plain)


def test_after_a_resume_each_launch_has_a_cold_step_and_no_step_counts_twice(tmp_path, ask):
    (log := tmp_path / "phases.log").write_text(log_text([90, 10, 50, 50]) + log_text([90, 12, 14], first=3))
    assert ask(phases, log)["per_rank"]["0"]["total_ms"] == {"min": 10, "median": 12, "max": 14, "n": 3}
    assert ask(phases, log, "--keep-cold")["warm"] == 5


def test_a_step_counts_once_however_many_ranks_logged_it(tmp_path, capsys):
    phases.main([str(write_run(tmp_path, [90, 10, 12], [90, 11, 13]))])
    assert "3 steps on 2 ranks, 2 of them warm." in capsys.readouterr().out


@pytest.mark.parametrize("cut", [2, 20])
def test_a_line_cut_by_a_kill_is_left_out_and_named(tmp_path, ask, cut):
    (log := tmp_path / "phases.log").write_text(log_text([10] * 25)[:-cut])
    facts = ask(phases, log)
    assert (facts["per_rank"]["0"]["phases_ms"]["forward"]["max"], facts["ragged"]) == (9, ["forward"])
    assert facts["warnings"][0].endswith("phases.log:52.")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "Cannot read"),
        ("hello\n", "has no line like"),
        (log_text([10]), "--keep-cold"),
        ("bind phase=args start_ns=1 dur_ns=2\n", "host_orch"),
        (log_text([10, 10]).replace("version=1", "version=2"), "format version 2"),
    ],
)
def test_a_useless_log_gets_one_clear_error(tmp_path, text, words):
    if text:
        (tmp_path / "phases.log").write_text(text)
    with pytest.raises(UserError, match=words):
        phases.main([str(tmp_path / "phases.log")])


def test_a_logs_text_cannot_steer_the_terminal(tmp_path, capsys):
    (log := tmp_path / "a.log").write_text(log_text([10, 10]).replace("train", "\x1b]0;title\x07"))
    phases.main([str(log)])
    assert r"[stamp] \x1b]0;title\x07 commit=abc" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ms", "verdict", "code"), [(85, "faster", 0), (100, "no detectable change", 0), (115, "slower", 1)]
)
def test_verdicts_intervals_and_exit_codes(tmp_path, ask, ms, verdict, code):
    rng = np.random.default_rng(0)
    a = write_run(tmp_path / "a", noisy(rng, 100), noisy(rng, 100))
    b = write_run(tmp_path / "b", noisy(rng, ms, 80), noisy(rng, ms, 80), lr=0.2)
    result = ask(compare, a, b)
    assert (result["verdict"], result["exit"], result["min_of_sums_delta_ms"]) == (verdict, code, None)
    assert all(own["interval_ms"][0] < ms - 100 < own["interval_ms"][1] for own in result["per_rank"].values())
    assert result["config_difference"] == {"optim.lr": {"a": 0.1, "b": 0.2}}
    assert ask(compare, a, a)["verdict"] == "no detectable change"


def test_repeats_that_drift_show_no_change(tmp_path, ask):
    rng = np.random.default_rng(0)
    for trial in range(20):
        runs = [write_run(tmp_path / f"{trial}-{n}", noisy(rng, rng.normal(100, 4), 40)) for n in range(6)]
        assert ask(compare, *runs[::2], "--vs", *runs[1::2])["verdict"] == "no detectable change"


def test_every_pair_must_have_the_same_sign(tmp_path, ask):
    def verdict(name, *pairs):
        a, b = (
            [write_run(tmp_path / f"{name}{arm}{n}", [pair[arm]] * 9) for n, pair in enumerate(pairs)] for arm in (0, 1)
        )
        return ask(compare, *a, "--vs", *b)["verdict"]

    assert verdict("alike", *[(100, 120)] * 7, (100, 101)) == "slower"
    assert verdict("mixed", *[(100, 120)] * 7, (100, 99)) == "no detectable change"


def test_ranks_are_never_pooled(tmp_path, ask):
    a, b = write_run(tmp_path / "a", [10] * 9, [20] * 9), write_run(tmp_path / "b", [20] * 9, [10] * 9)
    result = ask(compare, a, b)
    assert [result["verdict"], *(own["verdict"] for own in result["per_rank"].values())] == [
        "slower",
        "slower",
        "faster",
    ]


@pytest.mark.parametrize(
    ("ranks", "change", "reason"),
    [
        (1, {"autoload": AUTOLOAD.replace("loaded=false", "loaded=true")}, "autoload state differs"),
        (1, {"autoload": ""}, "no autoload record"),
        (1, {"torch": "2.14"}, "torch version differs"),
        (2, {}, "world size differs"),
    ],
)
def test_unlike_runs_get_no_verdict_unless_forced(tmp_path, ask, ranks, change, reason):
    a, b = write_run(tmp_path / "a", [20] * 9), write_run(tmp_path / "b", *[[10] * 9] * ranks, **change)
    for place in ("", "diag/rank0/phases.log"):
        result = ask(compare, a / place, b / place)
        assert (result["verdict"], result["reason"], result["exit"]) == ("not comparable", reason, 3)
    assert ask(compare, a, b, "--force")["verdict"] == "faster"


def test_a_control_that_moved_and_arms_that_did_not_alternate_are_named(tmp_path, ask):
    runs = [
        write_run(tmp_path / str(day), [ms] * 9, started=f"2026-01-0{day}")
        for day, ms in enumerate([20, 20, 10, 10], 1)
    ]
    arms = [*runs[:2], "--vs", *runs[2:]]
    result = ask(compare, *arms, "--control", "data")
    assert (result["verdict"], "Alternate them." in result["notes"][0]) == ("faster", True)
    assert ask(compare, *arms, "--control", "forward")["reason"] == "the control phase moved"
    assert ask(compare, *arms, "--margin", "60")["verdict"] == "no detectable change"
    with pytest.raises(UserError, match="Did you mean data"):
        ask(compare, *arms, "--control", "dta")
