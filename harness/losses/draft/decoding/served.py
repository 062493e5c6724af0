"""`harness decode --server`: the same prompts on a running server, and on another with the target alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.data.randomness import keyed_rng
from harness.errors import UserError
from harness.generation.completions import CompletionRequest, CompletionServer, TimedCompletion
from harness.losses.draft.decoding.decoder import Decoded, DecodeOptions
from harness.trace import progress

_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class ServerBenchmark:
    server: CompletionServer
    answers: list[TimedCompletion]
    baseline: list[TimedCompletion]  # empty without a second server

    @classmethod
    def run(
        cls,
        server: CompletionServer,
        baseline: CompletionServer | None,
        prompts: Sequence[list[int]],
        options: DecodeOptions,
        seed: int,
    ) -> "ServerBenchmark":
        """One request at a time. The servers alternate, so that a change in the machine's load affects both."""
        seeds = keyed_rng(seed, "server").integers(2**31, size=len(prompts)).tolist()
        requests = [
            CompletionRequest(prompt, options.max_new_tokens, options.temperature, own_seed, options.stop_tokens)
            for prompt, own_seed in zip(prompts, seeds, strict=True)
        ]
        warm_up, result = replace(requests[0], max_new_tokens=_WARM_UP_TOKENS), cls(server, [], [])
        server.complete(warm_up)
        if baseline and baseline.complete(warm_up).rounds:
            raise UserError(f"{baseline.label} is speculating. Name a server that was started without a draft.")
        for number, request in enumerate(requests):
            progress(f"Decoding on {server.name}", number, len(requests))
            result.answers.append(server.complete(request))
            if baseline:
                result.baseline.append(baseline.complete(request))
        progress(f"Decoding on {server.name}", len(requests), len(requests))
        return result

    def part(self, prompts: slice) -> "ServerBenchmark":
        return replace(self, answers=self.answers[prompts], baseline=self.baseline[prompts])

    def summary(self, expected: Sequence[Decoded] | None) -> dict[str, Any]:
        """`expected` are the target's own answers, if they are greedy."""
        tokens = sum(len(answer.tokens) - 1 for answer in self.answers)
        is_speculating = any(answer.rounds for answer in self.answers)
        # An answer too short to draft for took a round for each token.
        rounds = sum(answer.rounds or len(answer.tokens) - 1 for answer in self.answers) * is_speculating
        same = expected and sum(a.tokens == b.tokens for a, b in zip(self.answers, expected, strict=True))
        speed, target_speed = _speed(self.answers), _speed(self.baseline)
        return {
            "name": self.server.name,
            "model": self.server.model,
            "speculating": is_speculating,
            "accepted_length": tokens / rounds if rounds else None,
            "tokens": tokens,
            "rounds": rounds,
            "tokens_per_second": speed,
            "target_tokens_per_second": target_speed,
            "speedup": speed / target_speed if speed and target_speed else None,
            "matches_target": None if same is None else same == len(self.answers),
            "matching_prompts": same,
        }


def _speed(answers: Sequence[TimedCompletion]) -> float | None:
    seconds = sum(answer.seconds for answer in answers)
    return sum(answer.timed_tokens for answer in answers) / seconds if seconds else None
