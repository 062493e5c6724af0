"""The decoding of each evaluation. Unlike the training metrics, it exposes a leaking mask or a shifted label."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch

from harness.data.collators import SingleCollator
from harness.data.examples import Document, TextExample
from harness.distributed.tensors import move
from harness.engine.observer import Findings
from harness.generation.prompts import held_out_prompts
from harness.losses.config import BuildContext
from harness.losses.draft.decoding.replay import TargetAnswer, replay
from harness.losses.draft.decoding.rounds import Round, by_position, length_estimate
from harness.losses.draft.model import Draft
from harness.losses.draft.proposal import TargetWeights
from harness.losses.draft.target import Target
from harness.models.structure import max_positions
from harness.trace import progress

# The estimate and the measurement disagree only if they differ by both of these. Less is noise in a short decode.
_FAR_FACTOR, _FAR_TOKENS = 2.0, 0.5
_BATCH_TOKENS = 2**15  # on one rank, which bounds the target's KV cache


class DecodeEvaluation:
    """Each rank decodes a share of the held-out prompts. The target answers them once, at the first evaluation."""

    def __init__(self, context: BuildContext, target: Target, count: int, new_tokens: int) -> None:
        """Every rank must call it, and `run`."""
        self._target, self._world, self._new_tokens = target, context.world, new_tokens
        self._any_rank = bool if context.shard is None else context.world.any
        self._positions = max_positions(context.source.config)
        sets = {"": context.splits.eval} | {f"{name}/": each for name, each in context.splits.eval_sets.items()}
        self._prompts = [
            (prefix, prompt)
            for prefix, dataset in sets.items()
            for prompt in itertools.islice(filter(self._leaves_room, held_out_prompts(dataset)), count)
        ]
        self._prompts.sort(key=lambda entry: len(entry[1]))
        self._stops = context.stop_tokens(target.model.model)
        if self._prompts:
            self._answer = target.answerer(context, "Set loss.decode_prompts=0 to skip decoding.")

    def run(self, draft: Draft) -> Findings:
        weights = TargetWeights.for_tokens(draft.tokens, self._target.embedding_weight, self._target.output_weight)
        own: dict[int, list[Round]] = {}
        with torch.compiler.set_stance("force_eager"):  # a compiled layer would compile again for every length
            for places, answers in self._batches:
                own |= zip(places, replay(draft, weights, answers, self._stops, self._any_rank), strict=False)
        rounds = {place: each for of_rank in self._world.gather(own) for place, each in of_rank.items()}
        findings = Findings()
        for prefix in dict.fromkeys(prefix for prefix, _ in self._prompts):
            by_prompt = [rounds[place] for place, (name, _) in enumerate(self._prompts) if name == prefix]
            if pooled := [each for answer in by_prompt for each in answer]:
                numbers = length_estimate(by_prompt) | {"decode_rounds": len(pooled)}
                findings.include(Findings(numbers, tables={"acceptance": by_position(pooled)}), prefix)
        return findings

    def summary(self, evaluation: Mapping[str, float]) -> Findings:
        """Compares what `run` measured with the training estimate."""
        measured, estimate = evaluation.get("accepted_length"), evaluation.get("tau_greedy")
        if measured is None:
            cause = "No accepted length: the target ended every held-out answer at its first token."
            return Findings(notes=[cause] * any(not prefix for prefix, _ in self._prompts))
        interval = " ({accepted_length_low:.2f} to {accepted_length_high:.2f})" * ("accepted_length_low" in evaluation)
        note = f"Accepted length {measured:.2f}{interval} in {{decode_rounds}} rounds of greedy decoding".format_map(
            evaluation
        )
        return Findings(
            notes=[f"{note}." if estimate is None else f"{note}; the training estimate is {estimate:.2f}."],
            alerts=[] if estimate is None else list(disagreement(measured, estimate, self._new_tokens)),
        )

    @cached_property
    def _batches(self) -> list[tuple[list[int], list[TargetAnswer]]]:
        """The places of this rank's prompts, and their answers. A filler evens out the ranks' counts."""
        rank, ranks, batches, done = self._world.dp_rank, self._world.dp_size, [], 0
        longest = max((len(prompt) for _, prompt in self._prompts), default=0) + self._new_tokens
        while done < len(self._prompts):
            progress("Answering held-out prompts", done, len(self._prompts))
            end = min(len(self._prompts), done + ranks * max(1, _BATCH_TOKENS // longest))
            places = list(range(done + rank, end, ranks))
            fillers = [done] * (len(range(done, end, ranks)) - len(places))
            prompts = [self._prompts[place][1] for place in places + fillers]
            limits = [min(self._new_tokens, (self._positions or longest) - len(prompt)) for prompt in prompts]
            answers = map(self._with_features, prompts, self._answer(prompts, limits), limits)
            batches.append((places, list(answers)))
            progress("Answering held-out prompts", done := end, len(self._prompts))
        return batches

    def _with_features(self, prompt: list[int], answer: list[int], limit: int) -> TargetAnswer:
        ids = np.array(prompt + answer)
        batch = SingleCollator()([TextExample(0, (Document(ids, np.ones(len(ids), np.bool_)),))])
        features = self._target.features(move(batch, self._world.device)).layer_states
        return TargetAnswer(prompt + answer, len(prompt), features.contiguous().cpu(), end=len(prompt) + limit)

    def _leaves_room(self, prompt: list[int]) -> bool:
        return bool(prompt) and len(prompt) + 2 <= (self._positions or len(prompt) + 2)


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
