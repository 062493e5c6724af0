"""Evaluate a run or a checkpoint again, or on all of the data that data.path names."""

import math
import os
import sys
from contextlib import redirect_stdout
from pkgutil import resolve_name

from harness.cli import options as shared
from harness.diag import autoload
from harness.errors import UserError
from harness.terminal import say, show_json, shown_path

FORMAT_VERSION = 1


def main(arguments: list[str]) -> None:
    parser = shared.parser("evaluate", __doc__)
    shared.add_run(parser, "data.path=FILE, or parallel=fsdp")
    ranks_help = "default: one on a CPU, and on accelerators the run's"
    parser.add_argument("--ranks", type=shared.positive_int, metavar="N", help=ranks_help)
    shared.add_json(parser)
    options, is_a_rank = parser.parse_intermixed_args(arguments), "TORCHELASTIC_RUN_ID" in os.environ
    if is_a_rank and options.ranks not in (None, int(os.environ["WORLD_SIZE"])):
        raise UserError(f"--ranks {options.ranks} differs from the number that torchrun started. Drop it.")

    from harness.report.console import make_console, show_fields, showing_tasks
    from harness.trained.evaluate_spec import EvaluationSpec

    with redirect_stdout(sys.stderr):  # a user's own code may print
        spec = EvaluationSpec.checked(shared.open_run(options, quiet=is_a_rank), options.overrides)
    autoload.import_torch()

    from harness.cli.train import ranks_here, torchrun
    from harness.distributed.rendezvous import device_type

    on_cpu = device_type(spec.config.train.device, warns=False) == "cpu"
    ranks = options.ranks or (1 if on_cpu else ranks_here(spec.config, wanted=spec.record.metadata["world_size"]))
    if ranks > 1 and "RANK" not in os.environ:
        sys.exit(torchrun(ranks, arguments, module=__name__))

    from harness.run.failure import JobEndedError
    from harness.trained.evaluate import evaluate_run

    bars = make_console(stderr=True)
    bars.quiet = os.environ.get("RANK", "0") != "0"
    try:
        with redirect_stdout(sys.stderr), showing_tasks(bars):
            result = evaluate_run(spec)
    except JobEndedError:
        sys.exit(1)
    if result is None:
        return
    weights, findings = result
    if not weights.is_checkpoint:
        say("The run has no checkpoint of its last step, so its export is evaluated.")
    for line in (*findings.notes, *findings.alerts):
        say(line)
    if options.json:
        numbers = {name: value if math.isfinite(value) else None for name, value in findings.numbers.items()}
        about = {"version": FORMAT_VERSION, "step": weights.step, "weights": weights.path}
        show_json({**about, **numbers, "tables": findings.tables})
        return
    (console := make_console()).print(f"Step {weights.step}, from {shown_path(weights.path)}", style="bold")
    show_fields(console, {name: f"{value:.6g}" for name, value in findings.numbers.items()})
    if findings.tables:
        say(f"--json also prints {' and '.join(findings.tables)}.")


if __name__ == "__main__":  # one rank under torchrun
    resolve_name("harness.cli.main:main")(["evaluate", *sys.argv[1:]])
