"""Runs with the peers on its path: `peer_losses.py FOLDER...` writes their loss and gradients for each export.

The loss is the weighted sum over slots, since each library divides it by something else.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from versus.specforge_eagle3 import load_objective, shifted

ROW_LOSSES = {"kl": "kl_div", "lk": "lk_hybrid"}


def specforge_eagle3(folder, case, given):
    objective, ids = load_objective(folder, given["embedding"], case["steps"]), given["ids"]
    logits, counted = shifted(given["last"] @ given["output"].T, 1), shifted(given["mask"].long(), 2)
    losses = objective(shifted(ids, 1), torch.ones_like(counted), logits, counted[..., None], given["taps"][None])[0]
    p = logits[..., objective.draft_model.t2d].softmax(-1)
    entropy = -(counted * (p * p.log()).sum(-1)).sum()  # its cross-entropy, less this, is KL
    return objective.draft_model, sum(
        case["decay"] ** step * (len(ids) * loss - entropy) for step, loss in enumerate(losses)
    )


def specforge_block(folder, case, given):
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft import DFlashDraftModel

    draft, anchors = DFlashDraftModel.from_pretrained(folder, attn_implementation="sdpa"), given["anchors"][None]
    head = torch.nn.Linear(*given["output"].shape[::-1], bias=False)
    head.weight.data, embed = given["output"], torch.nn.Embedding.from_pretrained(given["embedding"])
    options = {"block_size": draft.block_size, "loss_decay_gamma": case["gamma"], "attention_backend": "sdpa"}
    objective = OnlineDFlashModel(draft, head, embed, draft.mask_token_id, **options)
    objective._sample_anchor_positions = lambda *_: (anchors, torch.ones_like(anchors, dtype=torch.bool))
    return draft, objective(given["ids"][None], given["taps"][None], given["mask"].float()[None])[0] * case["weight"]


def speculators(folder, case, given):
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import core

    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    draft = SpeculatorModel.from_pretrained(folder, config=config).float()
    draft.verifier_norm = torch.nn.Identity()  # `last` has been through it
    options = {"loss_config": resolve_loss_config(ROW_LOSSES.get(case["row_loss"], case["row_loss"]), "eager")}
    ids, taps, last, mask, anchors = (given[key] for key in ("ids", "taps", "last", "mask", "anchors"))
    if config.speculators_model_type == "eagle3":
        options |= {"ttt_steps": case["steps"], "ttt_step_loss_decay": case["decay"], "loss_mask": shifted(mask, 2)}
        rows = {"input_ids": shifted(ids, 1), "verifier_last_hidden_states": shifted(last, 1)}
        return draft, draft(taps[None], **rows, document_ids=torch.zeros_like(ids)[None], **options)[1] * mask.sum()
    core.select_anchors = lambda *_: (anchors, torch.ones_like(anchors, dtype=torch.bool))
    options |= {
        "max_anchors": len(anchors),
        "gamma": case["gamma"],
        "tv_loss_fn": resolve_loss_config("tv", "eager")["tv"][0],
    }
    loss = draft(taps[None], ids[None], mask.float()[None], last[None], torch.zeros_like(ids)[None], **options)[1]
    return draft, loss * case["slots"]


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        case = json.loads((folder / "case.json").read_text())
        of_specforge = specforge_eagle3 if "steps" in case else specforge_block
        peer = speculators if case["layout"] == "speculators" else of_specforge
        draft, loss = peer(str(folder / "export"), case, load_file(folder / "given.safetensors"))
        loss.backward()
        gradients = {name: weight.grad for name, weight in draft.named_parameters() if weight.grad is not None}
        if "steps" in case:
            gradients = {name.replace("layers.0.", "midlayer."): gradient for name, gradient in gradients.items()}
        save_file({"loss": loss.detach(), **gradients}, folder / "theirs.safetensors")
