"""What the release at commit 9190802 stored or promised still works, with its numbers. `make.py` made the fixtures."""

import json
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.config.compose import Composer
from harness.config.targets import BUILTIN_TARGETS, OLD_PATHS
from harness.errors import UserError
from harness.io.run_folder import RunRecord
from harness.run.resume import check_settings
from harness.run.spec import load_config, load_recorded_job
from tests.releases import make
from tests.support.launch import TRAIN, run, run_json, run_ranks

COMMAND = [sys.executable, "-c", "from harness.cli.main import main; main()"]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpacks the fixtures into the working directory, as if the release had run there."""
    with tarfile.open(make.HERE / "9190802.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for record in tmp_path.rglob("run.json"):
        record.write_text(record.read_text().replace(str(make.RECORDED_ROOT), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_same_numbers(folder, rows):
    """Up to the rounding of another processor."""
    found = make.numbers(Path(folder))
    assert len(found) == len(rows) == 7
    for ours, theirs in zip(found, rows, strict=True):
        # Before DPO's first update all rewards are 0, so rounding decides which is higher.
        tied = {key: ours[key] for key in ours if "reward_accuracy" in key and ours["step"] <= 1}
        since = "eval/(accepted_length|decode_|knn_accuracy_(low|high)|patch_locality)"  # not measured by the release
        added = {key: ours[key] for key in ours.keys() - theirs.keys() if re.match(since, key)}
        assert ours == pytest.approx(theirs | tied | added, rel=1e-3, abs=1e-4)


def printed_json(capsys, *arguments):
    main(list(arguments))
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", make.STOPPED)
def test_a_stopped_run_resumes(expected, name):
    run_ranks(2, TRAIN, f"resume={name}")
    record = run_json(Path(name))
    assert (record["status"], record["resumes"][0]["step"], record["resumes"][0]["changed"]) == ("finished", 3, [])
    assert_same_numbers(name, expected["resumed"][name])


@pytest.mark.parametrize(
    ("name", "override", "refused"),
    [
        ("ibot", "loss.koleo_group_size=4", "loss.koleo_group_size (null -> 4)"),
        ("ibot", "loss.gram.weight=1", "loss.gram.weight (0.0 -> 1)"),
        ("ibot", "loss.koleo_group_size=null", None),
        ("fsdp", "adapter=lora", "adapter.kind (none -> lora)"),
        ("fsdp", "data.rewritten_turns=skip", "data.rewritten_turns (split -> skip)"),
        ("fsdp", "log.every=5", None),
    ],
)
def test_a_key_that_a_run_lacks_is_compared_with_its_old_behaviour(expected, name, override, refused):
    record = RunRecord.open(Path(name))
    job = load_recorded_job(record, [f"resume={name}", override])
    if refused:
        with pytest.raises(UserError, match=re.escape(refused)):
            check_settings(record, job.config, job.settings, strict=False)
    else:
        changes = check_settings(record, job.config, job.settings, strict=False)
        assert [each.key for each in changes] == ["log.every"] * override.startswith("log.")


@pytest.mark.parametrize("name", make.MISREAD)
def test_a_run_whose_data_was_misread_resumes_and_says_so(expected, name):
    for file in [Path("history.jsonl"), Path("cells.csv"), *Path("shards").iterdir()] * (name != "alpaca"):
        file.touch()  # as after a copy to another machine
    done = run_ranks(1, TRAIN, f"resume={name}")
    record = run_json(Path(name))
    assert record["status"] == "finished"
    assert re.search(r"misread its data.*tokens [\d,]+ -> [\d,]+", record["resumes"][0]["data"])
    assert (done.stdout + done.stderr).count("misread its data") == 1


def test_other_data_is_not_taken_for_a_corrected_reading(expected):
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("It is 4", "It is 5"))
    os.utime(shutil.copy("chats.jsonl", "older.jsonl"), (0, 0))
    for overrides in ([], ["data.path=older.jsonl"]):
        done = run_ranks(1, TRAIN, "resume=fsdp", *overrides, check=False)
        assert done.returncode
        assert "The data is not what the run in" in done.stderr


def test_an_fsdp_checkpoint_resumes_on_one_rank_from_another_folder(expected):
    run_ranks(1, TRAIN, "resume=../fsdp", cwd="model")
    assert_same_numbers("fsdp", expected["resumed"]["fsdp"])


def test_a_half_done_sweep_skips_resumes_and_starts_its_jobs(expected):
    first = Path("sweep/0/metrics.jsonl").read_bytes()
    assert "1 finished and are skipped, 1 continue" in run_ranks(1, TRAIN, *make.SWEEP).stdout
    assert Path("sweep/0/metrics.jsonl").read_bytes() == first
    assert [len(run_json(Path("sweep", job))["resumes"]) for job in "012"] == [0, 1, 0]
    for job, rows in enumerate(expected["sweep"]):
        assert_same_numbers(f"sweep/{job}", rows)


def test_a_sweep_grows_and_its_jobs_keep_their_numbers(expected):
    grown = [each.replace("seed=0,1,2", "seed=3,1,0") for each in make.SWEEP]
    assert "1 finished and are skipped, 1 continue" in run_ranks(1, TRAIN, *grown).stdout
    assert [run_json(Path("sweep", job))["sweep"]["name"] for job in "012"] == ["seed=0", "seed=1", "seed=3"]


def test_every_run_exports_the_same_tensors(expected):
    # In a new process: this one may have imported today's examples/own, whose module has the same name.
    commands = [["export", name, "--output", f"{name}-export"] for name in expected["exports"]]
    run([sys.executable, "-c", f"from harness.cli.main import main; [*map(main, {commands})]"])
    for name, tensors in expected["exports"].items():
        assert make.tensor_digests(Path(f"{name}-export")) == tensors, name


@pytest.mark.parametrize("name", ["draft", "finished"])
def test_a_draft_decodes_the_same_answers(expected, name, capsys):
    ours, theirs = printed_json(capsys, "decode", name, *make.DECODE), expected["decoded"][name]
    assert ours.keys() >= theirs.keys()
    assert [key for key in theirs if ours[key] != theirs[key] and not re.search("speedup|per_second", key)] == []


@pytest.mark.slow
def test_runs_evaluate_to_their_own_numbers(expected):
    run_ranks(1, TRAIN, "loss=domino", "init_from=finished", *make.FINISHED[1:], *make.COMMON, "hydra.run.dir=new")
    assert make.numbers(Path("new"))[0]["eval/loss"] != make.numbers(Path("finished"))[0]["eval/loss"]
    for name in (*make.STOPPED, "finished"):  # in new processes, for the module of the release's example
        found = json.loads(run_ranks(1, "-m", "harness.cli.evaluate", "--json", name).stdout)
        wanted = {key: value for key, value in make.numbers(Path(name))[-1].items() if "train/" not in key}
        assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-4), name


def test_reports_are_rebuilt(expected):
    stragglers = Path("finished/diag/stragglers.jsonl")
    recorded = stragglers.read_text()
    for path in [stragglers, *Path().rglob("report.html")]:
        path.unlink()
    for name in (*make.STOPPED, "finished", "sweep"):
        main(["report", name])
        assert "Part of this page is missing" not in Path(name, "report.html").read_text()
    assert stragglers.read_text() == recorded
    assert "Finished 6 steps." in Path("finished/report.html").read_text()
    assert [job["status"] for job in json.loads(Path("sweep/sweep.json").read_text())["jobs"]] == [
        "finished",
        "killed",
    ]


def test_runs_compare_as_they_did(expected, capsys):
    ours = printed_json(capsys, "compare", "--json", "--margin", "1000", "draft", "finished")
    theirs = expected["compared"]
    theirs["config_difference"]["loss._target_"] = {"a": "dspark", "b": "domino"}
    assert {key: value for key, value in ours.items() if key != "quality"} == theirs


def test_an_old_run_and_its_repeat_differ_in_no_target(expected, capsys):
    run_ranks(2, TRAIN, "repeat=finished", "hydra.run.dir=again")
    assert_same_numbers("again", make.numbers(Path("finished")))
    compared = printed_json(capsys, "compare", "--json", "--force", "--margin", "1e6", "finished", "again")
    assert compared["config_difference"].keys() <= {"repeat", "commit", "data.template_date"}  # the old run's day


@pytest.mark.slow
@pytest.mark.parametrize("name", [*make.STOPPED, "finished"])
def test_a_run_reruns(expected, name):
    printed = run([*COMMAND, "rerun", name]).stdout
    assert "The losses matched" in printed
    assert not re.search("has other weights|gives other examples", printed)


def test_the_data_has_the_same_fingerprint_with_the_old_cache_and_without(expected, capsys):
    stores = set(os.listdir("cache/tokens"))  # noqa: PTH208
    assert Path(expected["data"].pop("cache")).name in stores
    for _ in range(2):
        ours = printed_json(capsys, "data", "--json", "loss=sft", *make.CHATS, *make.COMMON)
        assert {key: ours[key] for key in expected["data"]} == expected["data"]
        shutil.rmtree("cache")


def test_the_example_of_the_release_passes_verify(expected):
    assert "workshop: Workshop" in Path("own-code/focal.py").read_text()
    verify = ["verify", "--json", "--config-dir", "own-code/conf", "loss=focal", "model=tiny", *make.CHATS[1:]]
    assert json.loads(run([*COMMAND, *verify]).stdout)["passed"]


def test_public_names_keep_their_attributes_and_parameters(expected):
    today = make.public_api()
    assert expected["api"].keys() - today.keys() == set()
    changed = {name for name, old in expected["api"].items() if today[name][: len(old)] != old}
    assert changed == {"LossConfig.build"}  # abstract, and called by position: an override names its own parameter


@pytest.mark.parametrize(("path", "name"), OLD_PATHS.items())
def test_a_users_config_file_may_name_an_old_path(tmp_path, path, name):
    group = {"text": "data", "images": "data", "vit": "model"}.get(name, "loss" if ".losses." in path else "collator")
    loss = name if group == "loss" else "ibot" if name in ("images", "multicrop", "vit") else "sft"
    choices = [f"loss={loss}", *[f"collator={name}"] * (group == "collator")]
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/old.yaml").write_text(f"# @package _global_\n{group}:\n  _target_: {path}\n")
    composer = Composer(config_dir=str(tmp_path))
    assert composer.compose([*choices, "experiment=old"]) == composer.compose(choices)
    assert type(getattr(load_config([*choices, "experiment=old"], composer), group)) is BUILTIN_TARGETS[name]


def test_config_classes_written_as_the_docs_of_the_release_said(tmp_path):
    (tmp_path / "old_style.py").write_text(
        "from dataclasses import dataclass\n"
        "import harness.data.batch, harness.data.loader_config\n"
        "from harness.losses.config import LossConfig, Quality, Workshop\n"
        "from harness.data.collators import SingleCollator\n"
        "from tests.support.own.parts import Bigram\n"
        "@dataclass(frozen=True)\n"
        "class Mine(harness.data.loader_config.CollatorConfig):\n"
        "    limit: int\n"
        "    def build(self):\n"
        "        return SingleCollator()\n"
        "@dataclass(frozen=True)\n"
        "class MyLoss(LossConfig):\n"
        "    width: int\n"
        "    chunk_size: int\n"
        "    def build(self, workshop: Workshop):\n"
        "        workshop.world.meet('a download')\n"
        "        return Bigram('none', self.width)\n"
    )
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss/mine.yaml").write_text("_target_: old_style.MyLoss\nwidth: 2\nchunk_size: 1\n")
    collator = ["collator=single", "collator._target_=old_style.Mine", "+collator.limit=4"]
    small = ["model=tiny", "train.steps=2", "train.stop_after=1", "wandb.mode=disabled", "hydra.run.dir=run"]
    run_ranks(1, TRAIN, "--config-dir", ".", "loss=mine", *collator, *small, cwd=tmp_path)
    run_ranks(1, TRAIN, "resume=run", "loss.chunk_size=2", cwd=tmp_path)
    assert run_json(tmp_path / "run")["status"] == "finished"
