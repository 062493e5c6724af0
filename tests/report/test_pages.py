"""Every page, from files alone and in a real browser."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from harness.cli import report
from harness.diag.stragglers.report import Detector
from harness.diag.timeline.merge import read_timeline, write_trace
from harness.errors import UserError
from harness.io.run_folder import DiagDir, RunFolder
from harness.io.sweep_folder import JobEntry, SweepFolder
from harness.report.page import charts
from harness.report.page.charts import Curve, line_chart
from harness.report.page.ranks import Busy, heat_map
from harness.report.page.run import write_run_report
from harness.report.page.sweep import write_sweep_report
from harness.report.page.timeline import timeline_view
from harness.trace import scope
from tests.diag.toy import dep_gen, run_steps, scope_stats, train_once
from tests.support.browser import HOSTILE, chromium, needs_chromium
from tests.support.launch import run, write_lines


def write_run(folder, steps=40, ranks=2, interval=10, seed=0, score=1, **facts):
    """A run whose last rank gets its data late from halfway on, with hostile text wherever a user's text goes."""
    (diag := folder / "diag").mkdir(parents=True)
    machines = [{"host": HOSTILE, "device_name": "cpu"}] * ranks
    record = {"version": 1, "status": "finished", "world_size": ranks, "backend": "gloo", "precision": "fp32"}
    record |= {"hardware": machines, "command": [HOSTILE], "data": {"skipped": 7}}
    record |= {"quality": {"metric": "eval/score", "higher_is_better": True}}
    (folder / "run.json").write_text(json.dumps(record | facts))
    (folder / "config.yaml").write_text(json.dumps({"seed": seed, "loss": {"name": HOSTILE}, "path": "${oc.env:HOME}"}))
    rng = np.random.default_rng(seed)
    rows = [
        {"step": step, "train/loss": 1 + 9 / step**0.3 + rng.normal(0, 0.1), f"train/{HOSTILE}": 1, "data/examples": 8}
        | {"time/step": 0.1, "train/skipped_steps": int(step > 2), "train/grad_norm": None if step == 3 else 1.0}
        | ({"eval/score": score * step / steps} if step % interval == 0 else {})
        for step in range(1, steps + 1)
    ]
    write_lines(folder / "metrics.jsonl", rows)
    detector, reports = Detector([HOSTILE] * ranks, 0.1), []
    for step in range(interval, steps + 1, interval):
        times = np.abs(rng.normal([0.01, 0.08, 0, 0.01, 0, 9], [0.001, 0.002, 0, 0.001, 0, 0], (ranks, 14, 6)))
        times[-1, :, 0] += 0.04 * (2 * step > steps)
        reports.append(detector.report(step, times, {HOSTILE: [0.01] * ranks}))
    write_lines(diag / "stragglers.jsonl", reports)
    for rank in range(ranks):
        (diag / f"rank{rank}").mkdir()
        (diag / f"rank{rank}" / "phases.log").write_text(
            "".join(
                f"step phase={phase} start_ns=0 dur_ns={ns} rank={rank} step={step}\n"
                for step in range(max(steps - 1000, steps // 2), steps + 1)
                for phase, ns in (("data", 10**7), ("forward", 3 * 10**7), ("backward", 5 * 10**7), ("wait", 10**7))
            )
        )
    (media := folder / "media" / "eval-samples").mkdir(parents=True)
    (media / "step9.json").write_text(json.dumps({"version": 1, "rows": [{"text": "an older sample"}]}))
    (media / "step10.json").write_text(json.dumps({"version": 1, "rows": [{"text": f"said {HOSTILE}"}]}))
    Image.new("RGB", (8, 8)).save(media / "step10.png")
    return folder


def write_sweep(folder):
    """Two seeds of one setting, one of another, and a job that died before it had a folder."""
    jobs = [(f"{HOSTILE} seed=0", 1.99), (f"{HOSTILE} seed=1", 2.01), ("loss=other", 1.5)]
    entries = [JobEntry(job, name, str(job), {}) for job, (name, _) in enumerate(jobs)]
    for job, (_, score) in enumerate(jobs):
        write_run(folder / str(job), seed=job, score=score)
    SweepFolder(folder).write_job_list([*entries, JobEntry(3, "loss=last", "3", {}, "was killed")])
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """The pages of a step that runs inside a scope with a hostile name."""
    diag, model = tmp_path_factory.mktemp("diag"), nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))
    model.forward = scope(HOSTILE)(model.forward)
    inputs = torch.ones(3, 4)
    run_steps([*scope_stats(diag, model), *dep_gen(diag, model)], lambda: train_once(model, inputs))
    return diag / "rank0"


