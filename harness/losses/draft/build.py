"""Puts a draft, its target and a method together."""

import itertools
from typing import Any

import torch

from harness.errors import UserError
from harness.losses.config import Workshop
from harness.losses.draft.config import DraftConfig
from harness.losses.draft.decoding.cache import check_cacheable
from harness.losses.draft.decoding.chat import declared_stops
from harness.losses.draft.decoding.decoder import Policy
from harness.losses.draft.decoding.trial import Trial, held_out_prompts
from harness.losses.draft.files import read_weights
from harness.losses.draft.frequent import most_frequent_targets
from harness.losses.draft.loss import DraftLoss
from harness.losses.draft.model import DraftModel
from harness.losses.draft.target import Target
from harness.losses.draft.warm_start import draft_folder
from harness.models.language_model import LanguageModel


def build_draft_loss(settings: DraftConfig, workshop: Workshop) -> DraftLoss[Any]:
    device, method = workshop.world.device, settings.method()
    if settings.attention == "flex" and device.type != "cuda":
        raise UserError(f"loss.attention=flex cannot train on {device.type}. Use loss.attention=sdpa.")
    if settings.decode_prompts:
        check_cacheable(workshop.source.config, workshop.source.name, "Set loss.decode_prompts=0 not to decode.")
    shape = settings.architecture(workshop.source)
    draft = DraftModel(shape)
    if settings.warm_start is not None:
        draft.load_state_dict(read_weights(draft_folder(settings.warm_start)))  # with its vocabulary
    elif shape.draft_vocab_size is not None:
        tokens = most_frequent_targets(workshop.splits.train, shape.vocab_size, shape.draft_vocab_size)
        draft.choose_tokens(torch.from_numpy(tokens))

    model = LanguageModel.load(workshop.source, workshop.dtype, device, packs=workshop.packs)
    target = Target(model, shape.target_layer_ids, teaches=method.needs_teacher)
    if settings.feature_cache:
        target.use_cache(workshop)
    return method(settings, draft.to(device), target, _trial(settings, workshop, model))


def _trial(settings: DraftConfig, workshop: Workshop, target: LanguageModel) -> Trial | None:
    prompts = list(itertools.islice(held_out_prompts(workshop.splits.eval), settings.decode_prompts))
    stops = declared_stops(target.model, workshop.source.tokenizer)
    return Trial(prompts, Policy(settings.decode_tokens, stop_tokens=stops)) if prompts else None
