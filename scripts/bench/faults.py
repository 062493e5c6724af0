"""The kinds of fault in the campaign. Each disturbs one launch, and checks how that launch ends."""

import os
import pty
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

from launches import CampaignError, Launch, children_of

TIMEOUT = 10  # diag.watchdog.timeout, in seconds
_STEPS_AFTER = 6  # that a launch trains after a fault that must not end it


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise CampaignError(problem)


def saved_step(launch: Launch) -> int:
    return max((checkpoint.step for checkpoint in launch.run.checkpoints.checkpoints()), default=0)


def expect_saved(launch: Launch, status: str, *allowed: str) -> None:
    """No step that was trained is lost. A fault just before the end may let the run finish."""
    trained = launch.run.last_metrics()["step"]
    expect(status in (*allowed, "finished"), f"The status is {status}.")
    expect(status == "finished" or saved_step(launch) >= max(trained, launch.hold_at), f"Step {trained} is not saved.")


def expect_survives(launch: Launch, inject: Callable[[], object], **options: object) -> None:
    launch.overrides.append(f"train.stop_after={launch.hold_at + _STEPS_AFTER}")
    launch.start(**options)
    launch.reach_hold()
    inject()
    expect_saved(launch, status := launch.finish(), "stopped")
    expect(status == "finished" or saved_step(launch) == launch.hold_at + _STEPS_AFTER, "It stopped early.")


def kill_rank(launch: Launch, rng: Random, *, moment: str) -> None:
    launch.start()
    if moment == "start-up":
        time.sleep(rng.uniform(0.1, 2.0))
    else:
        launch.reach_hold()
        launch.release()
        if moment == "save":
            before, partials = saved_step(launch), partial(launch.run.checkpoints.path.glob, ".step-*.partial")
            launch.wait_for(lambda: any(partials()) or saved_step(launch) > before)
        time.sleep(rng.uniform(0, 0.01 if moment == "save" else 0.1))
    os.kill(pid := rng.choice(launch.pids), signal.SIGKILL)
    status = launch.finish()
    expect(status != "running", "A dead run was taken for a live one.")
    expect(moment == "start-up" or pid != launch.pids[0] or status == "killed", f"The status is {status}.")


def hold_gil(launch: Launch, rng: Random) -> None:
    launch.ranks = max(launch.ranks, 2)
    launch.start()
    launch.reach_hold()
    (launch.control / "hang").touch()
    expect(launch.finish() == "failed", "The hang was not recorded.")
    expect("Rank 1 is stuck at" in launch.printed and "holding the GIL" in launch.printed, "The verdict is wrong.")


def close_output(launch: Launch, rng: Random, *, terminal: bool) -> None:
    if terminal:
        reader, writer = pty.openpty()
        path = Path(os.ttyname(writer))
        launch.cleanup.callback(os.close, writer)
    else:
        os.mkfifo(path := launch.control / "pipe")
        launch.cleanup.callback(path.unlink)
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    before = launch.run.log(0).stat().st_size if launch.run.log(0).exists() else 0
    expect_survives(launch, partial(os.close, reader), output=path)
    expect(b"Run folder" in launch.run.log(0).read_bytes()[before:], "The summary is not in the log.")


def stop_signal(launch: Launch, rng: Random, *, number: signal.Signals) -> None:
    launch.start()
    launch.reach_hold()
    os.kill(rng.choice(launch.pids), number)
    expect_saved(launch, launch.finish(), "stopped")
    expect(f"stopped by {number.name}" in launch.printed, "The signal was not named.")


def hang_up_under_nohup(launch: Launch, rng: Random) -> None:
    expect_survives(launch, partial(launch.signal_ranks, signal.SIGHUP), ignore_hang_up=True)


def kill_launcher(launch: Launch, rng: Random) -> None:
    launch.start(torchrun=True)
    launch.reach_hold()
    launch.launcher.kill()
    expect_saved(launch, launch.finish(), "stopped")
    expect(launch.printed.count("launcher has exited") <= 1 and "frame #" not in launch.printed, "It was noisy.")


def suspend_launcher(launch: Launch, rng: Random) -> None:
    expect_survives(launch, lambda: launch.launcher.send_signal(signal.SIGSTOP), torchrun=True)


def signal_wandb(launch: Launch, rng: Random, *, number: signal.Signals) -> None:
    def services() -> list[int]:
        return [pid for pid, name in children_of(launch.pids[0]).items() if name == "wandb-core"]

    def inject() -> None:
        launch.wait_for(services)
        time.sleep(rng.uniform(0, 2))  # while it starts, or once it has written rows
        os.kill(services()[0], number)

    expect_survives(launch, inject)
    expect(launch.printed.count("Warning: W&B") == 1, "W&B's failure was not reported once.")


def fill_disk(launch: Launch, rng: Random) -> None:
    filler = launch.run.path.parent / "filler"
    launch.cleanup.callback(filler.unlink, missing_ok=True)
    launch.start()
    launch.reach_hold()
    time.sleep(0.5)  # or a save under way would make room again, by deleting an older checkpoint
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while file.write(bytes(1 << 20)):
            pass
    expect_saved(launch, status := launch.finish(), "failed", "stopped")
    expect(launch.printed.count("\nError: ") == (status == "failed"), "There is not one message.")
    expect(status == "finished" or "harness train" in launch.printed, "No command continues the run.")
    expect(not any(launch.run.path.glob(".export*")), "Half an export is left.")


def delete_cache(launch: Launch, rng: Random) -> None:
    expect_survives(launch, partial(shutil.rmtree, os.environ["HARNESS_CACHE"], ignore_errors=True))


def read_only_cache(launch: Launch, rng: Random) -> None:
    (cache := Path(os.environ["HARNESS_CACHE"])).mkdir(exist_ok=True)
    subprocess.run(["mount", "--bind", "-o", "ro", cache, cache], check=True)
    launch.cleanup.callback(subprocess.run, ["umount", "--lazy", cache], check=True)
    try:
        expect_survives(launch, lambda: None)
    except CampaignError:  # right if the cache is incomplete, as after it was deleted
        if launch.printed.count(f"in {cache} cannot be used") != 1:
            raise


class Fault(NamedTuple):
    inject: Callable[[Launch, Random], None]
    at_the_end: bool = False  # it comes just before the last step
    silence_limit: float = TIMEOUT


FAULTS = {
    **{
        f"A rank is killed in a {each}": Fault(partial(kill_rank, moment=each)) for each in ("start-up", "step", "save")
    },
    "A rank hangs with the GIL": Fault(hold_gil, silence_limit=TIMEOUT + 15),
    "The output's pipe is closed": Fault(partial(close_output, terminal=False)),
    "The terminal is closed": Fault(partial(close_output, terminal=True)),
    "SIGHUP": Fault(partial(stop_signal, number=signal.SIGHUP)),
    "SIGHUP under nohup": Fault(hang_up_under_nohup),
    "SIGUSR2": Fault(partial(stop_signal, number=signal.SIGUSR2)),
    "torchrun is killed": Fault(kill_launcher),
    "torchrun is suspended": Fault(suspend_launcher),
    "W&B's service is killed": Fault(partial(signal_wandb, number=signal.SIGKILL)),
    "W&B's service is suspended": Fault(partial(signal_wandb, number=signal.SIGSTOP)),
    "The disk fills in mid-run": Fault(fill_disk),
    "The disk fills before the export": Fault(fill_disk, at_the_end=True),
    "The cache is deleted": Fault(delete_cache),
    "The cache is read-only": Fault(read_only_cache),
}
