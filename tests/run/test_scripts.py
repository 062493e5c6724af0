"""scripts/setup, with a stand-in for Python and pip, and scripts/run for real."""

import json
import shutil

import pytest

from tests.support.launch import ROOT, environment, read_lines, run

FAKE_PYTHON = """#!/usr/bin/env bash
[[ $1 == -m ]] || exit 0
mkdir -p "$3/bin"
echo "$3" >"$3/bin/activate"
cp "$0" "$3/bin/python"
cat >"$3/bin/pip" <<'PIP'
#!/usr/bin/env bash
[[ $1 == --version ]] && exit 0
echo "$*" >>"$(dirname "$0")/../calls"
[[ -z ${INTERRUPT:-} ]] || kill -KILL $$
PIP
chmod +x "$3/bin/pip"
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a [checkout]"
    (root / "scripts").mkdir(parents=True)
    for name in ("scripts/setup", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, root / name)
    (tmp_path / "python").write_text(FAKE_PYTHON)
    (tmp_path / "python").chmod(0o755)
    return root


def setup(root, *arguments, **variables):
    env = environment(PYTHON=str(root.parent / "python"), **variables)
    done = run([root / "scripts" / "setup", *arguments], cwd=root.parent, env=env, check=False)
    return done.returncode, (root / ".venv" / "calls").read_text().splitlines()


def test_setup_installs_once_and_again_when_the_pins_change(checkout):
    plain, dev = "install -c constraints.txt -e .", "install -c constraints.txt -e .[dev]"
    assert setup(checkout) == setup(checkout) == (0, [plain])
    assert setup(checkout, "dev") == setup(checkout) == (0, [plain, dev])
    (checkout / "constraints.txt").write_text("torch==9\n")
    assert setup(checkout) == (0, [plain, dev, plain])


def test_setup_starts_afresh_after_an_interrupted_install(checkout):
    assert setup(checkout, INTERRUPT="1")[0] == 1
    (checkout / ".venv" / "half-a-package").touch()
    assert setup(checkout) == (0, ["install -c constraints.txt -e ."])
    assert not (checkout / ".venv" / "half-a-package").exists()


@pytest.mark.slow
def test_scripts_run_trains_a_real_draft_from_another_folder(tmp_path):
    output = run([ROOT / "scripts" / "run", "train.steps=10", "data.eval_max_examples=4"], cwd=tmp_path).stdout
    (folder,) = tmp_path.glob("outputs/*/*-dspark")
    record, rows = json.loads((folder / "run.json").read_text()), read_lines(folder / "metrics.jsonl")
    assert (record["status"], record["model"]["name"]) == ("finished", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(record["model"]["revision"]) == 40
    assert rows[-1]["eval/loss"] < 0.8 * rows[0]["eval/loss"]
    assert folder.name in output
