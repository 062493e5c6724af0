"""The model of a recorded run: its `export/`, or one made from a checkpoint in this process."""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from harness.config.check import check
from harness.config.compose import Composer
from harness.config.record import Settings
from harness.config.targets import BUILTIN_TARGETS, TARGET
from harness.data.config import TextConfig
from harness.errors import UserError
from harness.io.checkpoints import Checkpoint
from harness.io.files import new_folder
from harness.io.paths import absolute_path
from harness.io.run_folder import RunRecord
from harness.losses.config import LossConfig
from harness.models.config import ADAPTER_CONFIG, DtypeName, ModelConfig
from harness.run import resume
from harness.run.spec import load_recorded_job
from harness.terminal import say

if TYPE_CHECKING:
    from harness.models.source import ModelSource


@dataclass(frozen=True)
class RunInputs:
    """The sections of a run's config that say what it read."""

    model: ModelConfig
    data: TextConfig


def export_run(
    record: RunRecord,
    layout: str | None,
    output: Path | None,
    overrides: Sequence[str],
    *,
    merge: bool = False,
    dtype: DtypeName | None = None,
) -> str:
    """Returns what to tell the user."""
    loss, name = builtin_loss(record), record.settings["loss"]["name"]
    layouts = loss.export_layouts if loss else ()
    if layout and layout not in layouts:
        fix = f"Use {' or '.join(layouts)}" if layouts else "Drop --layout"
        raise UserError(f"{record.path} trained loss={name}, which has no layout {layout}. {fix}.")
    if merge and record.settings.get("adapter", {}).get("kind", "none") == "none":
        raise UserError(f"{record.path} trained no adapter, so there is nothing to merge. Drop --merge.")
    checkpoint = choose_checkpoint(record)
    step = f"-step{checkpoint.step}" if checkpoint else ""
    if loss and layouts:
        source = model_source(record, run_inputs(record, overrides, reads_data=False).model)
        with exported(record, checkpoint, overrides) as saved:
            layout = layout or loss.default_layout(saved, source)
            destination = output or record.path / f"export-{layout}{step}"
            return loss.convert_export(saved, layout, source, destination, **({"dtype": dtype} if dtype else {}))
    if not (checkpoint or output or merge or dtype):
        return f"The model is ready in {record.folder.export}."
    output = output or record.path / f"export{'-merged' * merge}{f'-{dtype}' if dtype else ''}{step}"
    if checkpoint and dtype and hasattr(loss, "export_dtype"):  # so that nothing is rounded twice
        overrides = [*overrides, "loss.export_dtype=float32"]
    with new_folder(output.expanduser()) as folder:
        if merge or dtype:
            return f"Wrote {output}.{_convert(record, checkpoint, overrides, folder, merge=merge, dtype=dtype)}"
        if checkpoint:
            _export_checkpoint(record, checkpoint, overrides, folder)
        else:
            shutil.copytree(record.folder.export, folder, dirs_exist_ok=True)
    return f"Wrote {output}."


def _convert(
    record: RunRecord,
    checkpoint: Checkpoint | None,
    overrides: Sequence[str],
    folder: Path,
    *,
    merge: bool,
    dtype: DtypeName | None,
) -> str:
    """Returns any remark for the user."""
    import torch

    from harness.models.convert import change_dtype, merge_adapter

    wanted: Any = dtype and getattr(torch, dtype)
    with exported(record, checkpoint, overrides) as saved:
        if not merge:
            widened = change_dtype(saved, folder, wanted)
            return " Its values were rounded already: for float32's precision, name a checkpoint." * widened
        of_inputs = [each for each in overrides if not each.startswith("loss.export_dtype=")]
        base = model_source(record, run_inputs(record, of_inputs, reads_data=False).model)
        if not (saved / ADAPTER_CONFIG).is_file():
            raise UserError(f"The export of {record.path} is not one adapter, so it cannot be merged. Use peft.")
        merge_adapter(base, saved, folder, wanted)
    return ""


def builtin_loss(record: RunRecord) -> LossConfig | None:
    """None for a user's own loss, whose code may not be at hand."""
    settings = record.settings["loss"]
    return check(LossConfig, settings) if settings[TARGET] in BUILTIN_TARGETS else None


def default_inputs(model: Settings, files: list[str] | None, overrides: Sequence[str]) -> RunInputs:
    """For a model that no run records: the default config, with these keys of `model` and these `files` as data."""
    settings = Composer().compose([])
    sections = {"model": settings["model"] | model, "data": settings["data"] | {"path": files}}
    inputs = check(RunInputs, _overridden(sections, overrides))
    inputs.model.check_paths()
    return inputs


