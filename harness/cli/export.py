"""Write a servable model from a run or a checkpoint: a draft in a server's layout, any other as transformers'."""

import argparse
import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli import options as shared
from harness.errors import UserError
from harness.files import new_folder
from harness.losses.draft.serving import LAYOUTS

if TYPE_CHECKING:
    from harness.engine.checkpoints.shelf import Checkpoint
    from harness.run.record import RunRecord


def main(arguments: list[str]) -> None:
    parser = shared.parser("export", __doc__)
    shared.add_run(parser, "model.name=FOLDER, for a target that has moved")
    layouts = "for a draft: sglang (the default) is also SpecForge's; speculators is vLLM's"
    parser.add_argument("--layout", choices=LAYOUTS, help=layouts)
    folder = "a new folder (default: RUN/export-LAYOUT, with the step for a checkpoint)"
    parser.add_argument("--output", type=Path, metavar="FOLDER", help=folder)
    options = parser.parse_intermixed_args(arguments)
    record = shared.open_run(options.run)
    if options.layout and not record.trains_a_draft:
        raise UserError(f"{options.run} trained loss={record.settings['loss']['name']}, not a draft. Drop --layout.")

    from harness.run.snapshot import chosen_checkpoint

    (_export_draft if record.trains_a_draft else _export_model)(record, chosen_checkpoint(record), options)


def _export_model(record: "RunRecord", checkpoint: "Checkpoint | None", options: argparse.Namespace) -> None:
    from harness.run.snapshot import export_checkpoint

    if checkpoint is None and options.output is None:
        print(f"The model is ready in {record.export}.")
        return
    output = options.output or record.path / f"export-step{checkpoint and checkpoint.step}"
    with new_folder(output.expanduser()) as folder:
        if checkpoint:
            export_checkpoint(record, checkpoint, options.overrides, folder)
        else:
            shutil.copytree(record.export, folder, dirs_exist_ok=True)
    print(f"Wrote {output}.")


def _export_draft(record: "RunRecord", checkpoint: "Checkpoint | None", options: argparse.Namespace) -> None:
    inputs, loss, layout = record.inputs(options.overrides), record.settings["loss"], options.layout or "sglang"

    from harness.losses.draft.export import export_draft
    from harness.models.source import ModelSource
    from harness.run.snapshot import exported

    source = ModelSource(inputs.model)
    record.check_target(source.name, source.revision)
    output = options.output or record.path / f"export-{layout}{f'-step{checkpoint.step}' if checkpoint else ''}"
    with exported(record, checkpoint, options.overrides) as draft:
        command = export_draft(draft, layout, source, loss["num_anchors"], output)
    use = "Evaluate it from DeepSpec's repository" if layout == "deepspec" else "Serve it"
    print(f"Wrote {output}. {use} with:\n\n  {shlex.join(command)}")
    if "gru_hidden_dim" in loss:
        print("\nSGLang may not apply Domino's head. Compare its accepted length with that of `harness decode`.")
