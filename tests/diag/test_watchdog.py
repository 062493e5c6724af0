import json
import textwrap
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from harness.diag.watchdog.analysis import judge
from harness.diag.watchdog.channel import StatusChannel
from tests.support.launch import run_ranks


def said(rank, collectives=7, operation="all_reduce", size=4, scopes=("step", "backward", "wait")):
    pending = operation and {"operation": operation, "sizes": [[size]], "group": "gloo 0", "number": collectives}
    place = {"step": 3, "phase": "backward", "scopes": list(scopes), "line": f"loss.py:{rank}", "stack": ["x"]}
    return {"rank": rank, "answered": True, "collectives": collectives, "pending": pending, **place}


@pytest.mark.parametrize(
    ("ranks", "kind", "culprits"),
    [
        ([said(0), said(1, 6, None, scopes=["step", "data"]), said(2)], "stuck", [1]),
        ([said(0, 6, scopes=["step", "backward"]), said(1)], "stuck", [0]),  # an earlier bucket is under way
        ([said(0, 7, None, scopes=["wait"]), said(1, 7, None, scopes=["checkpoint"])], "stuck", [1]),
        ([said(0), said(1), said(2, operation="all_gather")], "mismatch", [2]),
        ([said(0, size=5), said(1), said(2)], "mismatch", [0]),
        ([said(0), said(1, 6, None, scopes=["wait"])], "mismatch", [0, 1]),
        ([said(0), said(1)], "transport", []),
        ([said(0), {"rank": 1, "answered": False, "stack": []}], "dead", [1]),
    ],
)
def test_verdicts(ranks, kind, culprits):
    report = judge(ranks)
    assert (report["kind"], report["culprits"]) == (kind, culprits)


def test_notes_go_through_files_once_the_store_is_gone(tmp_path):
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    one, other = (
        StatusChannel(TCPStore("127.0.0.1", server.port, timeout=timedelta(seconds=5)), tmp_path) for _ in "ab"
    )
    one.post("early", 1)
    assert (other.read("early"), list(tmp_path.iterdir())) == (1, [])
    del server
    assert one.pulse(alive=False) == other.pulse(alive=False) == 0
    one.post("late", {"a": 2})
    assert (other.read("late"), other.read("never")) == ({"a": 2}, None)
    assert one.pulse(alive=True) == other.pulse(alive=False) != 0


SCRIPT = """
    import re, sys, time
    from pathlib import Path
    from harness.diag.config import WatchdogConfig
    from harness.diag.watchdog.monitor import Watchdog
    from harness.io.run_folder import RunFolder
    from harness.distributed.rendezvous import join_world
    from harness.trace import progress, scope

    folder = RunFolder(Path("."))
    with join_world("cpu", 100) as world, Watchdog(WatchdogConfig(True, 1, 60), world, folder, "x"):
        if world.is_main:  # each is longer than the timeout and the grace after it
            time.sleep(5)
        world.barrier("a download")
        with scope("step"):
            for done in range(25 * world.is_main):
                progress("decoding", done, 25)
                time.sleep(0.2)
            world.gather(None)
        print("quiet so far", flush=True)
        with scope("step"), scope("data"):
            if world.rank == 1:
                re.match(r"(a+)+$", "a" * 99 + "!")  # never lets go of the interpreter
            world.gather(None)
"""


@pytest.mark.slow
def test_it_is_quiet_through_slow_work_and_finds_a_rank_that_holds_the_interpreter(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    done = run_ranks(2, "script.py", cwd=tmp_path, check=False)
    report = json.loads((tmp_path / "diag" / "hang_report.json").read_text())
    assert (done.stdout.count("quiet so far"), done.returncode > 0) == (2, True)
    assert (report["kind"], report["culprits"]) == ("stuck", [1])
    assert report["ranks"][1]["line"].endswith("script.py:23 in <module>")
