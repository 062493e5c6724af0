"""torch reads the variable once, so each case is a fresh process."""

import json
import shutil
import sys

import pytest

from harness.diag import autoload
from tests.support.launch import OWN, TRAIN, environment, run, run_ranks, stand_in_torch_npu, write_lines
from tests.support.live import HARNESS

PROGRAM = """
import json, sys
from harness.diag import autoload
asked = autoload.request(None)
assert not autoload.record(asked, 0)["torch_imported"]
import torch
print(json.dumps(autoload.record(asked, 0)))
"""


@pytest.mark.parametrize(
    ("value", "fields", "loaded"),
    [
        (None, "setting=unset raw=null raw_truncated=false effective=enabled", True),
        ("1", 'setting=1 raw="1" raw_truncated=false effective=enabled', True),
        ("0", 'setting=0 raw="0" raw_truncated=false effective=disabled', False),
        ("true", 'setting=invalid raw="true" raw_truncated=false effective=disabled', False),
    ],
)
def test_the_record_matches_what_torch_did(tmp_path, value, fields, loaded):
    env = environment(stand_in_torch_npu(tmp_path), **({} if value is None else {autoload.VARIABLE: value}))
    record = json.loads(run([sys.executable, "-c", PROGRAM], env=env).stdout)
    assert autoload.as_line(record) == (
        f"torch_backend_autoload {fields} torch_imported=true torch_npu_loaded={json.dumps(loaded)}"
    )
    assert record["backends"] == [{"name": "torch_npu", "entry_point": "torch_npu:_autoload", "loaded": loaded}]


@pytest.mark.parametrize(
    ("raw", "shown"),
    [("", 'raw="" raw_truncated=false'), ('"\n' + "x" * 63, 'raw="\\"\\n' + "x" * 62 + '" raw_truncated=true')],
)
def test_an_odd_value_stays_on_one_bounded_line(raw, shown):
    line = autoload.as_line(autoload.record(autoload.AutoloadRequest(raw), 0))
    assert f"setting=invalid {shown} effective=disabled" in line


def test_a_switch_that_comes_too_late_says_so():
    import torch  # noqa: F401

    assert autoload.request(False) == autoload.AutoloadRequest(None, too_late=True)
    assert autoload.request(True) == autoload.AutoloadRequest(None, too_late=False)


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """A folder with a torch_npu that raises on import."""
    folder = stand_in_torch_npu(tmp_path_factory.mktemp("broken"))
    (folder / "torch_npu" / "__init__.py").write_text("raise OSError('no libhccl')")
    return folder


@pytest.fixture(scope="module")
def draft_run(tmp_path_factory):
    cwd = tmp_path_factory.mktemp("draft")
    data = write_lines(cwd / "a.jsonl", [{"prompt": f"Count to {n}.", "completion": "one two " * 3} for n in range(8)])
    job = [data, "model=tiny", "train.steps=1", "loss.decode_prompts=0", "wandb.mode=disabled", "hydra.run.dir=run"]
    run_ranks(1, TRAIN, *job, cwd=cwd)
    return cwd


def assert_one_line(done):
    message = "Error: A torch device plug-in failed to load: OSError('no libhccl'). Fix it, or set autoload=false.\n"
    assert (done.returncode, done.stderr) == (2, message)


@pytest.mark.parametrize("command", [[sys.executable, TRAIN, "model=tiny"], [*HARNESS, "verify", *OWN]])
def test_a_broken_plug_in_is_named_with_the_switch(tmp_path, broken, command):
    assert_one_line(run(command, cwd=tmp_path, env=environment(broken), check=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["decode", "run", "--prompt", "Hi", "--max-new-tokens", "4"],
        ["export", "run"],
        ["rerun", "run"],
        ["data", "model=tiny"],
        ["regenerate", "model=tiny", "data.path=a.jsonl", "--output", "b.jsonl", "--max-new-tokens", "2"],
        ["verify", "--steps", "1", "model=tiny", "loss=sft", "data.max_length=96"],
        ["train", *OWN, "train.steps=1", "wandb.mode=disabled"],
    ],
    ids=lambda command: command[0],
)
def test_every_command_names_a_broken_plug_in_and_works_with_the_fix(draft_run, broken, command):
    assert_one_line(run([*HARNESS, *command], cwd=draft_run, env=environment(broken), check=False))
    fixed = run([*HARNESS, *command, "autoload=false"], cwd=draft_run, env=environment(broken))
    assert "Traceback" not in fixed.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["the record", "the variable"])
def test_the_switch_may_come_from_the_run_or_the_shell(draft_run, broken, tmp_path, source):
    config = shutil.copytree(draft_run / "run", tmp_path / "run") / "config.yaml"
    if source == "the record":
        config.write_text(config.read_text().replace("autoload: null", "autoload: false"))
    env = environment(broken, **({autoload.VARIABLE: "0"} if source == "the variable" else {}))
    run([*HARNESS, "decode", "run", "--prompt", "Hi", "--max-new-tokens", "4"], cwd=tmp_path, env=env)
    run([*HARNESS, "report", "run"], cwd=tmp_path, env=environment(broken))  # which needs no torch
