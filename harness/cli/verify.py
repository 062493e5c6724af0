"""Check that a config, your own loss included, gives the same gradient however a step is cut into ranks."""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from harness.cli import options as shared
from harness.diag import autoload
from harness.terminal import show, show_json
from harness.verify.local_ranks import warm_up

FORMAT_VERSION = 1


def main(arguments: list[str]) -> None:
    parser = shared.parser("verify", __doc__)
    add = parser.add_argument
    add("--steps", type=shared.positive_int, default=3, metavar="N", help="to compare (default: 3)")
    add("--tolerance", type=shared.non_negative, default=1e-5, metavar="T", help="relative (default: 1e-5)")
    add("--timeout", type=shared.positive_int, default=20, metavar="S", help="to detect a hang (default: 20)")
    shared.add_json(parser)
    shared.add_overrides(parser, "loss=dpo model=tiny")
    options = parser.parse_intermixed_args(arguments)
    settings = shared.load_job(options).settings
    autoload.import_torch()  # before the fork server does, which would print a plug-in's traceback
    warm_up()

    from harness.verify.compare import VerifySpec
    from harness.verify.launch import verify

    spec = VerifySpec(settings, options.config_dir, options.steps, options.tolerance, options.timeout)
    results = []
    # A user's own code may print.
    with (
        tempfile.TemporaryDirectory(prefix="lockstep-") as folder,
        redirect_stdout(sys.stderr if options.json else sys.stdout),
    ):
        show(f"Comparing {options.steps} steps of loss={settings['loss']['name']} with one process, in fp32.")
        for result in verify(spec, Path(folder)):
            results.append(result)
            show(_line(result))
    difference = next((result for result in results if "kind" in result), None)
    if options.json:
        verdict = {"passed": difference is None, "tolerance": options.tolerance, "difference": difference}
        show_json({"version": FORMAT_VERSION, **verdict, "layouts": results})
    elif difference is None:
        show("Verified: every layout gives the same loss and gradient.")
    sys.exit(int(difference is not None))


def _line(result: dict[str, Any]) -> str:
    if "kind" not in result:
        return f"  same     {result['layout']} (within {result['error']:.1e})"
    step = f", step {result['step']}" if result.get("step") else ""
    return f"  DIFFERS  {result['layout']}{step}\n\n{result['message']}"
