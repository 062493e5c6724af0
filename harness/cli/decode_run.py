"""`harness decode`, once its arguments are known to make sense."""

import itertools
import json
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from harness.cli.options import placement
from harness.data.config import TextConfig
from harness.data.text.load import load_text_data
from harness.data.text.samples import Chat
from harness.data.text.sources import find_sources
from harness.errors import UserError
from harness.losses.draft.architecture import Architecture, MarkovHeadSpec
from harness.losses.draft.decoding import calibration
from harness.losses.draft.decoding.benchmark import Benchmark
from harness.losses.draft.decoding.cache import check_cacheable
from harness.losses.draft.decoding.chat import ChatFormat
from harness.losses.draft.decoding.decoder import Decoder, Policy
from harness.losses.draft.decoding.trial import held_out_prompts
from harness.losses.draft.files import check_target, load_draft, read_architecture
from harness.models.language_model import LanguageModel
from harness.models.source import ModelSource
from harness.regenerate.prompts import PromptReader
from harness.report.console import TaskProgress, make_console, show_fields
from harness.run.record import RunRecord
from harness.trace import listening

FORMAT_VERSION = 1
_DEFAULT_LIMIT = 8
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


def decode(record: RunRecord, draft: Path, saved: Path, options: Namespace) -> None:
    """`saved` is the draft's calibration file."""
    shape = read_architecture(draft)
    _check_options(options, shape)
    known = calibration.load(saved) if options.threshold or options.calibrate else {}
    scales = known.get(options.temperature, ()) if options.threshold else ()
    inputs = record.inputs(options.overrides, other_files=options.prompts)
    source = ModelSource(inputs.model)
    record.check_target(source.name, source.revision)
    check_target(shape, source, str(record.path))
    check_cacheable(source.config, source.name, "They cannot be rolled back after a refused proposal.")
    device, dtype = placement(options.device, options.precision)

    chat_format, warnings = ChatFormat(inputs.data, source.tokenizer), make_console(stderr=True)
    with closing(TaskProgress(warnings)) as bars, listening(bars):
        limit = options.limit or len(options.prompt or ()) or _DEFAULT_LIMIT
        prompts = list(itertools.islice(_prompts(record, options, inputs.data, chat_format, warnings), limit))
        _check_prompts(prompts, options, shape)
        target = LanguageModel(source.causal_lm(dtype).to(device), source.name)
        stops = chat_format.stop_tokens(target.model)
        policy = Policy(
            options.max_new_tokens, options.temperature, stops, options.proposals, options.threshold, scales
        )
        benchmark = Benchmark.run(Decoder(load_draft(draft), target), prompts, policy, options.seed)

    result = {"version": FORMAT_VERSION, **benchmark.summary(), "device": device.type}
    result |= {"precision": str(dtype).removeprefix("torch."), "temperature": options.temperature}
    result |= {"threshold": options.threshold, "threshold_calibrated": bool(scales)}
    if options.calibrate:
        result["calibration"] = {**benchmark.calibrate(), "file": str(saved)}
        calibration.save(saved, options.temperature, result["calibration"]["scales"])
    if options.show:
        result["answers"] = [chat_format.content(answer.tokens) for answer in benchmark.drafted]
    if options.json:
        print(json.dumps(result))
    else:
        _show(result, f"{record.settings['loss']['name']} on {source.name}", make_console())


def _check_options(options: Namespace, shape: Architecture) -> None:
    if (options.threshold or options.calibrate) and not isinstance(shape.head, MarkovHeadSpec):
        flag = "--calibrate" if options.calibrate else "--threshold"
        raise UserError(f"{flag} needs a confidence head, which only loss=dspark trains. Drop it.")
    if (options.proposals or 0) > shape.proposals:
        raise UserError(f"--proposals {options.proposals} is more than a block gives. Use at most {shape.proposals}.")


def _prompts(
    record: RunRecord, options: Namespace, data: TextConfig, chat_format: ChatFormat, warnings: Console
) -> Iterator[list[int]]:
    if options.prompt:
        for text in options.prompt:
            yield chat_format.prompt(Chat([{"role": "user", "content": text}]), "--prompt")
    elif options.prompts is not None:
        for prompt in PromptReader(find_sources("--prompts", options.prompts, data), data):
            yield chat_format.prompt(prompt.opening, prompt.place)
    else:
        splits = load_text_data(data, chat_format.tokenizer, pairs=False)
        if splits.fingerprint != record.facts["data"]["fingerprint"]:
            warnings.print("The data is not as the run read it, so these prompts may have been trained on.")
        yield from held_out_prompts(splits.eval)


def _check_prompts(prompts: list[list[int]], options: Namespace, shape: Architecture) -> None:
    if not prompts:
        subject = f"--prompts {options.prompts} holds no prompt" if options.prompts else "The run held nothing out"
        raise UserError(f"{subject}. Give some with --prompts FILE or --prompt TEXT.")
    if options.calibrate and len(prompts) < 2:
        raise UserError("--calibrate fits on some prompts and is judged on others. Give at least two.")
    for number, prompt in enumerate(prompts, start=1):
        if len(prompt) + 2 > shape.max_positions:
            raise UserError(
                f"Prompt {number} has {len(prompt):,} tokens, which leaves no room in the target's "
                f"{shape.max_positions:,} positions. Shorten it."
            )


def _show(result: dict[str, Any], title: str, console: Console) -> None:
    for number, answer in enumerate(result.get("answers", []), start=1):
        console.print(f"Answer {number}", style="bold")
        console.print(_CONTROL.sub("\ufffd", answer), end="\n\n")
    manner = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    console.print(f"{title}: {manner}, {result['device']}, {result['precision']}", style="bold")
    show_fields(console, dict(_fields(result)))
    table = Table(box=None, padding=(0, 0, 0, 2))
    for heading in ("Position", "Proposed", "Accepted", "Survival", "Conditional"):
        table.add_column(heading, justify="right")
    for row in result["positions"]:
        shares = ("-" if row[name] is None else f"{row[name]:.1%}" for name in ("survival", "conditional"))
        table.add_row(*(f"{row[name]:,}" for name in ("position", "proposed", "accepted")), *shares)
    if table.rows:
        console.print()
        console.print(table)


def _fields(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Prompts", "{prompts:,}".format_map(result)
    yield "Accepted length", "{accepted_length:.2f} ({tokens:,} tokens in {rounds:,} rounds)".format_map(result)
    speeds = "{speedup:.2f}x ({tokens_per_second:,.1f} tokens/s; the target alone {target_tokens_per_second:,.1f})"
    yield "Speed", speeds.format_map(result)
    if result["matches_target"]:
        yield "Output", "the same as the target's own"
    elif result["matches_target"] is not None:
        cause = "Rounding breaks ties differently by block size" + (
            "; try --precision fp32." if result["precision"] == "bfloat16" else ", but seldom in float32."
        )
        yield "Output", f"the target's own for only {result['matching_prompts']} of {result['prompts']}. {cause}"
    if result["threshold"]:
        state = "calibrated" if result["threshold_calibrated"] else "not calibrated for this temperature"
        yield "Threshold", f"{result['threshold']:g}, {state}; {result['verified_per_round']:.2f} verified per round"
    if fit := result.get("calibration"):
        words = (
            "{error_before:.1%} -> {error_after:.1%} on {judged_rounds:,} rounds, fitted on {fitted_rounds:,} others"
        )
        yield "Calibration error", words.format_map(fit)
        yield "Saved in", fit["file"]
