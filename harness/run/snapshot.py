"""A servable model from a checkpoint of a live or stopped run, in one process."""

import dataclasses
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.engine.checkpoints.shelf import Checkpoint, Shelf
from harness.errors import UserError
from harness.run.compose import Composer
from harness.run.config import Config
from harness.run.folder import RunFolder
from harness.run.record import RunRecord
from harness.run.recorded import Recorded
from harness.schema import parse


def chosen_checkpoint(record: RunRecord) -> Checkpoint | None:
    """The one that the user named; else None if the run has its export; else the newest whole one."""
    if record.checkpoint:
        if damage := record.checkpoint.damage():
            raise UserError(f"{record.checkpoint.path} is damaged: {damage}. Name another checkpoint.")
        return record.checkpoint
    if record.export.is_dir():
        return None
    for checkpoint in Shelf(RunFolder(record.path).checkpoints).checkpoints():
        if damage := checkpoint.damage():
            print(f"Warning: {checkpoint.path} is damaged: {damage}.", file=sys.stderr)
        else:
            print(f"The run has not finished, so its checkpoint of step {checkpoint.step} is used.", file=sys.stderr)
            return checkpoint
    raise UserError(
        f"{record.path} has no trained model in export/ and no whole checkpoint; its status is {record.status}. "
        "Wait for its first save, or use a finished run."
    )


@contextmanager
def exported(record: RunRecord, checkpoint: Checkpoint | None, overrides: Sequence[str]) -> Iterator[Path]:
    """A folder like `export/`, for as long as the block lasts."""
    if checkpoint is None:
        yield record.export
        return
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        export_checkpoint(record, checkpoint, overrides, Path(folder))
        yield Path(folder)


def export_checkpoint(record: RunRecord, checkpoint: Checkpoint, overrides: Sequence[str], folder: Path) -> None:
    """The loss is built as for training, so the run's model and data must be within reach."""
    from harness.engine.checkpoints.state import Reader
    from harness.run.assemble import prepare_data
    from harness.world import World

    quiet = ["diag.fault.kind=null", "train.device=cpu"]
    recorded = Recorded.of(record, [*overrides, *quiet], Composer())
    if recorded.settings["loss"].get("feature_cache"):
        recorded.settings["loss"]["feature_cache"] = False
    config = parse(Config, recorded.settings)
    config.check_paths()
    workshop = prepare_data(config, World(), trains=False)
    loss = config.loss.build(dataclasses.replace(workshop, shards=True))  # so that it leaves large weights unread
    try:
        loss.export(Reader(checkpoint.path).weights(loss), folder)
    except FileNotFoundError:
        raise UserError(f"The run deleted {checkpoint.path} meanwhile. Try again, or raise checkpoint.keep.") from None
