"""scripts/setup, with a stand-in for Python and pip, scripts/run for real, and the package once installed."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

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
    env = environment(PYTHON=str(root.parent / "python"), **{"HARNESS_NPU": "0", **variables})
    done = run([root / "scripts" / "setup", *arguments], cwd=root.parent, env=env, check=False)
    return done.returncode, (root / ".venv" / "calls").read_text().splitlines()


def test_setup_installs_once_and_again_when_the_pins_change(checkout):
    plain, dev = (
        "install -c constraints.txt -e .[lora,nvml,optuna]",
        "install -c constraints.txt -e .[lora,nvml,optuna,dev]",
    )
    assert setup(checkout) == setup(checkout) == (0, [plain])
    assert setup(checkout, "dev") == setup(checkout) == (0, [plain, dev])
    (checkout / "constraints.txt").write_text("torch==9\n")
    assert setup(checkout) == (0, [plain, dev, plain])


def test_setup_starts_afresh_after_an_interrupted_install(checkout):
    assert setup(checkout, INTERRUPT="1")[0] == 1
    (checkout / ".venv" / "half-a-package").touch()
    assert setup(checkout) == (0, ["install -c constraints.txt -e .[lora,nvml,optuna]"])
    assert not (checkout / ".venv" / "half-a-package").exists()


def test_setup_installs_a_cpu_torch_and_its_torch_npu_where_it_finds_ascends_tools(checkout, tmp_path):
    (checkout / "constraints.txt").write_text("torch==9.1.0\ntorchvision==1\n")
    (tmp_path / "npu-smi").touch(0o755)
    ascend = {"PATH": f"{tmp_path}:{environment()['PATH']}", "TORCH_CPU_INDEX": "mirror"}
    plain = "install -c constraints.txt -e .[lora,nvml,optuna]"
    for_npus = ["install --no-deps --index-url mirror torch==9.1.0+cpu", f"{plain} torch-npu==9.1.0.*"]
    assert setup(checkout, HARNESS_NPU="", **ascend) == (0, for_npus)
    assert setup(checkout, HARNESS_NPU="") == (0, for_npus)  # as on a login node
    assert setup(checkout, HARNESS_NPU="0", **ascend) == setup(checkout, HARNESS_NPU="", **ascend) == (0, [plain])
    assert setup(checkout, HARNESS_NPU="1", TORCH_CPU_INDEX="mirror") == (0, [plain, *for_npus])
    assert setup(checkout, HARNESS_NPU="yes")[0] == 1


@pytest.mark.slow
def test_scripts_run_trains_a_real_draft_from_another_folder(tmp_path):
    output = run([ROOT / "scripts" / "run", "train.steps=10", "data.eval_max_examples=4"], cwd=tmp_path).stdout
    (folder,) = tmp_path.glob("outputs/*/*-dspark")
    record, rows = json.loads((folder / "run.json").read_text()), read_lines(folder / "metrics.jsonl")
    assert (record["status"], record["model"]["name"]) == ("finished", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(record["model"]["revision"]) == 40
    assert rows[-1]["eval/loss"] < 0.8 * rows[0]["eval/loss"]
    assert folder.name in output


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("harness ve", "verify"),
        ("harness train loss=dsp", "loss=dspark"),
        ("harness verify loss=dpo loss.bet", "loss.beta="),
    ],
)
def test_tab_completion(line, offered):
    script = f"""
        eval "$(harness -sc install=bash)"
        COMP_LINE='{line}' COMP_POINT={len(line)} COMP_CWORD={line.count(" ")}
        hydra_bash_completion; echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(sys.executable).parent}:{environment()['PATH']}"
    assert run(["bash", "-c", script], env=environment(PATH=path)).stdout.split() == [offered]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_installed_package_trains_from_another_folder(way, tmp_path):
    """Into a new environment, which borrows only the dependencies from this one."""
    source, venv, elsewhere = tmp_path / "source", tmp_path / "venv", tmp_path / "elsewhere"
    for name in ("harness", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source / name)
    run([sys.executable, "-m", "venv", "--without-pip", venv])
    (packages,) = venv.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    if way == "wheel":
        run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source])
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=a", "-c", "user.email=a@example.org"]
        for command in (["init"], ["add", "."], ["commit", "-m", "all"]):
            run([*git, *command])
        requirement = f"git+{source.as_uri()}"
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    env = {name: value for name, value in environment().items() if name != "PYTHONPATH"}
    run([*pip, "install", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement], env=env)
    shutil.rmtree(source)

    elsewhere.mkdir()
    job = ["loss=dspark", "diag.straggler.interval=5", "model=tiny", "train.steps=10", "data.eval_max_examples=4"]
    run([venv / "bin" / "harness", "train", *job], cwd=elsewhere, env=env)
    (folder,) = elsewhere.glob("outputs/*/*")
    record = json.loads((folder / "run.json").read_text())
    assert (record["status"], record["world_size"], record["commit"]) == ("finished", 2, None)
    assert record["command"][0].startswith(str(packages))
    assert (folder / "report.html").exists()
