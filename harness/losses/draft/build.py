"""Puts a draft, its target and a method together."""

from typing import Any

import torch

from harness.errors import UserError
from harness.losses.config import Workshop
from harness.losses.draft.config import DraftConfig
from harness.losses.draft.frequent import most_frequent_targets
from harness.losses.draft.loss import DraftLoss
from harness.losses.draft.model import DraftModel
from harness.losses.draft.target import Target
from harness.models.language_model import LanguageModel


def build_draft_loss(settings: DraftConfig, workshop: Workshop) -> DraftLoss[Any]:
    device, method = workshop.world.device, settings.method()
    if settings.attention == "flex" and device.type != "cuda":
        raise UserError(f"loss.attention=flex cannot train on {device.type}. Use loss.attention=sdpa.")
    shape = settings.architecture(workshop.source)
    draft = DraftModel(shape)
    if shape.draft_vocab_size is not None:
        tokens = most_frequent_targets(workshop.splits.train, shape.vocab_size, shape.draft_vocab_size)
        draft.choose_tokens(torch.from_numpy(tokens))

    model = LanguageModel.load(workshop.source, workshop.dtype, device, packs=workshop.packs)
    target = Target(model, shape.target_layer_ids, teaches=method.needs_teacher)
    if settings.feature_cache:
        target.use_cache(workshop)
    return method(settings, draft.to(device), target)
