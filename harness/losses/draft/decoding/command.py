"""The implementation of `harness decode`."""

import itertools
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from harness.data.config import TextConfig
from harness.data.text.load import load_text_data
from harness.data.text.samples import Chat
from harness.data.text.sources import find_sources
from harness.errors import UserError
from harness.generation.cache import check_cacheable
from harness.generation.chat import ChatFormat
from harness.generation.prompts import PromptReader
from harness.io.run_folder import RunRecord
from harness.losses.draft.architecture import Architecture, MarkovHeadSpec
from harness.losses.draft.decoding import calibration
from harness.losses.draft.decoding.benchmark import Benchmark
from harness.losses.draft.decoding.decoder import DecodeOptions, SpeculativeDecoder
from harness.losses.draft.decoding.evaluation import held_out_prompts
from harness.losses.draft.files import check_target, load_draft, read_architecture
from harness.models.language_model import LanguageModel
from harness.models.source import ModelSource

FORMAT_VERSION = 1
_DEFAULT_LIMIT = 8


def decode(
    record: RunRecord,
    draft: Path,
    calibration_file: Path,
    source: ModelSource,
    data: TextConfig,
    placement: tuple[torch.device, torch.dtype],
    options: Namespace,
) -> dict[str, Any]:
    """`options` are the command's flags. Returns what `--json` prints."""
    shape, (device, dtype) = read_architecture(draft), placement
    _check_options(options, shape)
    saved_scales = calibration.load(calibration_file) if options.threshold or options.calibrate else {}
    scales = saved_scales.get(options.temperature, ()) if options.threshold else ()
    check_target(shape, source, str(record.path))
    check_cacheable(source.config, source.name, "They cannot be rolled back after a rejected proposal.")

    chat_format = ChatFormat(data, source.tokenizer)
    limit = options.limit or len(options.prompt or ()) or _DEFAULT_LIMIT
    prompts = list(itertools.islice(_prompts(record, options, data, chat_format), limit))
    _check_prompts(prompts, options, shape)
    target = LanguageModel(source.causal_lm(dtype).to(device), source.name)
    stops = chat_format.stop_tokens(target.model)
    decoding = DecodeOptions(
        options.max_new_tokens, options.temperature, stops, options.proposals, options.threshold, scales
    )
    benchmark = Benchmark.run(SpeculativeDecoder(load_draft(draft), target), prompts, decoding, options.seed)

    result = {"version": FORMAT_VERSION, **benchmark.summary(), "device": device.type}
    result |= {"precision": str(dtype).removeprefix("torch."), "temperature": options.temperature}
    result |= {"threshold": options.threshold, "threshold_calibrated": bool(scales)}
    if options.calibrate:
        result["calibration"] = {**benchmark.calibrate(), "file": str(calibration_file)}
        calibration.save(calibration_file, options.temperature, result["calibration"]["scales"])
    if options.show:
        result["answers"] = [chat_format.content(answer.tokens) for answer in benchmark.drafted]
    return result


def _prompts(record: RunRecord, options: Namespace, data: TextConfig, chat_format: ChatFormat) -> Iterator[list[int]]:
    if options.prompt:
        for text in options.prompt:
            yield chat_format.prompt(Chat([{"role": "user", "content": text}]), "--prompt")
    elif options.prompts is not None:
        for prompt in PromptReader(find_sources("--prompts", options.prompts, data), data):
            yield chat_format.prompt(prompt.opening, prompt.place)
    else:
        splits = load_text_data(data, chat_format.tokenizer, pairs=False)
        if splits.fingerprint != record.metadata["data"]["fingerprint"]:
            print("The data has changed since the run, so these prompts may have been trained on.", file=sys.stderr)
        yield from held_out_prompts(splits.eval)


def _check_options(options: Namespace, shape: Architecture) -> None:
    if (options.threshold or options.calibrate) and not isinstance(shape.head, MarkovHeadSpec):
        flag = "--calibrate" if options.calibrate else "--threshold"
        raise UserError(f"{flag} needs a confidence head, which only loss=dspark trains. Drop it.")
    if (options.proposals or 0) > shape.proposals:
        raise UserError(f"--proposals {options.proposals} is more than a block gives. Use at most {shape.proposals}.")


def _check_prompts(prompts: list[list[int]], options: Namespace, shape: Architecture) -> None:
    if not prompts:
        subject = f"--prompts {options.prompts} holds no prompt" if options.prompts else "The run held nothing out"
        raise UserError(f"{subject}. Give some with --prompts FILE or --prompt TEXT.")
    if options.calibrate and len(prompts) < 2:
        raise UserError("--calibrate fits on some prompts and is tested on others. Give at least two.")
    for number, prompt in enumerate(prompts, start=1):
        if len(prompt) + 2 > shape.max_positions:
            raise UserError(
                f"Prompt {number} has {len(prompt):,} tokens, which leaves no room in the target's "
                f"{shape.max_positions:,} positions. Shorten it."
            )
