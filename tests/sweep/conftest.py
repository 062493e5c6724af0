import json

import pytest

from tests.support.launch import OWN, TRAIN, run_ranks

QUICK = [*OWN, "train.steps=4", "optim.lr=0.05", "wandb.mode=disabled", "diag.live_page.enabled=false"]


@pytest.fixture
def sweep(tmp_path):
    """Runs a sweep into `sweep/`. Its result also has `jobs`, the rows of sweep.json by number."""

    def sweep(ranks, *overrides, folder="sweep", check=True):
        done = run_ranks(ranks, TRAIN, "-m", *QUICK, f"hydra.sweep.dir={folder}", *overrides, cwd=tmp_path, check=check)
        summary = tmp_path / folder / "sweep.json"
        done.jobs = {job["job"]: job for job in json.loads(summary.read_text())["jobs"]} if summary.exists() else {}
        return done

    return sweep
