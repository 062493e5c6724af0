"""Write a servable model from a run or a checkpoint: a draft in a server's layout, any other as transformers'."""

from pathlib import Path
from typing import get_args

from harness.cli import options as shared
from harness.losses.config import discover_losses
from harness.models.config import DtypeName
from harness.terminal import show


def main(arguments: list[str]) -> None:
    parser = shared.parser("export", __doc__)
    shared.add_run(parser, "model.name=FOLDER, for a target that has moved")
    layouts = dict.fromkeys(layout for loss in discover_losses().values() for layout in loss.export_layouts)
    parser.add_argument("--layout", choices=layouts, help="for a draft (default: the first that can hold it)")
    folder = "a new folder (default: RUN/export-LAYOUT, with the step for a checkpoint)"
    parser.add_argument("--output", type=Path, metavar="FOLDER", help=folder)
    parser.add_argument("--merge", action="store_true", help="add a LoRA adapter into its model's weights")
    parser.add_argument("--dtype", choices=get_args(DtypeName), help="default: the dtype that the model came in")
    options = parser.parse_intermixed_args(arguments)
    record = shared.open_run(options)

    from harness.trained.export import export_run

    show(
        export_run(record, options.layout, options.output, options.overrides, merge=options.merge, dtype=options.dtype)
    )
