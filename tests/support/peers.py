"""Installs a list of packages into .peers/, where they cannot affect the project's own environment."""

import shutil
import sys
from pathlib import Path

from filelock import FileLock

from tests.support.launch import ROOT, run

PEERS = ROOT / ".peers"


def installed_peers(name="peers"):
    pins, packages, stamp = Path(__file__).with_name(f"{name}.txt"), PEERS / name, PEERS / f"{name}.txt"
    wanted = sys.version + pins.read_text()
    PEERS.mkdir(exist_ok=True)
    with FileLock(PEERS / "lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(packages, ignore_errors=True)
            run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", packages, "-r", pins])
            stamp.write_text(wanted)
    return packages
