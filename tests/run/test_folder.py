import json
import subprocess

import pytest

from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.io.run_writer import RunFolderWriter
from harness.run.provenance import code_state


@pytest.mark.parametrize("status", ["running", "finished", "failed"])
def test_a_folder_that_holds_results_is_never_taken_again(tmp_path, status):
    first = RunFolderWriter(RunFolder(tmp_path))
    first.create({"seed": 1})
    first.update(status=status)
    (tmp_path / "metrics.jsonl").write_text("{}\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match=r"another hydra\.run\.dir"):
        RunFolderWriter(RunFolder(tmp_path)).create({"seed": 2})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_users_own_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError):
        RunFolderWriter(RunFolder(tmp_path)).create({})
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_run_that_failed_to_start_can_be_started_again_in_place(tmp_path):
    first = RunFolderWriter(RunFolder(tmp_path))
    first.create({"seed": 1})
    first.close("failed", error="no such model")
    RunFolderWriter(RunFolder(tmp_path)).create({"seed": 2})
    assert "error" not in json.loads((tmp_path / "run.json").read_text())
    assert "seed: 2" in (tmp_path / "config.yaml").read_text()


def test_commit_and_diff_rebuild_the_code(tmp_path):
    def git(*arguments, **options):
        command = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    (tmp_path / "harness").mkdir()
    old, new = tmp_path / "harness" / "old.py", tmp_path / "harness" / "né w.py"
    old.write_text("a = 1\n")
    assert code_state(tmp_path).commit is None
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    assert code_state(tmp_path).diff == ""

    old.write_text("a = 2\n")
    new.write_text("b = 3\n")
    (tmp_path / "notes.txt").write_text("private\n")
    code = code_state(tmp_path)
    git("stash", "--include-untracked")
    git("apply", input=code.diff)
    assert (code.commit, old.read_text(), new.read_text()) == (git("rev-parse", "HEAD").strip(), "a = 2\n", "b = 3\n")
    assert "private" not in code.diff
