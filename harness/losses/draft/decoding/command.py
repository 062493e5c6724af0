"""`harness decode`: decodes prompts with and without the draft, and summarises speed and acceptance."""

import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from harness.data.config import TextConfig
from harness.data.randomness import keyed_rng
from harness.data.text.load import load_text_data
from harness.data.text.records import Chat
from harness.data.text.sources import find_sources
from harness.data.text.summary import listing_warnings
from harness.errors import UserError
from harness.generation.chat import ChatFormat
from harness.generation.prompts import Conversation, LengthLimits, PromptReader, Reply, held_out_prompts
from harness.io.run_folder import RunRecord
from harness.losses.draft.architecture import Architecture, CustomSpec
from harness.losses.draft.decoding import calibration
from harness.losses.draft.decoding.decoder import Decoded, DecodeOptions, SpeculativeDecoder
from harness.losses.draft.decoding.rounds import Round, by_position, length_estimate
from harness.losses.draft.files import (
    check_shared_matrices,
    check_target,
    draft_from,
    meta_draft,
    read_architecture,
    read_weights,
)
from harness.models.language_model import LanguageModel
from harness.models.source import ModelSource
from harness.terminal import say
from harness.trace import progress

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
    own: CustomSpec | None = None,
) -> dict[str, Any]:
    """`options` are the command's flags, and `own` a user's method. Returns what `--json` prints."""
    shape, (device, dtype) = read_architecture(draft, source, own), placement
    _check_options(options, shape)
    saved_scales = calibration.load(calibration_file) if options.threshold or options.calibrate else {}
    scales = saved_scales.get(options.temperature, ()) if options.threshold else ()
    check_target(shape, source, str(record.path))

    chat_format = ChatFormat(data, source.tokenizer)
    limit = options.limit or len(options.prompt or ()) or _DEFAULT_LIMIT
    lengths = LengthLimits(options.max_new_tokens, shape.max_positions)
    asked = list(itertools.islice(_prompts(record, options, data, chat_format, lengths), limit))
    _check_prompts([each.ids if isinstance(each, Conversation) else each for each in asked], options, shape)
    target = LanguageModel.load(source, dtype, device, packs=False)
    stops = chat_format.stop_tokens(target.model)
    decoding = DecodeOptions(
        options.max_new_tokens, options.temperature, stops, options.proposals, options.threshold, scales
    )
    model = draft_from(shape, read_weights(draft, shape))
    check_shared_matrices(draft, model, target.model.get_input_embeddings().weight, target.head.weight)
    decoder = SpeculativeDecoder(model, target)
    prompts = [ids for each in asked for ids in _turns(each, decoder, decoding, chat_format, options.seed)]
    benchmark = Benchmark.run(decoder, prompts, decoding, options.seed)

    result = {"version": FORMAT_VERSION, **benchmark.summary(), "device": device.type}
    result |= {"cache": decoder.plan.kind.__name__}
    result |= {"precision": str(dtype).removeprefix("torch."), "temperature": options.temperature}
    result |= {"threshold": options.threshold, "threshold_calibrated": bool(scales)}
    if options.calibrate:
        result["calibration"] = {**benchmark.calibrate(), "file": str(calibration_file)}
        calibration.save(calibration_file, options.temperature, result["calibration"]["scales"])
    if options.show:
        result["answers"] = [chat_format.content(answer.tokens) for answer in benchmark.drafted]
    return result


def _prompts(
    record: RunRecord, options: Namespace, data: TextConfig, chat_format: ChatFormat, lengths: LengthLimits
) -> Iterator[list[int] | Conversation]:
    if options.prompt:
        for text in options.prompt:
            yield chat_format.prompt(Chat([{"role": "user", "content": text}]), "--prompt")
    elif options.prompts is not None:
        listing = find_sources("--prompts", options.prompts, data)
        for warning in listing_warnings(listing, for_training=False):
            say(f"Warning: {warning}")
        yield from (Conversation(prompt, chat_format, lengths) for prompt in PromptReader(listing.sources, data))
    else:
        splits = load_text_data(data, chat_format.tokenizer, pairs=False)
        if splits.fingerprint != record.metadata["data"]["fingerprint"]:
            say("The data has changed or is now read differently, so the run may have trained on these prompts.")
        yield from held_out_prompts(splits.eval)


