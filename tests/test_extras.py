"""Without its optional extra, a feature says what to install."""

import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.launch import run, run_json

pytestmark = pytest.mark.slow

OPTIONAL = [
    "datasets",
    "hydra-submitit-launcher",
    "nvidia-ml-py",
    "optuna",
    "peft",
    "wandb-workspaces",
    "accelerate",  # this and the rest come only with those above
    "pandas",
    "pyarrow",
    "submitit",
]
TINY = ["model=tiny", "train.steps=2", "data.eval_max_examples=2"]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment that links to every package of this one but the optional ones."""
    venv = tmp_path_factory.mktemp("venv")
    run([sys.executable, "-m", "venv", "--without-pip", venv])
    (packages,) = venv.glob("lib/*/site-packages")
    left_out = {file.parts[0] for name in OPTIONAL for file in metadata.files(name)}
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name not in left_out:
            (packages / path.name).symlink_to(path)
    return venv / "bin" / "python"


def harness(python, folder, *words, check=True):
    return run([python, "-c", "from harness.cli.main import main; main()", *words], cwd=folder, check=check)


def test_training_needs_no_extra(python, tmp_path):
    harness(python, tmp_path, "train", *TINY, "hydra.run.dir=run")
    assert run_json(tmp_path / "run")["status"] == "finished"
    assert (tmp_path / "run" / "report.html").exists()


@pytest.mark.parametrize(
    ("words", "package"),
    [
        (["train", *TINY, "loss=sft", "adapter=lora"], "peft"),
        (["train", "-m", *TINY, "search=optuna", "optim.lr=interval(1e-4,1e-3)"], "optuna"),
        (["train", "-m", *TINY, "seed=0,1", "hydra/launcher=submitit_local"], "hydra-submitit-launcher"),
        (["data", "model=tiny", "data.path=rows.parquet"], "datasets"),
        (["data", "model=tiny", "data.path=hf:some/rows"], "datasets"),
        (["dashboard"], "wandb-workspaces"),
    ],
    ids=["lora", "optuna", "submitit", "parquet", "hub", "dashboard"],
)
def test_a_feature_names_the_package_that_it_lacks(words, package, python, tmp_path):
    (tmp_path / "rows.parquet").write_bytes(b"PAR1")
    done = harness(python, tmp_path, *words, check=False)
    assert done.returncode == 2, done.stderr
    assert done.stderr.count(f"pip install {package}") == 1, done.stderr
    assert "Traceback" not in done.stderr
