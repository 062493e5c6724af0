"""A language model that a loss only reads, such as a teacher or a reference."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from harness.data.batch import TextBatch
from harness.distributed.parallel import Parallel, forward_method
from harness.distributed.tensors import WeightShard
from harness.distributed.world import World
from harness.models.language_model import LanguageModel
from harness.models.loading import load_for_sharding
from harness.models.source import ModelSource

T = TypeVar("T")


class FrozenModel:
    """Not an nn.Module, which keeps it out of a loss's parameters, broadcasts and checkpoints.

    If it is sharded, every call gathers its weights, so all ranks must make the same calls.
    """

    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype,
        world: World,
        *,
        packs: bool,
        shard: WeightShard | None,
        keeps_embeddings: bool = False,
    ) -> None:
        """With `keeps_embeddings`, what lies outside the layers stays gathered, and may be read at any time."""
        self._keeps_embeddings = keeps_embeddings
        self._parallel: Parallel[_Root]
        self.source, self.is_sharded = source, shard is not None
        if shard is None:
            pretrained = source.causal_lm(dtype).to(world.device)
            self.model = LanguageModel(pretrained, source.name, packs=packs).requires_grad_(False)
            self._parallel = Parallel(_Root(self.model), world)
        else:
            from harness.distributed.fsdp import FsdpParallel  # takes seconds to import

            pretrained, rows = load_for_sharding(source, dtype, shard)
            self.model = LanguageModel(pretrained, source.name, packs=packs).requires_grad_(False)
            world.barrier(f"loading {source.name}")
            self._parallel = FsdpParallel(
                _Root(self.model),
                world,
                self.model.shard_units(),
                lambda name, part: rows(name.removeprefix("model.model."), part),
                shard_size=shard.of,
            )
            self._units: list[Any] = [self._parallel.module, *self.model.shard_units()]
        self.run(lambda model: model.check(packs=packs))

    def __call__(self, batch: TextBatch) -> Tensor:
        """[rows x width, hidden]: the input of the output layer."""
        return self.run(lambda model: model(batch))

    def logits(self, batch: TextBatch, positions: Tensor) -> Tensor:
        """[positions, vocabulary]. `positions` index the flattened batch, and each predicts the token after it."""
        return self.run(lambda model: model.logits(model(batch).index_select(0, positions)))

    @torch.no_grad()
    def run(self, compute: Callable[[LanguageModel], T]) -> T:
        """`compute` may read the weights, which a sharded model holds only meanwhile."""
        result = self._parallel.module.run(compute)
        if not self._keeps_embeddings:  # FSDP frees each layer after its pass, but not the root
            self._parallel.reshard()
        if self.is_sharded:
            self._forget_passes()
        return result

    def _forget_passes(self) -> None:
        """FSDP lists every forward pass of a layer until the next backward pass, which never comes."""
        for unit in self._units:
            if group := unit._get_fsdp_state()._fsdp_param_group:
                group.comm_ctx.post_forward_order.clear()
                group._post_forward_indices.clear()


class _Root(nn.Module):
    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    @forward_method
    def run(self, compute: Callable[[LanguageModel], T]) -> T:
        return compute(self.model)
