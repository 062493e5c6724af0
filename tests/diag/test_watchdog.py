import json
import sys
import textwrap
import time
from datetime import timedelta
from unittest.mock import Mock

import pytest
from torch.distributed import TCPStore

from harness.diag.watchdog.status import hang_report, rank_status
from harness.distributed.channel import Channel
from tests.support.launch import run_ranks


def status(rank, collectives=7, operation="all_reduce", size=4, scopes=("step", "backward", "wait")):
    pending = operation and {"operation": operation, "sizes": [[size]], "group": "gloo 0", "number": collectives}
    place = {"step": 3, "phase": "backward", "scopes": list(scopes), "line": f"loss.py:{rank}", "stack": ["x"]}
    return {"rank": rank, "answered": True, "collectives": collectives, "pending": pending, **place}


@pytest.mark.parametrize(
    ("ranks", "kind", "culprits"),
    [
        ([status(0), status(1, 6, None, scopes=["step", "data"]), status(2)], "stuck", [1]),
        ([status(0, 6, scopes=["step", "backward"]), status(1)], "stuck", [0]),  # an earlier bucket is under way
        ([status(0, 7, None, scopes=["wait"]), status(1, 7, None, scopes=["checkpoint"])], "stuck", [1]),
        ([status(0), status(1), status(2, operation="all_gather")], "mismatch", [2]),
        ([status(0, size=5), status(1), status(2)], "mismatch", [0]),
        ([status(0), status(1, 6, None, scopes=["wait"])], "mismatch", [0, 1]),
        ([status(0), status(1)], "transport", []),
        ([status(0), {"rank": 1, "answered": False, "stack": []}], "dead", [1]),
    ],
)
def test_verdicts(ranks, kind, culprits):
    report = hang_report(ranks)
    assert (report["kind"], report["culprits"]) == (kind, culprits)


def test_a_collective_that_only_torch_npu_recorded_counts_as_waiting(monkeypatch):
    """On an NPU a peer blocks in the next host sync, outside any `wait` scope."""
    now, native = time.time_ns(), Mock()
    entry = {"profiling_name": "hccl:all_reduce", "pg_id": 0, "process_group": ["group_name_0", ""], "retired": False}
    entry |= {"collective_seq_id": 7, "input_sizes": [[4]], "time_created_ns": now}
    native._distributed_c10d._dump_hccl_trace_json.return_value = json.dumps({"entries": [entry]}).encode()
    stuck = rank_status(1, 3, ["step", "data"], now)
    monkeypatch.setitem(sys.modules, "torch_npu._C", native)
    waiting = rank_status(0, 3, ["step", "optimizer"], now)
    assert waiting["pending"] == {"operation": "all_reduce", "sizes": [[4]], "group": "hccl 0", "number": 7}
    assert hang_report([waiting, stuck])["culprits"] == [1]


def test_the_channel_uses_files_once_the_store_is_gone(tmp_path):
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    one, other = (Channel(TCPStore("127.0.0.1", server.port, timeout=timedelta(seconds=5))) for _ in "ab")
    one.fallback = other.fallback = tmp_path
    one.post("early", 1)
    assert (one.read("early"), other.read("early"), list(tmp_path.iterdir())) == (1, 1, [])
    del server
    assert one.heartbeat(alive=False) == other.heartbeat(alive=False) == 0
    one.post("late", {"a": 2})
    assert (other.read("late"), other.read("never")) == ({"a": 2}, None)
    assert one.heartbeat(alive=True) == other.heartbeat(alive=False) != 0
    assert (other.post_first("cause", 1), one.post_first("cause", 0), one.read("cause")) == (True, False, 1)


SCRIPT = """
    import re, runpy, time, torch
    from pathlib import Path
    from harness.diag.config import WatchdogConfig
    from harness.diag.watchdog.monitor import Watchdog
    from harness.io.run_folder import RunFolder
    from harness.distributed.rendezvous import join_world
    from harness.trace import progress, scope

    folder = RunFolder(Path("."))
    with join_world("cpu", 100) as world, Watchdog(WatchdogConfig(True, 1, 60), world, folder.diag, folder.logs):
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
                re.match(r"(a+)+$", "a" * 99 + "!")  # never releases the GIL
            runpy.run_path("my_loss.py")["forward"](world, torch.ones(1))
"""
USER_LOSS = "def forward(world, tokens):\n    return world.sum(tokens)\n"


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hang")
    (folder / "script.py").write_text(textwrap.dedent(SCRIPT))
    (folder / "my_loss.py").write_text(USER_LOSS)
    done = run_ranks(2, "script.py", cwd=folder, check=False)
    return done, json.loads((folder / "diag" / "hang_report.json").read_text())


@pytest.mark.slow
def test_a_rank_waiting_in_our_collective_is_reported_at_the_users_line(hung):
    waiting = hung[1]["ranks"][0]
    assert waiting["pending"]["operation"] == "all_reduce"
    assert any("harness/distributed/world.py" in frame for frame in waiting["stack"])
    assert waiting["line"].endswith("my_loss.py:2 in forward")


@pytest.mark.slow
def test_slow_work_is_not_a_hang_and_a_rank_that_holds_the_gil_is_found(hung):
    done, report = hung
    assert (done.stdout.count("quiet so far"), done.returncode > 0) == (2, True)
    assert (report["kind"], report["culprits"]) == ("stuck", [1])
    assert report["ranks"][1]["line"].endswith("script.py:23 in <module>")
    assert report["verdict"].endswith("holding the GIL, so it cannot tell its step. Rank 0 is in phase data of step 2.")
    assert (report["ranks"][1]["step"], report["ranks"][1]["last_seen"]["step"] in (1, 2)) == (None, True)
