"""The short decode that ends a run. Unlike the training metrics, it exposes a leaking mask or a shifted label."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from harness.distributed.device import is_simulated
from harness.distributed.world import World
from harness.engine.observer import Findings
from harness.generation.chat import stop_tokens
from harness.generation.probe import CachePlan, plan_rewinding
from harness.generation.prompts import held_out_prompts
from harness.losses.config import BuildContext
from harness.losses.draft.decoding.decoder import DecodeOptions, SpeculativeDecoder, accepted_length, by_position
from harness.losses.draft.model import DraftModel
from harness.models.language_model import LanguageModel
from harness.trace import progress

# The estimate and the measurement disagree only if they differ by both of these. Less is a short decode's noise.
_FAR_FACTOR, _FAR_TOKENS = 2.0, 0.5


@dataclass(frozen=True)
class DecodeEvaluation:
    prompts: list[list[int]]
    options: DecodeOptions
    is_sharded: bool = False  # all ranks must then run the draft; otherwise rank 0 decodes alone
    plan: CachePlan | None = None

    @classmethod
    def on_held_out(cls, context: BuildContext, target: LanguageModel, count: int, new_tokens: int) -> Self | None:
        """None if there is nothing to decode. Every rank must call it."""
        prompts = list(itertools.islice(held_out_prompts(context.splits.eval), count))
        stops = stop_tokens(target.model, context.source.tokenizer, context.splits.summary.get("stop_tokens", ()))
        options = DecodeOptions(new_tokens, stop_tokens=stops)
        if not prompts or not context.trains or is_simulated():
            return None
        context.world.barrier("loading the target")
        plan = plan_rewinding(target, "Set loss.decode_prompts=0 to skip decoding.", context.world)
        return cls(prompts, options, context.shard is not None, plan)

    def run(self, draft: DraftModel, target: LanguageModel, world: World) -> Findings:
        """Every rank must call it."""
        if not (self.is_sharded or world.is_main):
            return Findings()
        decoder = SpeculativeDecoder(draft, target, world if self.is_sharded else World(device=world.device), self.plan)
        rng, rounds = np.random.default_rng(0), []  # the generator is unused, since decoding is greedy
        with torch.compiler.set_stance("force_eager"):  # a compiled target would compile again for every length
            for done, prompt in enumerate(self.prompts, start=1):
                rounds += decoder.speculate(prompt, self.options, rng).rounds
                progress("Decoding", done, len(self.prompts))
        if not rounds:
            return Findings(notes=["No accepted length: the target ended every held-out answer at its first token."])
        numbers = {"accepted_length": accepted_length(rounds), "decode_rounds": len(rounds)}
        return Findings(numbers, tables={"acceptance": by_position(rounds)})

    def summary(self, evaluation: Mapping[str, float]) -> Findings:
        """Compares what `run` measured with the training estimate."""
        measured, estimate = evaluation.get("accepted_length"), evaluation.get("tau_greedy")
        if measured is None:
            return Findings()
        note = f"Accepted length {measured:.2f} in {evaluation['decode_rounds']} rounds of greedy decoding"
        return Findings(
            notes=[f"{note}." if estimate is None else f"{note}; the training estimate is {estimate:.2f}."],
            alerts=[] if estimate is None else list(disagreement(measured, estimate, self.options.max_new_tokens)),
        )


def disagreement(measured: float, estimate: float, new_tokens: int) -> Iterator[str]:
    def far_above(one: float, other: float) -> bool:
        return one - other > _FAR_TOKENS and one - 1 > _FAR_FACTOR * (other - 1)

    title = f"Real decoding accepts {measured:.2f} tokens per round, but training estimates {estimate:.2f}.\n"
    if far_above(min(estimate, new_tokens - 1), measured):
        yield (
            f"{title}The draft predicts the data better than it predicts the target. Train on the target's own "
            "answers (`harness regenerate`). If you did, confirm with `harness decode`, then suspect a leaking mask "
            "or shifted labels in any code that you changed."
        )
    elif far_above(measured, estimate):
        yield (
            f"{title}The target's own answers are easier to draft than this data: they may repeat themselves, or "
            "the data may be unlike them. Read some with `harness decode --show`; see also `harness regenerate`."
        )
