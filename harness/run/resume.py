"""What a resume may change, and what it must check. Imports no torch."""

import copy
import re
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config.compose import as_override, override_key
from harness.config.fields import default_of
from harness.config.record import ConfigChange, Settings, copy_value, diff_settings, flattened, list_changes
from harness.config.targets import BUILTIN_TARGETS, TARGET
from harness.engine.config import in_steps
from harness.errors import UserError, listed
from harness.io.checkpoints import UNREPORTED, Checkpoint
from harness.io.paths import absolute_path
from harness.io.run_folder import RunFolder, RunRecord
from harness.redaction import HIDDEN, could_be
from harness.run.config import Config
from harness.terminal import command_line, shown_path

if TYPE_CHECKING:
    from harness.data.examples import Splits

ATTEMPT_KEYS = ("resume", "repeat", "train.stop_after")  # they say how an attempt was started, not what it trains

# A checkpoint is valid only for the values of these...
_FIXED = ("seed", "init_from", "optim._target_", "loss.", "model.", "data.", "collator.", "loader.", "adapter.")
# ...except for these, which change only locations, speed or memory. Files are compared by their contents instead.
_MAY_CHANGE = (
    *("model.name", "model.revision", "model.trust_remote_code", "model.tokenizer", "model.chat_template"),
    "adapter.warm_start",
    *("data.path", "data.eval_path", "data.cache_dir", "data.workers", "data.template_date"),
    *("collator._target_", "collator.max_tokens", "collator.fixed_length", "collator.workers"),
    *("loader.micro_batch_size", "loader.prefetch"),
)
# A resume may change these too, but the result may then differ.
_CHANGE_THE_RESULT = (
    *("optim.", "train.steps", "train.epochs", "train.precision"),
    *("model.name", "model.tokenizer", "model.chat_template"),
    *("data.path", "data.eval_path", "data.mix", "data.eval_sets"),
)
# Today's defaults of these differ from what version 0.1 did. Its runs go on without them, which restores that.
_ADDED_KEYS = (
    *("data.rewritten_turns", "data.ignore_fields", "data.limit"),
    *("loss.balance_weight", "loss.export_dtype", "loss.samples", "loss.regenerate", "loss.row_loss"),
    *("diag.memory.enabled", "diag.live_page.enabled", "diag.straggler.action", "log.every"),
)
_ADAMW_DEFAULTS = {"betas": [0.9, 0.999], "eps": 1e-8}  # version 0.1 recorded these, where today's config has null
_COUNTS = ("files", "examples", "tokens", "targets", "labelled", "skipped")


def check_settings(record: RunRecord, config: Config, settings: Settings, *, strict: bool) -> list[ConfigChange]:
    """Returns the changes, if they are allowed."""
    changes = changed_settings(record, config, settings)
    if refused := refused_changes(record, config, changes, strict=strict):
        state = "has finished" if record.status == "finished" else "cannot continue"
        longer = " resume=RUN train.steps=N makes a run longer." * changes_length(refused)
        raise UserError(
            f"The run in {record.path} {state}, and was trained with other settings: {list_changes(refused)}. "
            f"Put them back, or start a new run in another folder.{longer}"
        )
    return changes


def changed_settings(record: RunRecord, config: Config, settings: Settings) -> list[ConfigChange]:
    """`settings` are from `with_old_defaults`."""
    paths = recorded_path_keys(record, config.loss.path_keys)
    after = with_absolute_paths(settings, paths, Path.cwd())
    before = with_absolute_paths(_completed(record.settings, after, config), paths, record.working_directory)
    before = {**before, "optim": {TARGET: "adamw", **before["optim"]}}  # for a run that lacks it
    after = {"init_from": None, **after, "optim": {TARGET: "adamw", **after["optim"]}}
    for key, default in _ADAMW_DEFAULTS.items():
        for optim in (before["optim"], after["optim"]):
            optim[key] = default if optim[TARGET] == "adamw" and optim.get(key) is None else optim.get(key)
    pinned = {"model.revision": record.revision, "data.template_date": record.template_date}
    return [
        change
        for change in diff_settings(before, after)
        if change.key not in ATTEMPT_KEYS and (change.key, change.after) not in pinned.items()
    ]


