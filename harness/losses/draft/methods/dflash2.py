"""DFlash2: DFlash with convolutions in its layers, and a selector that rescores each slot's best candidates."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding
from torch.utils.checkpoint import checkpoint

from harness.engine.loss import Output
from harness.losses.draft.architecture import Architecture, DFlash2Spec
from harness.losses.draft.batch import DraftBatch
from harness.losses.draft.blocks import slot_mean, token_metrics, weighted_mean
from harness.losses.draft.layers import BlockConv, initialise_normal
from harness.losses.draft.model import BlockDraft
from harness.losses.draft.proposal import Proposal

_GATHERED_ELEMENTS = 2**24  # of the output matrix, at a time


class CandidateSelector(nn.Module):
    def __init__(self, architecture: Architecture, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(0.02 * torch.randn(architecture.vocab_size, rank))
        self.successor_codebook = nn.Parameter(0.02 * torch.randn(architecture.output_size, rank))
        self.hidden_projection = nn.Linear(architecture.hidden_size, rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What is added to the logits of `candidates`, [rows, k]."""
        query = embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return _products(query, self.successor_codebook, candidates)


class DFlash2(BlockDraft):
    terms = ("tokens", "selector")

    def __init__(self, architecture: Architecture, selector_weight: float = 1.0) -> None:
        super().__init__(architecture)
        assert isinstance(architecture.head, DFlash2Spec)
        self.top_k, self.selector_weight = architecture.head.selector_top_k, selector_weight
        self.candidate_selector = CandidateSelector(architecture, architecture.head.selector_rank)

    def initialise(self) -> None:
        super().initialise()
        initialise_normal(self.candidate_selector)
        for conv in self.modules():
            if isinstance(conv, BlockConv):
                nn.init.zeros_(conv.kernel_projection.weight)  # so that it starts as DFlash

    def objective(self, batch: DraftBatch) -> Output:
        blocks, head, hidden, top_k = batch.blocks, batch.head, batch.at_slots(batch.hidden), self.top_k
        base = head.score(hidden, batch.teacher, blocks.slots, batch.weights, top_k=top_k)
        labels = batch.labels if base.teacher is None else head.draft_ids(base.teacher.prediction)

        # The label is scored after the candidates. If they lack it, it takes the place of the last.
        scored = torch.cat([base.candidates, labels.clamp(min=0)[:, None]], dim=1)
        logits = _base_logits(hidden, head.weight, scored)
        logits = logits + self.candidate_selector(hidden, batch.at_slots(batch.previous), scored)
        is_candidate, place = (base.candidates == labels[:, None]).max(dim=1)
        last = torch.where(is_candidate, logits[:, top_k - 1], logits[:, top_k])
        offered = torch.cat([logits[:, : top_k - 1], last[:, None]], dim=1)
        ce = cross_entropy(offered, torch.where(is_candidate, place, top_k - 1), reduction="none") * (labels >= 0)
        selector = weighted_mean(ce, blocks)

        chosen = base.candidates.gather(1, logits[:, :top_k].argmax(dim=1, keepdim=True))[:, 0]
        final = base.scores._replace(prediction=chosen if head.tokens is None else head.tokens[chosen])
        of_base = batch.metrics(base)
        return Output(
            terms={"tokens": base.loss, "selector": self.selector_weight * selector.numerator},
            metrics={
                **of_base,
                **token_metrics(final, blocks),
                **{f"base_{name}": of_base[name] for name in ("accuracy", "tau_greedy")},
                "selector": selector,
                "candidate_recall": slot_mean(is_candidate),
            },
        )

    def propose(self, hidden: Tensor, proposal: Proposal) -> None:
        best = proposal.logits(hidden).topk(self.top_k)
        for slot, logits, candidates in zip(hidden.unbind(1), *(part.unbind(1) for part in best), strict=True):
            proposal.draw(logits + self.candidate_selector(slot, proposal.previous, candidates), candidates=candidates)


def _products(rows: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    """[rows, k]: each row's product with its own k rows of `table`."""
    return (embedding(ids, table) @ rows[:, :, None])[:, :, 0].float()


def _base_logits(hidden: Tensor, output: Tensor, ids: Tensor) -> Tensor:
    """The gathered rows are k times the size of `hidden`, so backward gathers them again."""
    rows = max(1, _GATHERED_ELEMENTS // (ids.shape[1] * hidden.shape[1]))
    recomputed = partial(checkpoint, _products, use_reentrant=False, preserve_rng_state=False)
    parts = zip(hidden.split(rows), ids.split(rows), strict=True)
    return torch.cat([recomputed(part, output, of_part) for part, of_part in parts])
