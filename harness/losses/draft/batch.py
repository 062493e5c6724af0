"""What a draft's objective is given."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from harness.engine.loss import Output, Ratio, Step
from harness.errors import UserError
from harness.losses.draft.blocks import Blocks, teacher_metrics, token_metrics
from harness.losses.draft.logits import Correction
from harness.losses.draft.vocabulary import Scored, VocabularyHead

_IGNORED_LABEL = -100  # torch's


@dataclass(frozen=True)
class DraftBatch:
    """The blocks of a micro-batch, after the backbone. "Slots" are the supervised ones, of which there may be none."""

    hidden: Tensor  # [blocks, block size, hidden]
    embedding: Tensor  # the target's, [vocabulary, hidden]
    step: Step
    blocks: Blocks
    input_ids: Tensor  # of the flattened batch
    teacher: Tensor  # [sources, hidden]: the target's last states; of width 0 unless the method or row loss reads them
    head: VocabularyHead

    @property
    def previous(self) -> Tensor:
        """[blocks, block size]: the true token before each slot's label."""
        return self.blocks.previous

    @property
    def weights(self) -> Tensor:
        """[slots]. Each term is divided by their sum over the step."""
        return self.blocks.slots.weights

    @property
    def labels(self) -> Tensor:
        """[slots]: draft ids. A label outside the draft's vocabulary is one that `cross_entropy` ignores."""
        ids = self.head.draft_ids(self.blocks.slots.labels)
        return torch.where(ids >= 0, ids, _IGNORED_LABEL)

    def at_slots(self, grid: Tensor) -> Tensor:
        """[blocks, block size, ...] -> [slots, ...]"""
        return self.blocks.at_slots(grid)

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the draft's vocabulary, with the target's frozen output matrix."""
        return linear(hidden, self.head.weight).float()

    def teacher_logits(self) -> Tensor:
        """[slots, draft vocabulary]: the target's own."""
        if not self.teacher.shape[1]:
            raise UserError(
                "The draft's objective reads the teacher's logits. Set `needs_teacher = True` on its class."
            )
        return self.head.teacher.logits(self.teacher).float().index_select(0, self.blocks.slots.source_of)

    def token_loss(self, hidden: Tensor, correction: Correction | None = None) -> Output:
        """The term `tokens`: `loss.row_loss` of the logits of `hidden`, [slots, hidden], which are never held whole."""
        scored = self.head.score(hidden, self.teacher, self.blocks.slots, self.weights, correction=correction)
        return Output({"tokens": scored.loss}, self.metrics(scored))

    def metrics(self, scored: Scored) -> dict[str, Ratio]:
        of_teacher = {} if scored.teacher is None else teacher_metrics(scored.scores, scored.teacher, self.blocks)
        return token_metrics(scored.scores, self.blocks) | of_teacher