def _completed(recorded: Settings, current: Settings, config: Any) -> Settings:
    """A key of `current` that was added after the run began has its field's default, which is the old behaviour.

    Only those that now have another value are filled in.
    """
    if not is_dataclass(config) or recorded.get(TARGET) not in (None, current.get(TARGET)):  # another class's keys
        return recorded
    result = dict(recorded)
    for field in (each for each in fields(config) if each.name in current):
        name, value, default = field.name, current[field.name], default_of(field)
        if name in recorded:
            if isinstance(recorded[name], dict) and isinstance(value, dict):
                result[name] = _completed(recorded[name], value, getattr(config, name))
        elif default is not MISSING and getattr(config, name) != default:
            result[name] = {key: getattr(default, key) for key in value} if is_dataclass(default) else default
    return result


def refused_changes(
    record: RunRecord, config: Config, changes: Sequence[ConfigChange], *, strict: bool
) -> list[ConfigChange]:
    """`strict` also refuses those that change the result."""
    may_change = {
        *_MAY_CHANGE,
        *_source_keys(record.settings),
        *(f"loss.{key}" for key in config.loss.may_change_on_resume),
    }

    def is_refused(key: str) -> bool:
        return (key.startswith(_FIXED) and key not in may_change) or (strict and key.startswith(_CHANGE_THE_RESULT))

    return [change for change in changes if is_refused(change.key)]


def changes_length(changes: Sequence[ConfigChange]) -> bool:
    return any(change.key in ("train.steps", "train.epochs") for change in changes)


def with_warmup_kept(record: RunRecord, settings: Settings) -> Settings:
    """A finished run that is made longer keeps its steps of warm-up. As a share, they could reach past its old end."""
    if record.status != "finished" or not changes_length(diff_settings(record.settings, settings)):
        return settings
    warmup = in_steps(record.settings["optim"]["warmup"], record.metadata["steps"])
    return settings | {"optim": settings["optim"] | {"warmup": warmup}}


def check_longer(config: Config, record: RunRecord, checkpoint: Checkpoint | None, steps: int) -> None:
    """For a finished run that is to go on."""
    if steps <= (done := record.metadata["steps"]):
        key = "train.epochs, which wins over train.steps" if config.train.epochs else "train.steps"
        raise UserError(f"The run has finished {done} steps, and {steps} are now asked for. Raise {key}.")
    if checkpoint is None:
        raise UserError(
            f"The run in {record.path} has kept no checkpoint, so its optimiser's state is gone. Start a new run from "
            f"its weights with {as_override('init_from', shown_path(record.path))}."
        )


def with_old_defaults(record: RunRecord, settings: Settings, overrides: Sequence[str]) -> Settings:
    typed, recorded, result = set(map(override_key, overrides)), flattened(record.settings), copy.deepcopy(settings)
    is_builtin = record.settings["loss"]["_target_"] in BUILTIN_TARGETS
    for *sections, name in (key.split(".") for key in _ADDED_KEYS if key not in recorded and key not in typed):
        if sections != ["loss"] or is_builtin:
            parent = reduce(lambda node, part: node.get(part, {}), sections[:-1], result)
            parent.get(sections[-1], {}).pop(name, None)
            if parent.get(sections[-1]) == {}:
                del parent[sections[-1]]
    return result


def restore_hidden(
    record: RunRecord, settings: Settings, overrides: Sequence[str], composed: Settings | None = None
) -> None:
    """Puts back the secrets that the record lacks, or asks for them by name.

    `composed` is what the run's command gives today. It has those that come from a config file or the environment.
    """
    typed, values, today = tuple(map(override_key, overrides)), flattened(settings), flattened(composed or {})
    missing = []
    for key in record.hidden_keys:
        if key in typed or key == "wandb.tags" or HIDDEN not in str(values.get(key)):  # W&B gets its tags hidden too
            continue
        if HIDDEN not in str(today.get(key, HIDDEN)) and could_be(values[key], today[key]):
            copy_value(key, composed or {}, settings)
        else:
            missing.append(key)
    if missing:
        raise UserError(
            f"{record.path} does not record {listed(missing)}, to keep a secret out of its files. "
            f"Add {' '.join(f'{key}=...' for key in missing)} to this command."
        )


