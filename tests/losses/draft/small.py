"""Random drafts of every kind, for targets of a few dimensions."""

from dataclasses import replace

import torch

from harness.losses.draft.architecture import Architecture, DFlash2Spec, Eagle3Spec, GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.decoding.proposer import ContextRows
from harness.losses.draft.files import meta_draft, save_draft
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
    "dflash2": (DFlash2Spec(8, 3, 2, 4), 0),
    "eagle3": (Eagle3Spec(), 1),
    "eagle3.1": (Eagle3Spec(fc_norm=True, norm_output=True), 1),
    "eagle3_normed": (Eagle3Spec(norm_before_residual=True, norm_before_fc=True, norm_output=True), 1),
}


def random_draft(kind, target, *, tokens=None, layers=2, **changes):
    """`target` is a config. The weights are large, so that every one of them shows in the logits."""
    head, shift = KINDS[kind]
    is_eagle3 = isinstance(head, Eagle3Spec)
    shape = Architecture(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=24,
        num_layers=1 if is_eagle3 else layers,
        num_heads=4,
        num_kv_heads=2,
        head_dim=6,
        rms_norm_eps=1e-5,
        rope_theta=500.0,
        max_positions=256,
        num_target_layers=target.num_hidden_layers,
        target_layer_ids=tuple(range(target.num_hidden_layers - 1)),
        mask_token_id=0 if is_eagle3 else 1,
        block_size=4,
        shift=shift,
        head=head,
        draft_vocab_size=tokens and len(tokens),
    )
    torch.manual_seed(1)
    draft = type(meta_draft(shape))(replace(shape, **changes))
    draft.initialise()
    with torch.no_grad():
        for weight in draft.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    if tokens:
        draft.set_vocabulary(torch.tensor(tokens))
    return draft


def propose(proposer, features, ids, start, depths, temperature=0.0, rng=None):
    """`ids` end with the anchor, and `features` are those of all tokens before it, of which `start` are cached."""
    return proposer.propose([ContextRows(0, start, features[start:], ids[start + 1 :])], depths, temperature, rng)[0]


def saved(draft, folder):
    folder.mkdir()
    save_draft(folder, draft.architecture, draft.state_dict(), 9, "target")
    return folder


def local_source(folder, family=None, **changes):
    if family:
        save_family(folder, family, **changes)
    return ModelSource(ModelConfig(str(folder), None, False))
