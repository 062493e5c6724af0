"""Decode speculatively with a draft: accepted length, acceptance per position, and speed, here or on a server."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli import options as shared
from harness.errors import UserError
from harness.report.console import make_console, showing_tasks
from harness.report.decoding import show_decoding
from harness.terminal import show_json

if TYPE_CHECKING:
    from harness.losses.draft.decoding.command import SavedDraft


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    if options.threshold > 1:
        raise UserError(f"--threshold {options.threshold:g} is not a probability. Use 0 to 1.")
    if options.threshold and options.calibrate:
        raise UserError("--calibrate needs every proposal verified. Run it first, and then use --threshold.")
    if options.max_new_tokens < 2:
        raise UserError("--max-new-tokens 1 leaves nothing to draft. Use 2 or more.")
    if options.baseline_server and not options.server:
        raise UserError("--baseline-server is what --server is compared with. Add --server, or drop it.")
    options.run = shared.best_job_of(options.run)
    with (_without_run if _is_plain_draft(options.run) else _of_run)(options) as draft:
        from harness.losses.draft.decoding.command import decode

        with showing_tasks(make_console(stderr=True)):
            result = decode(draft, shared.placement(options.device, options.precision), options)
    if options.json:
        show_json(result)
    else:
        name = draft.record.settings["loss"]["name"] if draft.record else result["method"]
        show_decoding(result, f"{name} on {result['target']}", make_console())


def _is_plain_draft(path: Path) -> bool:
    """A folder with a model's config that is not a run's `export/`, or a hub id that cannot be a mistyped path."""
    from harness.io.run_folder import RunFolder

    path = path.expanduser()
    if not path.exists():
        return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(path))) and not path.parent.exists()
    parent = RunFolder(path.parent)
    return (path / "config.json").is_file() and not (parent.is_run and path == parent.export)


@contextmanager
def _of_run(options: argparse.Namespace) -> "Iterator[SavedDraft]":
    record = shared.open_run(options)

    from harness.losses.draft.base_config import DraftConfig
    from harness.losses.draft.config import PluginDraft
    from harness.run.spec import load_recorded_job
    from harness.trained.export import builtin_loss, choose_checkpoint, exported, model_source, run_inputs

    name = record.settings["loss"]["name"]
    loss = builtin_loss(record) or load_recorded_job(record, [], trains=False, checks_data=False).config.loss
    if not isinstance(loss, DraftConfig):
        raise UserError(f"{options.run} trained loss={name}, not a draft. `harness export` says where its model is.")
    checkpoint = choose_checkpoint(record)
    inputs = run_inputs(record, options.overrides, other_files=options.prompts, reads_data=not options.prompt)
    # With --prompts, data.* describes those files and not the run's data.
    run_overrides = [each for each in options.overrides if not options.prompts or each.lstrip("+").startswith("model.")]

    from harness.losses.draft.decoding.command import SavedDraft

    source, own = model_source(record, inputs.model), loss.head() if isinstance(loss, PluginDraft) else None
    with exported(record, checkpoint, run_overrides) as folder:
        yield SavedDraft(folder, record.folder.calibration(checkpoint), source, inputs.data, record, own)


@contextmanager
def _without_run(options: argparse.Namespace) -> "Iterator[SavedDraft]":
    if not (options.prompts or options.prompt):
        raise UserError(
            f"{options.run} is not a run, so it has no held-out prompts. "
            "For a draft's folder or hub id, add --prompts FILE or --prompt TEXT."
        )
    if options.calibrate and not options.run.expanduser().exists():
        raise UserError("--calibrate saves its fit beside the draft. Download the draft, and name its folder.")
    shared.request_autoload(options)

    from harness.config.compose import override_value
    from harness.losses.draft.decoding.command import SavedDraft
    from harness.losses.draft.decoding.published import model_settings
    from harness.losses.draft.files import draft_folder
    from harness.models.source import ModelSource
    from harness.trained.export import default_inputs

    folder = draft_folder(str(options.run), "RUN")
    model = model_settings(folder, target_is_given=override_value("model.name", options.overrides) is not None)
    inputs = default_inputs(model, options.prompts, options.overrides)
    yield SavedDraft(folder, folder / "calibration.json", ModelSource(inputs.model), inputs.data)


def _parser() -> argparse.ArgumentParser:
    parser = shared.parser("decode", __doc__)
    shared.add_run(parser, "data.fields.prompt=NAME", also="; or a draft's folder or hub id")
    given = parser.add_mutually_exclusive_group().add_argument
    files = "in any data format, or one per line; may be repeated (default: the run's held-out data)"
    given("--prompts", action="append", metavar="FILE", help=files)
    given("--prompt", action="append", metavar="TEXT", help="a user's message; may be repeated")
    add = parser.add_argument
    add("--limit", type=shared.positive_int, metavar="N", help="prompts to take from each file (default: 8)")
    add("--max-new-tokens", type=shared.positive_int, default=64, metavar="N", help="per answer (default: 64)")
    add("--temperature", type=shared.non_negative, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--seed", type=shared.count, default=0, metavar="N", help="for sampling (default: 0)")
    add("--proposals", type=shared.positive_int, metavar="N", help="per round (default: as many as a block gives)")
    add("--threshold", type=shared.non_negative, default=0.0, metavar="C", help="least confidence to verify (DSpark)")
    add("--calibrate", action="store_true", help="fit DSpark's confidence, and save the fit for --threshold")
    add("--device", choices=["auto", "cpu", "cuda", "npu"], default="auto")
    add("--precision", choices=["fp32", "bf16"], help="default: fp32 on a CPU, bf16 on accelerators")
    add("--show", action="store_true", help="print the answers too")
    shared.add_json(parser)
    add = parser.add_argument_group("on a running server too", "Any key is read from $OPENAI_API_KEY.").add_argument
    add("--server", metavar="URL", help="vLLM, SGLang or llama.cpp with this draft, as http://HOST:PORT")
    add("--baseline-server", metavar="URL", help="another with the target alone, for the server's speed-up")
    return parser