def _turns(
    asked: list[int] | Conversation,
    decoder: SpeculativeDecoder,
    options: DecodeOptions,
    chat_format: ChatFormat,
    seed: int,
) -> Iterator[list[int]]:
    """The prompt of each turn. Later ones hold the target's own answers, and both timed loops get the same."""
    if not isinstance(asked, Conversation):
        yield asked
        return
    while asked.max_tokens > 1:
        yield asked.ids
        if len(asked.replies) + 1 == asked.prompt.turns.count(None):
            return
        tokens = decoder.target_only(asked.ids, options, asked.rng(seed)).tokens
        stopped = tokens[-1] in options.stop_tokens
        content = chat_format.content(tokens[:-1] if stopped else tokens)
        asked.add(Reply({"role": "assistant", "content": content}, cut_off=not stopped))


def _check_options(options: Namespace, shape: Architecture) -> None:
    if (options.threshold or options.calibrate) and not meta_draft(shape).predicts_acceptance:
        flag = "--calibrate" if options.calibrate else "--threshold"
        raise UserError(f"{flag} needs a confidence head, as loss=dspark trains. Drop it.")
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


_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Benchmark:
    options: DecodeOptions
    drafted: list[Decoded]
    target_only: list[Decoded]

    @classmethod
    def run(
        cls, decoder: SpeculativeDecoder, prompts: Sequence[list[int]], options: DecodeOptions, seed: int
    ) -> "Benchmark":
        """The two loops alternate, so that a change in the machine's load affects both."""
        drafted: list[Decoded] = []
        target_only: list[Decoded] = []
        loops = (decoder.speculate, drafted), (decoder.target_only, target_only)
        for loop, _ in loops:
            loop(prompts[0], replace(options, max_new_tokens=_WARM_UP_TOKENS), keyed_rng(seed, "warm-up"))
        for number, prompt in enumerate(prompts):
            progress("Decoding", number, len(prompts))
            for loop, results in loops:
                results.append(loop(prompt, options, keyed_rng(seed, "decode", number)))
        progress("Decoding", len(prompts), len(prompts))
        if not all(any(len(each.tokens) > 1 for each in results) for _, results in loops):
            raise UserError("The target ended every answer at its first token, so nothing was drafted. Try --prompt.")
        return cls(options, drafted, target_only)

    def summary(self) -> dict[str, Any]:
        rounds, speed, target_speed = _rounds(self.drafted), _speed(self.drafted), _speed(self.target_only)
        same = sum(ours.tokens == theirs.tokens for ours, theirs in zip(self.drafted, self.target_only, strict=True))
        greedy = not self.options.temperature  # sampled answers match only in distribution
        return {
            **length_estimate([answer.rounds for answer in self.drafted]),
            "speedup": speed / target_speed,
            "matches_target": same == len(self.drafted) if greedy else None,
            "matching_prompts": same if greedy else None,
            "prompts": len(self.drafted),
            "rounds": len(rounds),
            "tokens": sum(each.committed for each in rounds),
            "verified_per_round": sum(each.verified for each in rounds) / len(rounds),
            "tokens_per_second": speed,
            "target_tokens_per_second": target_speed,
            "positions": by_position(rounds),
        }

    def calibrate(self) -> dict[str, Any]:
        """Fit on every other prompt and test on the rest, since the rounds of one answer are correlated."""
        fitted, tested = _rounds(self.drafted[::2]), _rounds(self.drafted[1::2])
        if not all(any(each.verified for each in rounds) for rounds in (fitted, tested)):
            raise UserError("Too few proposals were verified to calibrate. Raise --limit or --max-new-tokens.")
        scales = calibration.fit(fitted)
        return {
            "scales": scales,
            "error_before": calibration.error(tested, [1.0] * len(scales)),
            "error_after": calibration.error(tested, scales),
            "fitted_rounds": len(fitted),
            "judged_rounds": len(tested),
        }


def _rounds(answers: Sequence[Decoded]) -> list[Round]:
    return [each for answer in answers for each in answer.rounds]


def _speed(answers: Sequence[Decoded]) -> float:
    return sum(len(answer.tokens) - 1 for answer in answers) / sum(answer.seconds for answer in answers)
