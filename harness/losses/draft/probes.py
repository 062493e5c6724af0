"""A draft's fast paths, each with the small input on which it is compared with its plain form."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.data.collators import PackedCollator
from harness.data.examples import Document, TextExample
from harness.distributed.device import FastPath, probe_tensors
from harness.distributed.tensors import move
from harness.losses import kernels
from harness.losses.chunks import probe_rows
from harness.losses.draft.architecture import Architecture, RowLoss
from harness.losses.draft.attention import KeysValues, attention_for
from harness.losses.draft.blocks import Blocks, Slots, build_blocks
from harness.losses.draft.logits import Correction
from harness.losses.draft.vocabulary import VocabularyHead
from harness.models.head import OutputHead

_WIDTH = 8  # of the head's hidden states and features
_LENGTHS = (300, 75)  # long enough for tiles that are wholly, partly and not at all visible


class HeadInputs(NamedTuple):
    hidden: Tensor
    correction: Correction
    teacher: Tensor
    slots: Slots


def head_path(
    shape: Architecture, row_loss: RowLoss, call: Callable[[VocabularyHead, HeadInputs], Sequence[Tensor]]
) -> FastPath:
    def probe(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        slots = _blocks(shape, probe_rows(device), device)[1].slots
        rows = [shape.vocab_size, len(slots.sources), len(slots.labels), len(slots.labels), shape.output_size]
        weight, teacher, *trained = probe_tensors([(count, _WIDTH) for count in rows], device, dtype)
        hidden, features, low_rank = (part.requires_grad_() for part in trained)
        tokens = torch.arange(shape.draft_vocab_size, device=device) if shape.draft_vocab_size else None
        head = VocabularyHead(OutputHead(weight / 2, None, None), tokens, len(hidden), path, row_loss)
        results = call(head, HeadInputs(hidden, Correction(features / 4, low_rank), teacher, slots))
        return [*results, *torch.autograd.grad(results[0].sum(), trained, materialize_grads=True)]

    path = kernels.head_path(probe)
    return path


def attention_path(shape: Architecture) -> FastPath:
    def probe(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        batch, blocks = _blocks(shape, 400, device)
        positions, slots = batch.position_ids.flatten(), blocks.supervised.numel()
        sizes = [
            (len(blocks.anchors) if shape.lead else slots, shape.num_heads),  # EAGLE-3 asks for one slot at a time
            *[(rows, shape.num_kv_heads) for rows in (len(positions),) * 2 + (slots,) * 2],
        ]
        inputs = [
            part.requires_grad_() for part in probe_tensors([(*size, shape.head_dim) for size in sizes], device, dtype)
        ]
        queries, *others = (part.transpose(0, 1) for part in inputs)
        attend = attention_for(shape, blocks, positions, flex=path.enabled)
        output = attend(0, queries, KeysValues(*others[:2]), KeysValues(*others[2:]))
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    path = FastPath("the draft's attention", probe, in_simulation="SDPA over as many keys stands in for FlexAttention.")
    return path


def _blocks(shape: Architecture, slots: int, device: torch.device) -> tuple[TextBatch, Blocks]:
    """Two packed documents, with about this many slots in all."""
    rng, count = np.random.default_rng(0), -(-slots // (2 * shape.proposals))
    documents = [Document(rng.integers(shape.output_size, size=size), np.ones(size, np.bool_)) for size in _LENGTHS]
    batch = PackedCollator(sum(_LENGTHS), fixed_length=True)([TextExample(0, (each,)) for each in documents])
    anchors = [np.sort(rng.permutation(size - 1)[:count]) for size in _LENGTHS]
    blocks = build_blocks(
        batch, anchors, block_size=shape.block_size, shift=shape.shift, stop_at_non_target=False, gamma=4.0
    )
    return move((batch, blocks), device)
