"""Loads a language model whole, or leaves it on the meta device for FSDP to fill shard by shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.distributed.device import is_simulated
from harness.distributed.tensors import WeightShard
from harness.models.meta_init import build_sharded, meta_causal_lm
from harness.models.source import ModelSource
from harness.models.weight_files import WeightFiles

InitialRows = Callable[[str, slice], Tensor]  # of a parameter, by the transformers model's name for it


def load_for_sharding(source: ModelSource, dtype: torch.dtype, shard: WeightShard) -> tuple[Any, InitialRows]:
    if is_simulated():  # fake tensors take no memory, and FSDP keeps whatever is not on the meta device
        return (model := source.causal_lm(dtype)), lambda name, rows: model.get_parameter(name)[rows]
    model = meta_causal_lm(source, dtype)
    files = WeightFiles(source, model)
    has_stored_buffers = model.state_dict().keys() & dict(model.named_buffers()).keys()
    if not has_stored_buffers and all(name in files for name, _ in model.named_parameters()):
        return model, files.rows
    # The embedding and output matrices are read to tie them, and for new tokens.
    model, own_rows = build_sharded(lambda: source.causal_lm(dtype), shard, source.vocab_sizes)
    return model, lambda name, _: own_rows.pop(name)
