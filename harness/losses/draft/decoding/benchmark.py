"""Times decoding with and without the draft, and summarises speed and acceptance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.data.randomness import keyed_rng
from harness.errors import UserError
from harness.losses.draft.decoding import calibration
from harness.losses.draft.decoding.decoder import Decoded, DecodeOptions, SpeculativeDecoder
from harness.losses.draft.decoding.rounds import Round, by_position, length_estimate
from harness.trace import progress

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
        if not (result := cls(options, drafted, target_only)).has_rounds:
            raise UserError("The target ended every answer at its first token, so nothing was drafted. Try --prompt.")
        return result

    @property
    def has_rounds(self) -> bool:
        return all(any(len(each.tokens) > 1 for each in results) for results in (self.drafted, self.target_only))

    def part(self, prompts: slice) -> "Benchmark":
        return replace(self, drafted=self.drafted[prompts], target_only=self.target_only[prompts])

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
