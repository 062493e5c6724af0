"""Write an image model's features for all the images of data.path, with their names, as an .npz file."""

from pathlib import Path

from harness.cli import options as shared
from harness.diag import autoload
from harness.terminal import say, show


def main(arguments: list[str]) -> None:
    parser = shared.parser("embed", __doc__)
    shared.add_run(parser, "data.path=FOLDER, or collator.global_size=448")
    parser.add_argument("--output", type=Path, metavar="FILE", required=True, help="a new .npz file")
    pooling = "the CLS token (default), the mean of the patches, or every patch"
    parser.add_argument("--tokens", choices=("cls", "mean", "patches"), default="cls", help=pooling)
    parser.add_argument("--batch-size", type=shared.positive_int, default=64, metavar="N", help="default: 64")
    options = parser.parse_intermixed_args(arguments)

    from harness.report.console import make_console, showing_tasks
    from harness.trained.embed_spec import EmbeddingSpec

    spec = EmbeddingSpec.checked(shared.open_run(options), options.overrides, options.output)
    autoload.import_torch()

    from harness.trained.embed import embed_run

    device, dtype = shared.placement(spec.config.train.device, spec.config.train.precision)
    with showing_tasks(make_console(stderr=True)):
        shape, warnings = embed_run(spec, options.tokens, options.batch_size, device, dtype)
    for warning in warnings:
        say(f"Warning: {warning}")
    show(f"Wrote {options.output}: features of shape {shape}, with names and labels.")
