"""`harness decode`: decodes prompts with and without the draft, here and on any servers."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.data.config import TextConfig
from harness.errors import UserError
from harness.generation.chat import ChatFormat
from harness.generation.completions import connect
from harness.io.run_folder import RunRecord
from harness.losses.draft.architecture import Architecture, CustomSpec
from harness.losses.draft.decoding import calibration
from harness.losses.draft.decoding.benchmark import Benchmark
from harness.losses.draft.decoding.decoder import DecodeOptions, SpeculativeDecoder
from harness.losses.draft.decoding.prompts import each_turn, read_prompts
from harness.losses.draft.decoding.served import ServerBenchmark
from harness.losses.draft.files import (
    check_shared_matrices,
    check_target,
    draft_from,
    meta_draft,
    read_architecture,
    read_weights,
)
from harness.losses.draft.layouts import method_name
from harness.models.language_model import LanguageModel
from harness.models.model_files import dtype_name
from harness.models.source import ModelSource
from harness.models.structure import max_positions
from harness.terminal import say

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SavedDraft:
    folder: Path
    calibration_file: Path
    source: ModelSource  # its target
    data: TextConfig
    record: RunRecord | None = None
    own: CustomSpec | None = None  # a user's method


def decode(draft: SavedDraft, placement: tuple[torch.device, torch.dtype], options: Namespace) -> dict[str, Any]:
    """`options` are the command's flags. Returns what `--json` prints."""
    source, (device, dtype) = draft.source, placement
    shape = read_architecture(draft.folder, source, draft.own)
    _check_options(options, shape)
    saved_scales = calibration.load(draft.calibration_file) if options.threshold or options.calibrate else {}
    scales = saved_scales.get(options.temperature, ()) if options.threshold else ()
    check_target(shape, source, str(options.run))
    server = options.server and connect(options.server, "--server")
    baseline = options.baseline_server and connect(options.baseline_server, "--baseline-server")
    chat_format = ChatFormat(draft.data, source.tokenizer)
    groups = read_prompts(
        draft.record, options, draft.data, chat_format, max_positions(source.config) or shape.max_positions
    )

    target = LanguageModel.load(source, dtype, device, packs=False)
    stops = chat_format.stop_tokens(target.model)
    decoding = DecodeOptions(
        options.max_new_tokens, options.temperature, stops, options.proposals, options.threshold, scales
    )
    model = draft_from(shape, read_weights(draft.folder, shape))
    check_shared_matrices(draft.folder, model, target.model.get_input_embeddings().weight, target.head.weight)
    decoder = SpeculativeDecoder(model, target)
    prompts: list[list[int]] = []
    parts: dict[str, slice] = {}
    for path, asked in groups.items():
        start = len(prompts)
        prompts += [ids for each in asked for ids in each_turn(each, decoder, decoding, chat_format, options.seed)]
        parts[path] = slice(start, len(prompts))
    served = ServerBenchmark.run(server, baseline, prompts, decoding, options.seed) if server else None
    if served and not any(answer.rounds for answer in served.answers):
        hint = ", and without --disable-log-stats" * (server.name == "vLLM")
        say(f"Warning: {server.label} is not speculating. Start it as `harness export` prints{hint}.")
    benchmark = Benchmark.run(decoder, prompts, decoding, options.seed)

    result = {"version": FORMAT_VERSION, **_summary(benchmark, served), "device": device.type}
    result |= {"method": method_name(shape), "target": source.name, "cache": decoder.plan.kind.__name__}
    result |= {"precision": dtype_name(dtype), "temperature": options.temperature}
    result |= {"threshold": options.threshold, "threshold_calibrated": bool(scales)}
    if options.prompts:
        result["files"] = {
            path: _summary(benchmark.part(part), served and served.part(part)) for path, part in parts.items()
        }
    if options.calibrate:
        result["calibration"] = {**benchmark.calibrate(), "file": str(draft.calibration_file)}
        calibration.save(draft.calibration_file, options.temperature, result["calibration"]["scales"])
    if options.show:
        result["answers"] = [chat_format.content(answer.tokens) for answer in benchmark.drafted]
    return result


def _summary(ours: Benchmark, served: ServerBenchmark | None) -> dict[str, Any]:
    summary = ours.summary() if ours.has_rounds else {"prompts": len(ours.drafted), "rounds": 0}
    expected = None if ours.options.temperature else ours.target_only
    return summary | ({"server": served.summary(expected)} if served else {})


def _check_options(options: Namespace, shape: Architecture) -> None:
    if (options.threshold or options.calibrate) and not meta_draft(shape).predicts_acceptance:
        flag = "--calibrate" if options.calibrate else "--threshold"
        raise UserError(f"{flag} needs a confidence head, as loss=dspark trains. Drop it.")
    if (options.proposals or 0) > shape.proposals:
        raise UserError(f"--proposals {options.proposals} is more than a block gives. Use at most {shape.proposals}.")
