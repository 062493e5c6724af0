"""Runs with the peers on its path: `peer_logits.py FOLDER...` writes the logits that they give each exported draft."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def loaded(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.eval()


def specforge_logits(folder, given):
    from specforge.modeling.draft import DFlashDraftModel, DominoDraftModel, DSparkDraftModel
    from transformers import AutoConfig

    method = AutoConfig.from_pretrained(folder).dflash_config.get("projector_type")
    kind = {None: DFlashDraftModel, "domino": DominoDraftModel, "dspark": DSparkDraftModel}[method]
    draft, ids, anchor = loaded(kind, folder, attn_implementation="sdpa"), given["ids"], int(given["anchor"])
    block = torch.tensor([ids[anchor]] + [draft.mask_token_id] * (draft.block_size - 1))
    hidden = draft(
        position_ids=torch.arange(anchor + draft.block_size)[None],
        attention_mask=torch.ones(1, 1, draft.block_size, anchor + draft.block_size, dtype=torch.bool),
        noise_embedding=given["embedding"][block][None],
        target_hidden=torch.cat([given["states"][layer + 1, :anchor] for layer in draft.target_layer_ids], -1)[None],
    )[None]
    true = ids[None, None, anchor : anchor + draft.block_size]
    options = {"prev_token_ids": true, "prev_token_embeddings": given["embedding"][true], "hidden_states": hidden}
    return draft.apply_logits_head(hidden @ given["output"].T, **options)[0, 0]


def speculators_logits(folder, given):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "sdpa"
    draft, ids = SpeculatorModel.from_pretrained(folder, config=config).eval(), given["ids"][None]
    layer_states = torch.cat([given["states"][layer] for layer in config.aux_hidden_state_layer_ids], -1)[None]
    only_the_anchor = (torch.arange(ids.shape[1]) == given["anchor"]).float()[None]
    hidden, logits, _, _, places = draft._backbone_forward(
        layer_states, ids, only_the_anchor, given["states"][-1:], torch.zeros_like(ids), max_anchors=1
    )
    if getattr(draft, "markov_head", None) is not None:
        logits = logits + draft.markov_head.block_bias(prev_token_ids=ids[:, places], hidden_states=hidden)
    return logits[0]


if __name__ == "__main__":
    with torch.no_grad():
        for case in map(Path, sys.argv[1:]):
            peer = specforge_logits if case.name.startswith("sglang") else speculators_logits
            logits = peer(str(case / "export"), load_file(case / "given.safetensors"))
            save_file({"logits": logits.contiguous()}, case / "logits.safetensors")
