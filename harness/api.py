"""What a user's own loss, collator, data source or observer may import. These names stay between releases."""

from harness.data.batch import Batch, Collator, TextBatch
from harness.data.examples import FILLER_INDEX, Dataset, Document, Splits, TextExample
from harness.engine.findings import Findings
from harness.engine.loss import Loss, Output, ParameterGroup, Prepared, Ratio, Step
from harness.engine.observer import Observer, StepRecord
from harness.engine.weights import local_part, whole
from harness.errors import UserError
from harness.losses.config import Quality, Workshop
from harness.models.language_model import LanguageModel
from harness.trace import progress, scope
from harness.world import World

__all__ = [
    "FILLER_INDEX",
    "Batch",
    "Collator",
    "Dataset",
    "Document",
    "Findings",
    "LanguageModel",
    "Loss",
    "Observer",
    "Output",
    "ParameterGroup",
    "Prepared",
    "Quality",
    "Ratio",
    "Splits",
    "Step",
    "StepRecord",
    "TextBatch",
    "TextExample",
    "UserError",
    "Workshop",
    "World",
    "local_part",
    "progress",
    "scope",
    "whole",
]
