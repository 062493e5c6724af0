"""A full disk, a limit on file sizes, a cache that is read-only or gone, and the permissions of exports."""

import os
import re
import shutil
import stat
import subprocess

import pytest

from harness.cli.main import main
from harness.engine import checkpoint_state
from harness.io.checkpoints import Checkpoint
from tests.support.launch import (
    OWN,
    OWN_CONF,
    TRAIN,
    read_lines,
    run,
    run_json,
    run_ranks,
    torchrun_command,
    write_lines,
)
from tests.support.live import SMALL, at_gate, gate, paste

SFT = ["loss=sft", "model=tiny", "train.steps=3", "data.eval_max_examples=2", "loader.batch_size=2"]
HERE = ["wandb.mode=disabled", "hydra.run.dir=run"]


def results(folder):
    rows = read_lines(folder / "metrics.jsonl")
    numbers = [{name: row[name] for name in row if name.startswith(("step", "train/", "eval/"))} for row in rows]
    return numbers, read_lines(folder / "diag/indices.jsonl")


def restricted(tmp_path, statement):
    """A script that runs `statement`, then trains."""
    script = tmp_path / "restricted.py"
    script.write_text(f"import ctypes, resource\nfrom harness.cli.train import main\n{statement}\nmain()\n")
    return script


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_an_export_over_the_file_size_limit_leaves_a_checkpoint_that_finishes_the_run(tmp_path, parallel):
    job = [*SFT, *HERE, f"parallel={parallel}"]
    run_ranks(2, TRAIN, *job, "hydra.run.dir=whole", cwd=tmp_path)
    limit = max(path.stat().st_size for path in tmp_path.glob("whole/export/*.safetensors")) - 1
    script = restricted(tmp_path, f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))")
    done = run_ranks(2, script, *job, cwd=tmp_path, check=False)
    assert (done.returncode, done.stderr.count("Error"), "Traceback" in done.stderr) == (1, 1, False)
    assert "The export could not be written: File too large. Step 3 is saved." in done.stderr
    assert done.stderr.endswith("harness train \"resume='run'\"\n")
    assert list(tmp_path.glob("run/*export*")) == []
    assert Checkpoint.at(tmp_path / "run/checkpoints/step-000003").damage() is None

    finished = run_ranks(2, TRAIN, "resume=run", cwd=tmp_path)
    assert "Finished 3 steps" in finished.stdout
    assert results(tmp_path / "run") == results(tmp_path / "whole")
    for path in tmp_path.glob("whole/export/*"):
        assert (tmp_path / "run/export" / path.name).read_bytes() == path.read_bytes()


def test_an_export_that_raises_loses_nothing_either(train, tmp_path, monkeypatch):
    train(*SMALL, *HERE, "hydra.run.dir=whole")
    with monkeypatch.context() as broken:
        broken.setattr("harness.models.trainable.save_file", lambda *_: 1 / 0)
        assert re.search(r"ZeroDivisionError.*Step 12 is saved", train(*SMALL, *HERE)[1])
        assert re.search(r"ZeroDivisionError.*Step 12 is saved", train("resume=run")[1])
    assert train("resume=run")[0] == 0
    assert results(tmp_path / "run") == results(tmp_path / "whole")