def check_inputs(record: RunRecord, changes: list[ConfigChange], revision: str, splits: "Splits[Any]") -> str | None:
    """The model and the data may have moved, but their contents must be the same.

    Returns a line for the user if the same files now give other examples, because their reading has been corrected.
    """
    if record.revision != revision:
        fix = f"Set model.revision={record.revision}" if record.hub_commit else "Put it back"
        raise _changed(record, changes, "model", f"model.name={record.settings['model']['name']}", fix)
    before, now = record.metadata["data"], splits.summary
    if before["fingerprint"] == splits.fingerprint:
        return None
    if "inputs" in before:
        is_corrected = before["inputs"] == now.get("inputs")
    else:
        moved = any(change.key.startswith(("data.", "model.")) for change in changes)
        check = splits.may_have_been_misread
        is_corrected = check is not None and check(before, None if moved else record.started)
    if not is_corrected:
        named = "data.mix" if record.settings["data"].get("mix") else f"data.path={record.settings['data'].get('path')}"
        raise _changed(
            record, changes, "data", f"{named}, of the evaluation data or of the chat template", "Put it back"
        )
    counts = [key for key in _COUNTS if key in before and before[key] != now[key]]
    detail = ", ".join(f"{key} {before[key]:,} -> {now[key]:,}" for key in counts) or "with the same counts"
    return f"The version that began this run misread its data. It goes on with the corrected reading ({detail})."


def changed_companion(record: RunRecord, now: dict[str, dict[str, str]]) -> str | None:
    """Of a reference, a teacher or an adapter that the run read beside its model. It may have moved."""
    before = record.companions
    for key in sorted(before.keys() | now.keys()) if record.metadata.get("companions") is not None else ():
        old, new = before.get(key, {}), now.get(key, {})
        if old.get("revision") != new.get("revision"):
            return f"{key} is not what the run in {record.path} was trained with, which was {old.get('name', 'unset')}."
    return None


def _changed(record: RunRecord, changes: list[ConfigChange], section: str, subject: str, fix: str) -> UserError:
    moved = list_changes(change for change in changes if change.key.startswith(f"{section}."))
    return UserError(
        f"The {section} is not what the run in {record.path} was trained with: "
        f"{moved or f'the contents of {subject} have changed'}. {fix}, or start a new run."
    )


def check_length(config: Config, folder: RunFolder, checkpoint: Checkpoint, steps: int) -> None:
    """A checkpoint of the last step is that of a run whose export failed, or that died while it closed its files."""
    done = checkpoint.step
    if done > steps or (done == steps and not (folder.export.is_dir() or UNREPORTED in checkpoint.manifest())):
        raise UserError(
            f"The run has trained {done} steps, and {steps} are now asked for. Raise train.steps, or take the "
            f"model as it is with `{command_line('harness', 'export', folder.path)}`."
        )
    if config.resume not in (None, "auto") and (config.train.stop_after or steps + 1) <= done:
        raise UserError(f"train.stop_after={config.train.stop_after} has passed: the run is at step {done}. Raise it.")


def recorded_path_keys(record: RunRecord, of_loss: Sequence[str] = ()) -> list[str]:
    keys = path_keys(record.settings, record.working_directory, of_loss)
    return [key for key in keys if key != "model.name"] + ["model.name"] * record.has_local_model


def path_keys(settings: Settings, directory: Path, of_loss: Sequence[str] = ()) -> list[str]:
    """The keys whose values are paths, for a run that was launched in `directory`."""
    named = {f"model.{key}": settings["model"].get(key) for key in ("name", "tokenizer", "chat_template")}
    model = [key for key, name in named.items() if name and (directory / str(name)).exists()]  # others are on the hub
    data = ["data.path", "data.eval_path", "data.cache_dir", *_source_keys(settings)]
    values = flattened(settings)
    others = ["adapter.warm_start", *(f"loss.{key}" for key in of_loss)]
    return ["init_from", *model, *data, *(key for key in others if not _is_on_the_hub(values.get(key), directory))]


def _is_on_the_hub(name: Any, directory: Path) -> bool:
    is_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    return bool(is_id) and not (directory / name).exists()


def _source_keys(settings: Settings) -> list[str]:
    """The keys that hold the paths of a mixture's sources and of the evaluation sets."""
    data = settings["data"]
    return [
        f"data.{section}.{name}" + ".path" * isinstance(source, dict)
        for section in ("mix", "eval_sets")
        if isinstance(data.get(section), dict)
        for name, source in data[section].items()
    ]


def with_absolute_paths(settings: Settings, keys: Sequence[str], working_directory: Path) -> Settings:
    result = copy.deepcopy(settings)
    for *sections, name in (key.split(".") for key in keys):
        section: Any = result
        for part in sections:
            section = section.get(part) if isinstance(section, dict) else None
        paths = section.get(name) if isinstance(section, dict) else None
        if isinstance(paths, str):
            section[name] = absolute_path(paths, working_directory)
        elif isinstance(paths, list):
            section[name] = [absolute_path(str(path), working_directory) for path in paths]
    return result