@needs_chromium
def test_the_browser_notices_errors_and_requests(browser, tmp_path):
    (page := tmp_path / "bad.html").write_text(f'<link rel="stylesheet" href="absent.css"><script>oops(){HOSTILE}')
    complaints = str(browser.open(page).complaints())
    assert all(words in complaints for words in ("injected script ran", "oops is not defined", "absent.css"))


@needs_chromium
def test_a_runs_page(browser, tmp_path):
    resumes = [{"step": 20, "world_size": 2, "at": "2026-01-01"}]
    write_run(tmp_path, status="failed", error=f"rank 1: {HOSTILE}", resumes=resumes)
    (tmp_path / "diag" / "hang_report.json").write_text(json.dumps({"verdict": "Rank 1 is stuck.", "culprits": [1]}))
    text = browser.open(write_run_report(RunFolder(tmp_path))).text()
    verdicts = browser.evaluate("[...document.querySelectorAll('#verdicts > *')].map(each => each.innerText)")
    starts = [f"Failed after step 40. rank 1: {HOSTILE}", "The watchdog reported: Rank 1 is stuck."]
    starts += [
        f"Straggler: rank 1 on {HOSTILE} gets its data late.",
        "Skipped steps: 1.",
        "Resumed after step 20",
    ]
    assert [verdict[: len(start)] for verdict, start in zip(verdicts, starts, strict=True)] == starts
    assert all(words in text for words in (f"said {HOSTILE}", "examples\t320", "skipped\t7", "${oc.env:HOME}"))
    assert "an older sample" not in text
    assert browser.evaluate("document.images[0].naturalWidth") == 8
    links = browser.evaluate("[...document.links].map(link => link.getAttribute('href'))")
    assert "diag/rank1/phases.log" in links
    assert all((tmp_path / link).is_file() or browser.evaluate(f"!!document.querySelector('{link}')") for link in links)
    x, y = browser.evaluate("(({x, y}) => [x + 100, y + 50])(document.querySelector('.chart').getBoundingClientRect())")
    browser.mouse("Moved", x, y)
    assert browser.evaluate("reading.innerText").startswith("training at ")
    assert browser.complaints() == []


@needs_chromium
def test_samples_show_how_each_answer_changed(browser, tmp_path):
    (media := write_run(tmp_path) / "media" / "eval-answers").mkdir()
    for step in range(0, 1001, 10):
        rows = [{"step": step, "prompt": HOSTILE, "answer": f"{step}\n{HOSTILE}", "reference": "<b>Four</b>"}]
        rows += [{"step": step, "prompt": "Dropped" if step < 1000 else "Added", "answer": "", "reference": "No"}]
        (media / f"step{step}.json").write_text(json.dumps({"version": 1, "rows": rows}))
    text = browser.open(write_run_report(RunFolder(tmp_path))).text()
    shown = "[...document.querySelectorAll('.sample > .answers > *')].map(each => each.innerText)"
    first = [f"Step 0\n0\n{HOSTILE}", f"Step 1,000\n1000\n{HOSTILE}", "In the data\n<b>Four</b>"]
    assert browser.evaluate(shown) == [*first, "Step 1,000\nempty", "In the data\nNo"]
    assert browser.evaluate("document.querySelectorAll('.sample details .answer').length") == 10
    assert "Dropped" not in text
    assert text.count("<b>Four</b>") == 1
    assert browser.complaints() == []


