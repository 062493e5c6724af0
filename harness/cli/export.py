"""Write a run's draft in a server's layout, and print the command that serves it."""

import shlex
from pathlib import Path

from harness.cli import options as shared
from harness.losses.draft.serving import LAYOUTS


def main(arguments: list[str]) -> None:
    parser = shared.parser("export", __doc__)
    shared.add_run(parser, "model.name=FOLDER, for a target that has moved")
    layouts = "sglang (the default) is also SpecForge's; speculators is vLLM's"
    parser.add_argument("--layout", choices=LAYOUTS, default="sglang", help=layouts)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="a new folder (default: RUN/export-LAYOUT)")
    options = parser.parse_intermixed_args(arguments)
    record = shared.draft_run(options.run)
    inputs, loss = record.inputs(options.overrides), record.settings["loss"]

    from harness.losses.draft.export import export_draft
    from harness.models.source import ModelSource

    source = ModelSource(inputs.model)
    record.check_target(source.name, source.revision)
    output = options.output or record.path / f"export-{options.layout}"
    command = export_draft(record.export, options.layout, source, loss["num_anchors"], output)
    use = "Evaluate it from DeepSpec's repository" if options.layout == "deepspec" else "Serve it"
    print(f"Wrote {output}. {use} with:\n\n  {shlex.join(command)}")
    if "gru_hidden_dim" in loss:
        print("\nSGLang may not apply Domino's head. Compare its accepted length with that of `harness decode`.")