@pytest.mark.slow
def test_a_save_that_fails_without_naming_its_cause_is_rescued_each_time(train, tmp_path, monkeypatch):
    def write(tensors, folder, *arguments, **options):
        if "rescued" not in str(folder.relative_to(tmp_path)):
            raise OSError("unexpected pos 704 vs 598")
        return real(tensors, folder, *arguments, **options)

    real = checkpoint_state.write
    monkeypatch.setattr(checkpoint_state, "write", write)
    for _ in range(2):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        printed = train(*SMALL, *HERE, "checkpoint.every=4", "+data.cache_dir=cache")[1]
        (saved,) = map(Checkpoint.at, tmp_path.glob("run/checkpoints/*"))
        assert f"Step {saved.step} could not go in" in printed
        assert (saved.step, saved.damage()) == (read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"], None)


MOUNT = ["unshare", "--map-root-user", "--mount", "bash", "-c"]
FILLER = """
import os
from harness.api import Observer
class Filler(Observer):
    def __init__(self, world, step: int):
        self.step = step if world.is_main and not os.path.exists("filled") else None
    def on_step(self, record):
        if record.step == self.step:
            os.system("touch filled; cat /dev/zero > 'small disk/other' 2> /dev/null")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "The export could not be written: No space left on device. Step 3 could not go"),
        (["train.stop_after=2", "parallel=fsdp"], "Step 2 could not go in the run's folder, so it is saved in"),
        (["train.steps=40"], "could not go in the run's folder, so it is saved in"),
    ],
    ids=["export", "checkpoint", "metrics"],
)
def test_on_a_disk_that_is_really_full_one_message_gives_the_command_that_finishes(tmp_path, more, message):
    (tmp_path / "small disk").mkdir()
    mount = "mount -t tmpfs -o size=64m none 'small disk'"
    if not shutil.which("unshare") or run([*MOUNT, mount], cwd=tmp_path, check=False).returncode:
        pytest.skip("This machine lets no user mount a file system.")
    (tmp_path / "filler.py").write_text(FILLER)
    filler = ["+observers.x._target_=filler.Filler", "+observers.x.step=2", "'hydra.run.dir=small disk/run'"]
    script = f"""{mount}
        harness train {" ".join([*SFT, *more, *filler])} 2> errors
        cp -a 'small disk/run' failed; rm 'small disk/other'
        eval "$(tail -n 1 errors)" && cp -a 'small disk/run' run"""
    paste(f'{" ".join(MOUNT)} "$SCRIPT"', tmp_path, SCRIPT=script, HARNESS_CACHE=str(tmp_path / "cache"))
    errors = (tmp_path / "errors").read_text()
    assert (len(re.findall("^Error:", errors, re.M)), message in errors, "Traceback" in errors) == (1, True, False), (
        errors
    )
    assert (run_json(tmp_path / "failed")["status"], list(tmp_path.glob("failed/*export*"))) == ("failed", [])
    assert message in run_json(tmp_path / "failed")["error"]
    record = run_json(tmp_path / "run")
    assert (record["status"], list(tmp_path.glob("cache/rescued*/*"))) == ("finished", [])
    assert [row["step"] for row in read_lines(tmp_path / "run/metrics.jsonl")] == list(range(record["steps"] + 1))
    assert f"Step {record['resumes'][0]['step']} could not go" in errors
    assert len(read_lines(tmp_path / "run/diag/indices.jsonl")) == record["steps"]


@pytest.mark.slow
def test_exports_follow_the_umask(train, tmp_path):
    def modes(name):
        return {stat.S_IMODE(path.stat().st_mode) for path in [tmp_path / name, *(tmp_path / name).rglob("*")]}

    earlier = os.umask(0o027)
    try:
        train(*SFT, *HERE, "loss=dflash", "loss.decode_prompts=0")
        os.umask(0o022)
        main(["export", "run", "--output", "served"])
    finally:
        os.umask(earlier)
    assert (modes("run/export"), modes("served")) == ({0o750, 0o640}, {0o755, 0o644})


# Root ignores permissions, so the rank gives up all its capabilities.
UNPRIVILEGED = "ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())"
TINY = ["model=tiny", "train.steps=2", "++data.eval_max_examples=2", "wandb.mode=disabled", "++data.cache_dir=cache"]
CACHES = {
    "records-v1": OWN,
    "tokens": ["loss=sft"],
    "reference-v1": ["loss=dpo"],
    "features-v1": ["loss=dflash", "loss.feature_cache=true", "loss.decode_prompts=0", "data.path=a.jsonl"],
}


@pytest.mark.slow
@pytest.mark.parametrize("cache", CACHES)
def test_a_read_only_cache_is_used_if_complete_and_named_otherwise(tmp_path, cache):
    write_lines(tmp_path / "a.jsonl", [{"text": f"Text number {n}" + "!" * n} for n in range(24)])
    job, script = [*CACHES[cache], *TINY], restricted(tmp_path, UNPRIVILEGED)
    run_ranks(1, TRAIN, *job, "hydra.run.dir=writable", cwd=tmp_path)
    subprocess.run(["chmod", "-R", "a-w", tmp_path / "cache"], check=True)
    assert "data.cache_dir" not in run_ranks(1, script, *job, "hydra.run.dir=run", cwd=tmp_path).stderr
    assert results(tmp_path / "run") == results(tmp_path / "writable")

    subprocess.run(f"chmod -R u+w cache; rm -r cache/{cache}; chmod -R a-w cache", shell=True, cwd=tmp_path, check=True)
    refused = run_ranks(2, script, *job, "hydra.run.dir=refused", cwd=tmp_path, check=False).stderr
    assert len(re.findall(r"Error: The .* in \S*cache cannot be used .* Set data\.cache_dir", refused)) == 1
    assert "Traceback" not in refused


@pytest.mark.slow
def test_a_cache_that_is_deleted_in_mid_run_costs_one_warning(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"text": f"Text number {n}" + "!" * n} for n in range(24)])
    job = ["--config-dir", OWN_CONF, *CACHES["features-v1"], *TINY, "train.steps=8"]
    with at_gate(torchrun_command(2, TRAIN, *job, *gate(1), "hydra.run.dir=run"), tmp_path) as launcher:
        shutil.rmtree(tmp_path / "cache")
        (tmp_path / "go").touch()
        assert launcher.wait() == 0
    assert len(re.findall(r"Warning: The feature cache .* Set data\.cache_dir", (tmp_path / "output").read_text())) == 1
    run_ranks(2, TRAIN, *job, "hydra.run.dir=whole", cwd=tmp_path)
    ours, whole = (read_lines(tmp_path / name / "metrics.jsonl")[-1]["eval/loss"] for name in ("run", "whole"))
    assert ours == pytest.approx(whole, rel=1e-5)
