"""`target=local`: the whole model on every rank."""

from functools import partial

import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.distributed.device import FastPath, is_simulated
from harness.generation.batch import greedy_answers
from harness.generation.probe import plan_generation
from harness.losses.config import BuildContext
from harness.losses.draft.taps import LayerTaps
from harness.losses.draft.target_backends.base import Answerer, TargetBackend, WantedStates
from harness.models.language_model import LanguageModel


class LocalBackend(TargetBackend):
    def __init__(self, model: LanguageModel, wanted: WantedStates) -> None:
        super().__init__(model.requires_grad_(False), wanted)
        self._taps = LayerTaps(model, wanted.layer_ids)
        if not is_simulated():
            self._taps.check()

    def run(self, batch: TextBatch) -> Tensor:
        layer_states, last = self._taps.read(lambda: self.model(batch), to_the_end=self.wanted.last)
        outputs = [batch.expand_shared(states.flatten(0, 1)) for states in layer_states]
        return torch.cat(outputs if last is None else [*outputs, last], dim=-1).to(self.head.weight.dtype)

    def answerer(self, context: BuildContext, hint: str) -> Answerer:
        stops = context.stop_tokens(self.model.model)
        context.world.barrier("loading the target")
        return partial(greedy_answers, self.model, plan_generation(self.model, hint, context.world), stops)

    def forward_flops(self, batch: TextBatch, *, with_padding: bool) -> float:
        share = 1.0 if self.wanted.last else (self.wanted.layer_ids[-1] + 1) / self.model.config.num_hidden_layers
        return share * self.model.forward_flops(batch, with_padding=with_padding)

    def fast_paths(self) -> list[FastPath]:
        return [self.model.varlen] if self.model.varlen else []

    def compile(self) -> None:
        self.model.wrap_layers(compiled=True)