def run_inputs(
    record: RunRecord, overrides: Sequence[str] = (), *, other_files: list[str] | None = None, reads_data: bool = True
) -> RunInputs:
    """With the model pinned to its revision, and with paths that hold in any working directory.

    `other_files` replaces `data.path`, and the keys that described the run's own files are then reset.
    """
    settings = resume.with_absolute_paths(record.settings, resume.recorded_path_keys(record), record.working_directory)
    model, data = settings["model"], settings["data"]
    if record.hub_commit:
        model["revision"] = record.hub_commit
    if other_files is None:
        data["template_date"] = record.template_date
    else:
        data |= {"path": other_files, "eval_path": None, "file_type": "auto", "encoding": None}
        data |= {"mix": {}, "eval_sets": {}, "limit": None, "format": "auto"}
        data["fields"] = dict.fromkeys(data["fields"])
    sections = _overridden({"model": model, "data": data}, overrides)
    resume.restore_hidden(record, sections if reads_data else {"model": sections["model"]}, overrides)
    inputs = check(RunInputs, sections)
    if inputs.model.revision == record.revision and Path(inputs.model.name).expanduser().is_dir():
        local_copy = dataclasses.replace(inputs.model, revision=None)  # of the hub's model
        inputs = dataclasses.replace(inputs, model=local_copy)
    inputs.model.check_paths()
    return inputs


def model_source(record: RunRecord, model: ModelConfig) -> "ModelSource":
    """Refuses the run's own model folder if its files have changed. Any other folder is the user's choice."""
    from harness.models.source import ModelSource

    source, recorded = ModelSource(model), absolute_path(record.settings["model"]["name"], record.working_directory)
    if record.has_local_model and source.name == recorded and source.revision != record.revision:
        raise UserError(
            f"The model in {source.name} has changed since {record.path} was trained on it. "
            "Name the original with model.name=FOLDER."
        )
    return source


def choose_checkpoint(record: RunRecord) -> Checkpoint | None:
    """The one that the user named; else None if the run has its export; else the newest intact one."""
    if record.checkpoint:
        if damage := record.checkpoint.damage():
            raise UserError(f"{record.checkpoint.path} is damaged: {damage}. Name another checkpoint.")
        return record.checkpoint
    if record.folder.export.is_dir():
        return None
    for checkpoint in record.folder.checkpoints.checkpoints():
        if damage := checkpoint.damage():
            say(f"Warning: {checkpoint.path} is damaged: {damage}.")
        else:
            say(f"The run has not finished, so its checkpoint of step {checkpoint.step} is used.")
            return checkpoint
    raise UserError(
        f"{record.path} has no trained model in export/ and no intact checkpoint; its status is {record.status}. "
        "Wait for its first save, or use a finished run."
    )


@contextmanager
def exported(record: RunRecord, checkpoint: Checkpoint | None, overrides: Sequence[str]) -> Iterator[Path]:
    """Yields `export/`, or a temporary folder like it for a checkpoint."""
    if checkpoint is None:
        yield record.folder.export
        return
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        _export_checkpoint(record, checkpoint, overrides, Path(folder))
        yield Path(folder)


def _export_checkpoint(record: RunRecord, checkpoint: Checkpoint, overrides: Sequence[str], folder: Path) -> None:
    """The loss is built as for training, so the run's model and data must be available."""
    from harness.distributed.world import World
    from harness.engine.checkpoint_state import CheckpointReader
    from harness.run.build import prepare_data

    config = load_recorded_job(record, [*overrides, "diag.fault.kind=null", "train.device=cpu"], trains=False).config
    context = prepare_data(config, World(), trains=False, pinned=record.companions)
    loss = config.loss.build(context)
    if config.adapter.warm_start and (change := resume.changed_companion(record, context.source.companion_records())):
        raise UserError(f"{change} Put it back.")
    try:
        loss.export(CheckpointReader(checkpoint.path).weights(loss), folder)
    except FileNotFoundError:
        raise UserError(f"The run deleted {checkpoint.path} meanwhile. Try again, or raise checkpoint.keep.") from None


def _overridden(settings: Settings, overrides: Sequence[str]) -> Any:
    overrides = [each for each in overrides if not each.startswith("autoload=")]  # applied when the run was opened
    for override in overrides:
        if "=" not in override or not override.lstrip("+").startswith(("model.", "data.")):
            raise UserError(f"'{override}' does not apply to a trained model. Only model.KEY=... and data.KEY=... do.")
    try:
        changes = OmegaConf.from_dotlist([override.lstrip("+") for override in overrides])
        return OmegaConf.to_container(OmegaConf.merge(settings, changes))
    except (OmegaConfBaseException, YAMLError) as error:
        raise UserError(f"Cannot read the overrides {' '.join(overrides)}: {error}") from error
