"""`target=sharded`: FSDP gathers one layer at a time, so all ranks must make the same number of passes."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.distributed.tensors import WeightShard
from harness.losses.config import BuildContext
from harness.losses.draft.target_backends.base import Answerer, WantedStates
from harness.losses.draft.target_backends.local import LocalBackend
from harness.models.frozen import FrozenModel


class ShardedBackend(LocalBackend):
    def __init__(self, context: BuildContext, wanted: WantedStates) -> None:
        self._world = world = context.world
        shard = WeightShard(world.dp_rank % context.target_shards, context.target_shards)
        self._frozen = FrozenModel(
            context.source, context.dtype, world, packs=context.packs, shard=shard, keeps_embeddings=True
        )
        context.sharded_models.append(self._frozen)
        self._frozen.run(partial(super().__init__, wanted=wanted))

    def run(self, batch: TextBatch) -> Tensor:
        return self._frozen.run(lambda _: LocalBackend.run(self, batch))

    def must_run(self, needed: bool, *, is_cached: bool) -> bool:
        """Without a cache some rank nearly always needs the pass, so asking would only cost a collective."""
        return not is_cached or self._world.any(needed)

    def answerer(self, context: BuildContext, hint: str) -> Answerer:
        answer = self._frozen.run(lambda _: LocalBackend.answerer(self, context, hint))
        return lambda prompts, limits: self._frozen.run(lambda _: self._answer_together(answer, prompts, limits))

    def _answer_together(
        self, answer: Answerer, prompts: Sequence[list[int]], limits: Sequence[int]
    ) -> list[list[int]]:
        """Each pass is announced, and a rank that has finished matches it with a pass over one token."""

        def announce(*_: object) -> None:
            self._world.any(True)

        with self.model.model.register_forward_pre_hook(announce):
            answers = answer(prompts, limits)
        filler = torch.zeros(1, 1, dtype=torch.long, device=self._world.device)
        while self._world.any(False):
            self.model.hidden_states(input_ids=filler, use_cache=False)
        return answers
