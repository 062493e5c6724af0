"""The accelerator's tests, each fast path against its plain form, and steps at real shapes with random weights.

It needs no network, ends within eight minutes, and writes one JSON file. A part that fails or runs out of time is
recorded as such, and the others go on.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from harness.distributed.rendezvous import BACKENDS, device_type
from harness.errors import UserError
from harness.run.provenance import hardware
from on_accelerator.parts import REAL

FORMAT_VERSION = 1
_ROOT = Path(__file__).parents[3]
_TESTS = _ROOT / "tests" / "engine" / "test_accelerator.py"
_TOTAL_SECONDS = 460.0  # from here; importing torch has taken the rest of eight minutes
_UNTIMED_SHARE = 0.4  # of that, for the tests and estimates, which run side by side
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench/accelerator", description=__doc__)
    parser.add_argument("--device", choices=["auto", *BACKENDS], default="auto", help="a CPU gets small shapes")
    parser.add_argument("--output", type=Path, default=Path("accelerator.json"), help="(default: accelerator.json)")
    options, started = parser.parse_args(), time.monotonic()
    try:
        kind = device_type(options.device)
        options.output.touch()
    except (UserError, OSError) as error:
        parser.error(str(error).replace("train.device=", "--device "))
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, 0)
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    report: dict[str, Any] = {"version": FORMAT_VERSION, **hardware(device), **versions}
    report |= {"tests": {}, "estimates": {}, "steps": {}}

    def record(section: str, name: str, result: dict[str, Any]) -> None:
        report[section][name], report["seconds"] = result, time.monotonic() - started
        options.output.write_text(json.dumps(report, indent=2) + "\n")
        print(f"{section} {name}: {_summary(section, result)}", flush=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) // 2)) as pool:
        # A CPU has few cores to spread them over, and its steps are short.
        runner = _Runner(kind, Path(folder))
        deadline = started + _TOTAL_SECONDS * (0.85 if kind == "cpu" else _UNTIMED_SHARE)
        jobs = {("estimates", loss): pool.submit(runner.part, "size", loss, deadline) for loss in REAL}
        names = re.findall(r"^def (test_\w+)", _TESTS.read_text(), re.M)
        jobs |= {("tests", name): pool.submit(runner.test, name, deadline) for name in names}
        for (section, name), job in jobs.items():
            record(section, name, job.result())
        losses = [loss for loss in REAL if "error" not in report["estimates"][loss]]
        for done, loss in enumerate(losses):
            left = started + _TOTAL_SECONDS - time.monotonic()
            share = min(1, 1.5 / (len(losses) - done))  # most need less than an even share
            record("steps", loss, runner.part("step", loss, time.monotonic() + share * left))
    print(f"Wrote {options.output}.")
    sys.exit(any("error" in each for section in ("tests", "estimates", "steps") for each in report[section].values()))


class _Runner:
    def __init__(self, kind: str, folder: Path) -> None:
        self._kind, self._folder = kind, folder

    def part(self, part: str, loss: str, deadline: float) -> dict[str, Any]:
        name = f"{part}-{loss}"
        failure = self._run(name, ["on_accelerator.parts", part, loss, self._kind, str(self._folder)], deadline)
        return failure or json.loads((self._folder / f"{name}.json").read_text())

    def test(self, name: str, deadline: float) -> dict[str, Any]:
        results = self._folder / f"{name}.xml"
        options = ["-q", "-m", "accelerator", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
        files = [f"--junitxml={results}", f"--basetemp={self._folder / name}"]
        failure = self._run(name, ["pytest", f"{_TESTS}::{name}", *options, *files], deadline)
        suite = ElementTree.parse(results).getroot()[0].attrib if results.exists() else {}
        return {key: int(suite[key]) for key in ("tests", "failures", "errors", "skipped") if key in suite} | failure

    def _run(self, name: str, arguments: list[str], deadline: float) -> dict[str, str]:
        """Empty if it succeeded."""
        variables = os.environ | _OFFLINE | {"HARNESS_TEST_DEVICE": self._kind, "HARNESS_CACHE": str(self._folder)}
        with (log := self._folder / f"{name}.log").open("w") as output:
            command = [sys.executable, "-m", *arguments]
            process = subprocess.Popen(command, cwd=_ROOT, env=variables, stdout=output, stderr=output, process_group=0)
        try:
            code = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return {"error": "It ran out of time.", "output": log.read_text()[-4000:]}
        finally:
            with suppress(ProcessLookupError):  # all of the group have ended
                os.killpg(process.pid, signal.SIGTERM)  # which torchrun hands on to its ranks
            process.kill()
            process.wait()
        return {"error": f"It ended with status {code}.", "output": log.read_text()[-4000:]} if code else {}


def _summary(section: str, result: dict[str, Any]) -> str:
    if "error" in result:
        return f"FAILED. {result['error']}"
    if section == "tests":
        return f"{result['tests'] - result['skipped']} passed, {result['skipped']} skipped"
    if section == "estimates":
        return f"{result['peak_bytes'] / 1e9:.3g} GB"
    figures = [f"{1000 * result['seconds']:.0f} ms a step"]
    figures += [f"{speed:,.0f} tokens/s"] if (speed := result["tokens_per_second"]) else []
    figures += [f"MFU {mfu:.0%}"] if (mfu := result["mfu"]) else []
    figures += [
        f"{result['peak_bytes'] / 1e9:.3g} GB against an estimate of {result['estimated_peak_bytes'] / 1e9:.3g}"
    ]
    for name, path in result["fast_paths"].items():
        figures += [f"{name} {path['speedup']:.2f}x" if path["enabled"] else f"{name} off"]
    return ", ".join(figures)


if __name__ == "__main__":
    main()
