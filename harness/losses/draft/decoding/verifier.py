"""The target's side of one sequence."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from harness.losses.draft.decoding.cache import KeyValueCache


class Verifier:
    def __init__(self, model: Any, tapped: Sequence[nn.Module], capacity: int) -> None:
        self._model, self._tapped = model, tapped
        self._cache = KeyValueCache(model.config.num_hidden_layers, capacity)

    def read(self, ids: list[int], start: int, *, last: int) -> tuple[Tensor, list[Tensor]]:
        """Forget all from position `start` on, and read `ids` there.

        Returns the logits after each of the `last` tokens, and each tapped layer's output, [tokens, hidden].
        """
        taps: list[Tensor] = []

        def keep(_layer: Any, _inputs: Any, output: Any) -> None:
            taps.append((output[0] if isinstance(output, tuple) else output)[0])

        self._cache.seek(start)
        with ExitStack() as hooks:
            for layer in self._tapped:
                hooks.enter_context(layer.register_forward_hook(keep))
            hidden = self._cache.run(self._model, torch.tensor([ids], device=self._model.device))
        return self._model.get_output_embeddings()(hidden[0, -last:]), taps
