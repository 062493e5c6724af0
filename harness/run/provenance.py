"""What it takes to repeat a run: the code, the packages and the machines."""

import os
import platform
import shutil
import socket
import subprocess
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

import harness

_ROOT = Path(harness.__file__).resolve().parents[1]
_MAIN_PACKAGES = (
    "torch",
    "torch-npu",
    "transformers",
    "tokenizers",
    "hydra-core",
    "omegaconf",
    "wandb",
    "numpy",
)
_NEW_SOURCE = ("harness/*.py", "conf/*.yaml")


@dataclass(frozen=True)
class CodeState:
    commit: str | None  # None when installed from a wheel
    diff: str  # against the commit, with new source and config files; `git apply` takes it


def code_state(root: Path = _ROOT) -> CodeState:
    if not (root / ".git").exists() or shutil.which("git") is None:
        return CodeState(None, "")

    def git(*arguments: str) -> str:
        # A non-zero status is an answer here: no commit yet, or files that differ.
        done = subprocess.run(["git", "-C", root, *arguments], capture_output=True, check=False)
        return done.stdout.decode(errors="replace")

    diff = ("diff", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/")
    new_files = git("ls-files", "-z", "--others", "--exclude-standard", "--", *_NEW_SOURCE).split("\0")[:-1]
    changes = [git(*diff, "HEAD"), *(git(*diff, "--no-index", "--", os.devnull, name) for name in new_files)]
    return CodeState(git("rev-parse", "--verify", "--quiet", "HEAD").strip() or None, "".join(changes))


def installed_packages() -> dict[str, str]:
    records = (package.metadata for package in distributions())  # each of its properties would parse the file again
    found = {each["Name"].lower().replace("_", "-"): each["Version"] for each in records if "Name" in each}
    return dict(sorted(found.items()))


def main_versions(packages: dict[str, str]) -> dict[str, str]:
    chosen = {name: packages[name] for name in _MAIN_PACKAGES if name in packages}
    return {"harness": harness.__version__, "python": platform.python_version(), **chosen}


def hardware(device: torch.device) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "device": str(device),
        "device_name": _cpu_name() if device.type == "cpu" else torch.get_device_module(device).get_device_name(device),
        "cpu_cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