@needs_chromium
def test_a_sweeps_page(browser, tmp_path, capsys):
    report.main([str(write_sweep(tmp_path))])
    assert capsys.readouterr().out.count("report.html") == 4
    text = browser.open(tmp_path / "report.html").text()
    assert "3 of 4 jobs finished. 1 failed." in text
    assert f"Best: {HOSTILE}. eval/score is 2, ahead of loss=other by 0.5. With one seed" in text
    assert "seed\t0\t1\t2" in text
    assert text.index(f"Jobs 0, 1, 2. Straggler: rank 1 on {HOSTILE} gets its data late.") < text.index("Best:")
    links = browser.evaluate("[...document.links].map(link => link.getAttribute('href'))")
    assert set(links) == {f"{job}/report.html" for job in range(3)}
    assert browser.complaints() == []


@needs_chromium
def test_the_scope_stats_page_leads_with_the_peak(browser, traced):
    text = browser.open(traced / "scope_stats.html").text()
    assert text.index("set the peak") < text.index("Self ms") < text.rindex(HOSTILE)
    assert browser.complaints() == []


@needs_chromium
def test_the_graph_folds_pans_zooms_and_searches(browser, traced):
    def labels():
        return browser.evaluate("[...document.querySelectorAll('#scene text')].map(text => text.textContent)")

    def drag(x, y, distance=0):
        browser.mouse("Pressed", x, y)
        browser.mouse("Moved", x + distance, y)
        browser.mouse("Released", x + distance, y)

    def edges(mode):
        return browser.evaluate(f"byId('edges').value = '{mode}', draw(), scene.querySelectorAll('path').length")

    browser.open(traced / "deps.html")
    assert f"\N{MINUS SIGN} {HOSTILE}" in labels()
    assert edges("omitted") < edges("reduced") <= edges("full")
    browser.evaluate("byId('fold').click()")
    assert labels()[::2] == ["+ forward", "+ backward"]
    corner = "(({x, y}) => [x + 9, y + 9])(scene.querySelector('rect').getBoundingClientRect())"
    x, y = browser.evaluate(corner)
    drag(x, y, 60)
    assert (browser.evaluate(corner), len(labels())) == ([pytest.approx(x + 60), y], 4)
    drag(x + 60, y)
    assert "+ 11" in labels()
    zoom = browser.evaluate("view.zoom")
    browser.evaluate("canvas.dispatchEvent(new WheelEvent('wheel', {deltaY: -200}))")
    assert browser.evaluate("view.zoom") > zoom

    browser.evaluate("byId('search').focus()")
    browser.call("Input.insertText", text="addmm 7.weight")
    assert browser.evaluate("byId('panel').innerText").startswith("1 found")
    browser.evaluate("document.querySelector('#panel a').click()")
    assert ("\N{MINUS SIGN} 7" in labels(), HOSTILE in browser.evaluate("byId('panel').innerText")) == (True, True)
    assert browser.complaints() == []


@pytest.mark.slow
@needs_chromium
def test_100_000_steps_on_64_ranks(browser, tmp_path):
    page = write_run_report(RunFolder(write_run(tmp_path, steps=100_000, ranks=64, interval=50)))
    assert page.stat().st_size < 2_000_000
    assert "Straggler: rank 63" in browser.open(page).text()
    assert browser.evaluate("document.querySelector('#heat g').lastElementChild.textContent").startswith(
        "rank 63, step 100,000"
    )
    assert browser.complaints() == []


def test_axes_have_units_and_a_rank_keeps_its_colour():
    steps = np.arange(3.0)
    metrics = {f"ranks/wait_ms/{name}": Curve(steps, 100 * steps) for name in ("max", "rank1", "rank3")}
    ranks, seconds = charts.section(metrics | {"time/step": Curve(steps, steps)}, "ranks/", "time/")
    assert [(line.label, line.colour) for line in ranks.lines] == [("rank 1", "r1"), ("rank 3", "r3")]
    assert (ranks.y_ticks[-1][1], seconds.y_ticks[-1][1], seconds.x_unit) == ("200 ms", "2 s", "step")


