"""DSpark: a Markov head on the backbone, trained to match the target and to predict its own acceptance."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from harness.engine.loss import Output
from harness.losses.draft.architecture import Architecture, MarkovHeadSpec
from harness.losses.draft.batch import DraftBatch
from harness.losses.draft.blocks import acceptance, teacher_metrics, token_metrics, weighted_mean
from harness.losses.draft.layers import initialise_normal
from harness.losses.draft.logits import Correction
from harness.losses.draft.model import BlockDraft
from harness.losses.draft.probes import HeadInputs
from harness.losses.draft.proposal import Proposal
from harness.losses.draft.vocabulary import VocabularyHead


class MarkovHead(nn.Module):
    """DSpark's low-rank correction to the logits: `markov_w2` of a feature of the previous token."""

    def __init__(self, architecture: Architecture, spec: MarkovHeadSpec) -> None:
        super().__init__()
        self.kind = spec.kind
        self.markov_w1 = nn.Embedding(architecture.vocab_size, spec.rank)
        self.markov_w2 = nn.Linear(spec.rank, architecture.output_size, bias=False)
        if spec.kind == "gated":
            self.gate_proj = nn.Linear(architecture.hidden_size + spec.rank, spec.rank)
        if spec.kind == "rnn":
            self.joint_proj = nn.Linear(architecture.hidden_size + 2 * spec.rank, 3 * spec.rank)

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        """The features of whole blocks, [blocks, block size, rank], given `markov_w1` of the previous tokens."""
        if self.kind != "rnn":
            return self.advance(hidden, embedded, embedded)[0]
        state, features = torch.zeros_like(embedded[:, 0]), []
        for slot_hidden, slot_embedded in zip(hidden.unbind(1), embedded.unbind(1), strict=True):
            feature, state = self.advance(slot_hidden, slot_embedded, state)
            features.append(feature)
        return torch.stack(features, dim=1)

    def advance(self, hidden: Tensor, embedded: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One slot's feature and the next state. Only `rnn` reads the state, which starts a block at 0."""
        if self.kind == "vanilla":
            return embedded, state
        if self.kind == "gated":
            return self.gate_proj(torch.cat([hidden, embedded], dim=-1)).sigmoid() * embedded, state
        keep, candidate, output = self.joint_proj(torch.cat([state, embedded, hidden], dim=-1)).chunk(3, dim=-1)
        return output.tanh(), keep.sigmoid() * state + (1 - keep.sigmoid()) * candidate.tanh()


class ConfidenceHead(nn.Module):
    """Predicts, as a logit, the probability that the target accepts a slot's proposal."""

    def __init__(self, architecture: Architecture, spec: MarkovHeadSpec) -> None:
        super().__init__()
        self.reads_token = spec.feeds_confidence
        self.proj = nn.Linear(architecture.hidden_size + spec.rank * self.reads_token, 1)

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        return self.proj(torch.cat([hidden, embedded], dim=-1) if self.reads_token else hidden)[..., 0].float()


class DSpark(BlockDraft):
    terms = ("tokens", "confidence")
    stop_at_non_target = needs_teacher = predicts_acceptance = True

    def __init__(
        self, architecture: Architecture, ce_weight: float = 1.0, l1_weight: float = 0.0, confidence_weight: float = 1.0
    ) -> None:
        super().__init__(architecture)
        assert isinstance(architecture.head, MarkovHeadSpec)
        self.ce_weight, self.l1_weight, self.confidence_weight = ce_weight, l1_weight, confidence_weight
        self.markov_head = MarkovHead(architecture, architecture.head)
        self.confidence_head = ConfidenceHead(architecture, architecture.head)

    def initialise(self) -> None:
        super().initialise()
        initialise_normal(self.markov_head, self.confidence_head)

    def objective(self, batch: DraftBatch) -> Output:
        blocks, slots, markov, head = batch.blocks, batch.blocks.slots, self.markov_head, batch.head
        if markov.kind == "vanilla" and head.pools_sources:  # its correction depends on the source alone
            previous = markov.markov_w1(batch.input_ids[slots.sources])
            correction = Correction(previous, markov.markov_w2.weight, per_source=True)
            slot_previous = previous.index_select(0, slots.source_of)
        else:
            previous = markov.markov_w1(batch.previous)
            correction = Correction(batch.at_slots(markov(batch.hidden, previous)), markov.markov_w2.weight)
            slot_previous = batch.at_slots(previous)

        hidden = batch.at_slots(batch.hidden)
        tokens, scores, teacher = head.distil(hidden, correction, batch.teacher, slots, self.ce_weight, self.l1_weight)
        accepted, confidence_logits = acceptance(teacher.loss), self.confidence_head(hidden, slot_previous)
        confidence = weighted_mean(
            binary_cross_entropy_with_logits(confidence_logits, accepted, reduction="none"), blocks
        )
        return Output(
            terms={"tokens": tokens, "confidence": self.confidence_weight * confidence.numerator},
            metrics={
                **token_metrics(scores, blocks),
                **teacher_metrics(scores, teacher, blocks),
                "confidence": confidence,
                "confidence_abs_error": weighted_mean((confidence_logits.sigmoid() - accepted).abs(), blocks),
            },
        )

    def propose(self, hidden: Tensor, proposal: Proposal) -> None:
        markov, state = self.markov_head, None
        for slot, logits in zip(hidden.unbind(1), proposal.logits(hidden).unbind(1), strict=True):
            previous = markov.markov_w1(proposal.previous)
            feature, state = markov.advance(slot, previous, torch.zeros_like(previous) if state is None else state)
            proposal.draw(logits + markov.markov_w2(feature), confidence=self.confidence_head(slot, previous))

    def probe_head(self, head: VocabularyHead, given: HeadInputs) -> Sequence[Tensor]:
        total, scores, teacher = head.distil(given.hidden, given.correction, given.teacher, given.slots, 0.5, 0.5)
        return total, scores.loss, teacher.loss, teacher.top_prob
