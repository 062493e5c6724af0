"""What a resume must check, and how it takes a run's files back to its checkpoint. Imports no torch."""

import re
from pathlib import Path

from harness.errors import UserError
from harness.run.config import Config
from harness.run.folder import RunFolder
from harness.run.record import RunRecord
from harness.run.redact import redact
from harness.run.settings import Change, Plain, changes, listed, with_absolute_paths

_STEP_OF_LINE = re.compile(rb'^\{"step": (\d+)|^step phase=.* step=(\d+)$')
_STEP_OF_MEDIA = re.compile(r"step(\d+)")
_ASKING = ("resume", "repeat", "train.stop_after")  # how this attempt was asked for, not what it trains


def check_settings(record: RunRecord, settings: Plain, *, strict: bool) -> list[Change]:
    """Returns the changes that are allowed. `strict` also refuses another optimiser or length."""
    is_local = record.has_local_model
    before = with_absolute_paths(record.settings, Path(record.facts["working_directory"]), local_model=is_local)
    after = with_absolute_paths(redact(settings), Path.cwd(), local_model=is_local)
    found = [change for change in changes(before, after) if change.key not in _ASKING]
    found = [change for change in found if change[:3:2] != ("model.revision", record.revision)]  # only pinned
    if refused := [each for each in found if (each.changes_the_result if strict else each.breaks_checkpoints)]:
        state = "has finished" if record.status == "finished" else "cannot continue"
        raise UserError(
            f"The run in {record.path} {state}, and was trained with other settings: {listed(refused)}. "
            "Put them back, or start a new run in another folder."
        )
    return found


def check_inputs(record: RunRecord, found: list[Change], revision: str, fingerprint: str) -> None:
    """The same model and data may lie elsewhere by now; other contents under the same name are refused."""
    for section, key, before, after in (
        ("model", "model.name", record.facts["model"]["revision"], revision),
        ("data", "data.path", record.facts["data"]["fingerprint"], fingerprint),
    ):
        if before != after:
            moved = listed(change for change in found if change.key.startswith(f"{section}."))
            value = record.settings[section].get(key.partition(".")[2])
            cure = f"Set model.revision={before}" if section == "model" and ":" not in before else "Put it back"
            raise UserError(
                f"The {section} is not what the run in {record.path} was trained with: "
                f"{moved or f'the contents of {key}={value} have changed'}. {cure}, or start a new run."
            )


def check_length(config: Config, folder: RunFolder, done: int, steps: int) -> None:
    """Equal counts are a run that died while it closed its files."""
    if done > steps or (done == steps and not folder.export.is_dir()):
        raise UserError(
            f"The run has trained {done} steps, and {steps} are now asked for. Raise train.steps, or take the "
            f"model as it is with `harness export {folder.path}`."
        )
    if config.resume not in (None, "auto") and (config.train.stop_after or steps + 1) <= done:
        raise UserError(f"train.stop_after={config.train.stop_after} has passed: the run is at step {done}. Raise it.")


def rewind(folder: RunFolder, step: int) -> None:
    """Forget what was recorded after `step`, which will be trained again. From 0, its evaluation goes too."""
    last = step or -1
    logs = [folder.metrics, folder.diag / "indices.jsonl", folder.diag / "stragglers.jsonl"]
    for path in [*filter(Path.exists, logs), *folder.diag.glob("rank*/phases.log")]:
        _cut(path, last)
    for path in folder.path.glob("media/*/step*"):
        if (named := _STEP_OF_MEDIA.match(path.name)) and int(named[1]) > last:
            path.unlink()


def _cut(path: Path, last: int) -> None:
    with path.open("r+b") as file:
        kept = 0
        for line in file:
            step = _STEP_OF_LINE.match(line)
            if not line.endswith(b"\n") or b"\0" in line or (step and int(step[1] or step[2]) > last):
                break  # a kill can leave half a line, and a power cut zeros
            kept += len(line)
        file.truncate(kept)
