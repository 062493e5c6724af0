"""Greedy speculative decoding without the target, from answers that it has already given.

Greedy output does not depend on the draft, so a proposal is accepted exactly if it is the answer's next token.
The draft still gets only what lies before its anchor, and its own earlier proposals.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from harness.losses.draft.decoding.proposer import ContextRows, Proposer
from harness.losses.draft.decoding.rounds import Round
from harness.losses.draft.model import Draft
from harness.losses.draft.proposal import TargetWeights


class TargetAnswer(NamedTuple):
    ids: list[int]  # the prompt and the answer
    prompt_length: int
    features: Tensor  # [tokens, target layers x hidden], on the host
    end: int  # the most tokens that it might have had, if no stop token had come


def replay(
    draft: Draft,
    target: TargetWeights,
    answers: Sequence[TargetAnswer],
    stops: Collection[int],
    any_rank: Callable[[bool], bool] = bool,
) -> list[list[Round]]:
    """Each answer's rounds. For a sharded draft, `any_rank` is a collective, which keeps the ranks' passes equal."""
    proposer = Proposer(draft, target, max(len(each.ids) for each in answers), len(answers))
    features = [each.features.to(target.output.device) for each in answers]
    seen, anchors = [0] * len(answers), [each.prompt_length for each in answers]
    rounds: list[list[Round]] = [[] for _ in answers]

    def rows(index: int, start: int, end: int) -> ContextRows:
        return ContextRows(index, start, features[index][start:end], answers[index].ids[start + 1 : end + 1])

    while any_rank(bool(active := [index for index, each in enumerate(answers) if anchors[index] < len(each.ids) - 1])):
        new = [rows(index, seen[index], anchors[index]) for index in active] or [rows(0, 0, 1)]
        for index, proposed in zip(active, proposer.propose(new, draft.architecture.proposals), strict=False):
            answer, anchor = answers[index], anchors[index]
            rest = answer.ids[anchor + 1 :]
            wrong = [
                depth for depth, (token, right) in enumerate(zip(proposed.tokens, rest, strict=False)) if token != right
            ]
            verified = len(proposed.to_verify(stops, room=answer.end - anchor - 1))
            accepted = min(verified, len(rest), *wrong)
            committed = min(accepted + 1, len(rest))
            rounds[index].append(
                Round(anchor, proposed.tokens, proposed.confidence_logits, verified, accepted, committed)
            )
            seen[index], anchors[index] = anchor, anchor + committed
    return rounds
