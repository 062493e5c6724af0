"""What a resume may change, and what it must check. Imports no torch."""

import copy
from collections.abc import Sequence
from pathlib import Path

from harness.config.record import ConfigChange, Settings, diff_settings, list_changes, redact
from harness.errors import UserError
from harness.io.paths import absolute_path
from harness.io.run_folder import RunFolder, RunRecord
from harness.run.config import Config

ATTEMPT_KEYS = ("resume", "repeat", "train.stop_after")  # they say how an attempt was started, not what it trains

# A checkpoint is valid only for the values of these...
_FIXED = ("seed", "loss.", "model.", "data.", "collator.", "loader.")
# ...except for these, which change only locations, speed or memory. Files are compared by their contents instead.
_MAY_CHANGE = (
    *("model.name", "model.revision", "model.trust_remote_code"),
    *("data.path", "data.eval_path", "data.cache_dir", "data.workers"),
    *("collator._target_", "collator.max_tokens", "collator.fixed_length", "collator.workers"),
    *("loader.micro_batch_size", "loader.prefetch"),
)
# A resume may change these too, but the result may then differ.
_CHANGE_THE_RESULT = (
    *("optim.", "train.steps", "train.epochs", "train.precision"),
    *("model.name", "data.path", "data.eval_path"),
)


def check_settings(record: RunRecord, config: Config, settings: Settings, *, strict: bool) -> list[ConfigChange]:
    """Returns the changes, if they are allowed. `strict` also refuses those that change the result."""
    paths = path_keys(record, config.loss.path_keys)
    before = with_absolute_paths(record.settings, paths, record.working_directory)
    after = with_absolute_paths(redact(settings), paths, Path.cwd())
    changes = [
        change
        for change in diff_settings(before, after)
        if change.key not in ATTEMPT_KEYS and (change.key, change.after) != ("model.revision", record.revision)
    ]
    may_change = {*_MAY_CHANGE, *(f"loss.{key}" for key in config.loss.may_change_on_resume)}

    def is_refused(key: str) -> bool:
        return (key.startswith(_FIXED) and key not in may_change) or (strict and key.startswith(_CHANGE_THE_RESULT))

    if refused := [change for change in changes if is_refused(change.key)]:
        state = "has finished" if record.status == "finished" else "cannot continue"
        raise UserError(
            f"The run in {record.path} {state}, and was trained with other settings: {list_changes(refused)}. "
            "Put them back, or start a new run in another folder."
        )
    return changes


def check_inputs(record: RunRecord, changes: list[ConfigChange], revision: str, fingerprint: str) -> None:
    """The model and the data may have moved, but their contents must be the same."""
    for section, name, before, after in (
        ("model", "name", record.revision, revision),
        ("data", "path", record.metadata["data"]["fingerprint"], fingerprint),
    ):
        if before != after:
            moved = list_changes(change for change in changes if change.key.startswith(f"{section}."))
            changed = f"the contents of {section}.{name}={record.settings[section].get(name)} have changed"
            fix = f"Set model.revision={before}" if section == "model" and record.hub_commit else "Put it back"
            raise UserError(
                f"The {section} is not what the run in {record.path} was trained with: {moved or changed}. "
                f"{fix}, or start a new run."
            )


def check_length(config: Config, folder: RunFolder, done: int, steps: int) -> None:
    """With an export, `done == steps` is a run that died while it closed its files."""
    if done > steps or (done == steps and not folder.export.is_dir()):
        raise UserError(
            f"The run has trained {done} steps, and {steps} are now asked for. Raise train.steps, or take the "
            f"model as it is with `harness export {folder.path}`."
        )
    if config.resume not in (None, "auto") and (config.train.stop_after or steps + 1) <= done:
        raise UserError(f"train.stop_after={config.train.stop_after} has passed: the run is at step {done}. Raise it.")


def path_keys(record: RunRecord, of_loss: Sequence[str] = ()) -> list[str]:
    """The keys whose values are paths."""
    model = ["model.name"] if record.has_local_model else []
    return [*model, "data.path", "data.eval_path", "data.cache_dir", *(f"loss.{key}" for key in of_loss)]


def with_absolute_paths(settings: Settings, keys: Sequence[str], working_directory: Path) -> Settings:
    result = copy.deepcopy(settings)
    for section, _, name in (key.partition(".") for key in keys):
        if isinstance(path := result[section].get(name), str):
            result[section][name] = absolute_path(path, working_directory)
    return result
