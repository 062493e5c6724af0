"""The frozen model that a draft learns to imitate."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.losses.config import Workshop
from harness.models.language_model import LanguageModel
from harness.trace import scope


class Features(NamedTuple):
    taps: Tensor  # [rows x width, taps x hidden]: raw outputs of the tapped layers
    last: Tensor  # [rows x width, hidden]: after the final norm


class Target:
    """Not a module, which keeps it out of the draft's parameters, broadcasts and saved weights."""

    def __init__(self, model: LanguageModel, layer_ids: Sequence[int]) -> None:
        self.model = model.requires_grad_(False)
        self.embedding_weight: Tensor = model.model.get_input_embeddings().weight
        self.output_weight = model.output_weight
        self._tapped = [model.layers[layer] for layer in layer_ids]

    @classmethod
    def load(cls, workshop: Workshop, layer_ids: Sequence[int]) -> "Target":
        model = LanguageModel.load(workshop.source, workshop.dtype, workshop.world.device, packs=workshop.packs)
        return cls(model, layer_ids)

    @torch.no_grad()
    def features(self, batch: TextBatch) -> Features:
        taps: list[Tensor] = []

        def keep(_layer: Any, _inputs: Any, output: Any) -> None:
            taps.append((output[0] if isinstance(output, tuple) else output).flatten(0, 1))

        with scope("target"), ExitStack() as hooks:
            for layer in self._tapped:
                hooks.enter_context(layer.register_forward_hook(keep))
            last = self.model(batch)
        return Features(torch.cat(taps, dim=-1), last)