def test_the_timeline_shows_who_waited_for_whom_whatever_the_hosts_clocks(tmp_path):
    spans = [
        [("data", 1), ("wait", 41), ("forward", 30), ("wait", 2)],
        [("data", 40), ("wait", 2), ("forward", 10), ("wait", 22)],
    ]
    for rank, own in enumerate(spans):
        (folder := DiagDir(tmp_path).rank(rank)).path.mkdir()
        steps = [
            {"step": step, "spans": [[phase, [], 1000 * ms] for phase, ms in own]} for step in (7 + rank, 8 + rank)
        ]
        folder.timeline.write_text(json.dumps({"version": 1, "world_size": 2, "steps": steps}))
    spans = read_timeline(DiagDir(tmp_path))
    events = json.loads(write_trace(tmp_path / "trace.json", spans).read_text())["traceEvents"]
    waits = [
        (each["pid"] - 1, each["name"], each["ts"], each["dur"]) for each in events if "for" in each["name"].split()
    ]
    assert waits == [(0, "waits for rank 1", 1000, 41_000), (1, "waits for rank 0", 52_000, 22_000)]
    assert [(each["pid"] - 1, each["ts"]) for each in events if each["ph"] == "s"] == [(1, 40_000), (0, 72_000)]
    assert timeline_view(spans).awaited == (1, 39)


def test_a_long_curve_keeps_its_spike_and_a_flat_or_empty_one_still_draws():
    steps = np.arange(100_000.0)
    chart = line_chart("loss", {"a": Curve(steps, 1.0 + 99 * (steps == 4321))})
    assert f",{chart.y(100):g}" in chart.lines[0].band
    assert len(chart.lines[0].readings) < 300
    assert line_chart("flat", {"a": Curve(steps[:1], steps[:1])}).y_ticks
    assert line_chart("nothing", {"a": Curve(steps[:2], np.full(2, np.nan))}) is None


def test_the_heat_map_shows_a_rows_worst_rank_and_survives_a_change_of_ranks():
    heat = heat_map([Busy(10, [100.0] * 255 + [150.0]), Busy(20, [100.0, 125.0])])
    assert (len(heat.rows), heat.rows[-1]) == (64, "252-255")
    assert [tuple(cell) for cell in heat.cells if cell.excess] == [(0, 63, 0.5), (1, 0, 0.25)]


def test_a_run_that_recorded_nothing_or_was_killed_mid_line_gets_a_page(tmp_path):
    (tmp_path / "run.json").write_text('{"version": 1, "status": "running"}')
    assert "Killed after step 0." in write_run_report(RunFolder(tmp_path)).read_text()
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "train/loss": 2}\n{"step": 2, "tra')
    page = write_run_report(RunFolder(tmp_path)).read_text()
    assert ("after step 1." in page, "is missing" in page) == (True, False)


@pytest.mark.parametrize("damage", ["[1]\n", "{oops\n", '{"version": 2}\n', '{"version": 1}\n'])
@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "diag/stragglers.jsonl", "diag/timings.jsonl", "diag/rank0/deps.json"]
)
def test_a_damaged_file_is_named_and_costs_only_its_own_part(tmp_path, name, damage):
    (write_run(tmp_path) / name).write_text(damage)
    with pytest.raises(UserError, match=name.rpartition("/")[2]):
        report.main([str(tmp_path)])
    assert "Time per phase" in (tmp_path / "report.html").read_text()


def test_a_wrong_folder_or_sweep_file_gets_one_clear_error(tmp_path):
    write_run(tmp_path / "mine")
    with pytest.raises(UserError, match=r"Did you mean .*mine"):
        report.main([str(tmp_path)])
    (tmp_path / "sweep.json").write_text('{"version": 1}')
    with pytest.raises(UserError, match=r"sweep\.json is damaged"):
        write_sweep_report(SweepFolder(tmp_path))


def test_the_commands_import_no_torch(tmp_path):
    log = write_sweep(tmp_path) / "0"
    commands = [["report", str(tmp_path)], ["phases", str(log)], ["compare", str(log), str(log), "--force"]]
    code = f"import sys; from harness.cli.main import main; [*map(main, {commands})]; print('torch' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout.endswith("False\n")


def test_hundreds_of_experts_make_three_lines():
    steps = np.arange(3.0)
    metrics = {f"eval/expert_load_{n}": charts.Curve(steps, steps + n) for n in range(1, 130)}
    rows = {row["metric"]: row["latest"] for row in charts.evaluation_rows(metrics)}
    assert rows == {"expert_load: highest": 131, "expert_load: median": 67, "expert_load: lowest": 3}
    (chart,) = charts.section(metrics, "eval/")
    assert [line.label for line in chart.lines] == ["highest", "median", "lowest"]
