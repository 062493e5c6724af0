"""What a user's own loss, collator, data source or observer may import. These names stay between releases."""

from harness.data.batch import Batch, Collator, TextBatch
from harness.data.examples import FILLER_INDEX, Dataset, Document, Splits, TextExample
from harness.distributed.tensors import full_tensor, local_part
from harness.distributed.world import World
from harness.engine.loss import Loss, Output, ParameterGroup, Prepared, Ratio, Step
from harness.engine.observer import Findings, Observer, StepRecord
from harness.errors import UserError
from harness.losses.config import BuildContext, Panel, Quality, Workshop
from harness.losses.draft.architecture import Architecture
from harness.losses.draft.batch import DraftBatch
from harness.losses.draft.logits import Correction
from harness.losses.draft.model import BlockDraft
from harness.losses.draft.proposal import Proposal
from harness.models.frozen import FrozenModel
from harness.models.language_model import LanguageModel
from harness.models.trainable import TrainableModel
from harness.trace import progress, scope

__all__ = [
    "FILLER_INDEX",
    "Architecture",
    "Batch",
    "BlockDraft",
    "BuildContext",
    "Collator",
    "Correction",
    "Dataset",
    "Document",
    "DraftBatch",
    "Findings",
    "FrozenModel",
    "LanguageModel",
    "Loss",
    "Observer",
    "Output",
    "Panel",
    "ParameterGroup",
    "Prepared",
    "Proposal",
    "Quality",
    "Ratio",
    "Splits",
    "Step",
    "StepRecord",
    "TextBatch",
    "TextExample",
    "TrainableModel",
    "UserError",
    "Workshop",
    "World",
    "full_tensor",
    "local_part",
    "progress",
    "scope",
    "whole",
]

whole = full_tensor  # like `Workshop`, the name of version 0.1
