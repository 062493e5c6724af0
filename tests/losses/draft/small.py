"""Random drafts of every kind, for targets of a few dimensions."""

import torch

from harness.losses.draft.architecture import Architecture, GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.files import save_draft
from harness.losses.draft.model import DraftModel
from harness.models.config import ModelConfig
from harness.models.source import ModelSource
from tests.support.families import save_family

KINDS = {  # the head, and the shift of the labels
    "dflash": (None, 0),
    "domino": (GruHeadSpec(10, 6, 1), 0),
    "domino_shift": (GruHeadSpec(10, 6, 1), 1),
    "dspark": (MarkovHeadSpec("vanilla", 8, True), 1),
    "dspark_gated": (MarkovHeadSpec("gated", 8, False), 1),
    "dspark_rnn": (MarkovHeadSpec("rnn", 8, True), 1),
}


def random_draft(kind, target, *, tokens=None, layers=2):
    """`target` is a config. The weights are large, so that every one of them shows in the logits."""
    head, shift = KINDS[kind]
    torch.manual_seed(1)
    draft = DraftModel(
        Architecture(
            vocab_size=target.vocab_size,
            hidden_size=target.hidden_size,
            intermediate_size=24,
            num_layers=layers,
            num_heads=4,
            num_kv_heads=2,
            head_dim=6,
            rms_norm_eps=1e-5,
            rope_theta=500.0,
            max_positions=256,
            num_target_layers=target.num_hidden_layers,
            target_layer_ids=tuple(range(target.num_hidden_layers - 1)),
            mask_token_id=1,
            block_size=4,
            shift=shift,
            head=head,
            draft_vocab_size=tokens and len(tokens),
        )
    )
    with torch.no_grad():
        for weight in draft.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    if tokens:
        draft.set_vocabulary(torch.tensor(tokens))
    return draft


def saved(draft, folder):
    folder.mkdir()
    save_draft(folder, draft.architecture, draft.state_dict(), 9, "target")
    return folder


def local_source(folder, family=None, **changes):
    if family:
        save_family(folder, family, **changes)
    return ModelSource(ModelConfig(str(folder), None, False))
