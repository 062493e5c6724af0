"""Reads the outputs of a target's decoder layers, for training and for decoding."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from harness.errors import UserError
from harness.models.language_model import LanguageModel

_PROBE_TOKENS = 7


class _LastLayerReachedError(Exception):
    """Stops the target's forward pass after the last layer that the draft reads."""


class LayerTaps:
    def __init__(self, model: LanguageModel, layer_ids: Sequence[int]) -> None:
        self._model, self._hidden_size, layers = model, model.config.hidden_size, model.layers
        if max(layer_ids) >= len(layers):
            raise UserError(
                f"{model.name} has {len(layers)} layers to read, fewer than its config counts. "
                f"Set loss.target_layer_ids to ids below {len(layers) - 1}."
            )
        self._layers = [layers[layer] for layer in layer_ids]

    def read(self, run: Callable[[], Tensor], *, to_the_end: bool = True) -> tuple[list[Tensor], Tensor | None]:
        """Each layer's outputs during `run`, [rows, tokens, hidden], and its result if it ran `to_the_end`."""
        outputs, result = self._record(run, to_the_end)
        passes = [[self._one_stream(output) for output in layer] for layer in outputs]
        return [parts[0] if len(parts) == 1 else torch.cat(parts, dim=1) for parts in passes], result

    def check(self) -> None:
        """Refuses a target whose sizes a draft cannot take."""
        model, hidden = self._model, self._hidden_size
        widths = model.model.get_input_embeddings().weight.shape[1], model.head.weight.shape[1]
        if widths != (hidden, hidden):
            raise self._refusal(f"its embedding and output matrices are {widths} wide, and its layers {hidden}")
        _ = self._stream_axis

    def _one_stream(self, output: Tensor) -> Tensor:
        """The mean of the residual streams, where a layer has several, as in Gemma 3n, DeepSeek-V4 and Qwen4."""
        output = self._split_streams(output)
        return output if output.ndim == 3 else output.mean(self._stream_axis)

    def _split_streams(self, output: Tensor) -> Tensor:
        """Some models join them along the last axis."""
        streams, rest = divmod(output.shape[-1], self._hidden_size)
        return output.unflatten(-1, (streams, -1)) if streams > 1 and not rest else output

    @cached_property
    @torch.no_grad()
    def _stream_axis(self) -> int | None:
        ids = torch.arange(_PROBE_TOKENS, device=self._model.device)[None]
        outputs, _ = self._record(lambda: self._model.hidden_states(input_ids=ids, use_cache=False), to_the_end=True)
        shapes = [[tuple(self._split_streams(output).shape) for output in layer] for layer in outputs]
        if all(len(layer) == 1 and layer == shapes[0] for layer in shapes):
            (shape,), wanted = shapes[0], (*ids.shape, self._hidden_size)
            for axis in (None, 0, 2):
                if tuple(size for place, size in enumerate(shape) if place != axis) == wanted:
                    return axis
        raise self._refusal("its layers do not each return one state for each token")

    def _record(self, run: Callable[[], Tensor], to_the_end: bool) -> tuple[list[list[Tensor]], Tensor | None]:
        outputs: list[list[Tensor]] = [[] for _ in self._layers]

        def keep(kept: list[Tensor], _layer: Any, _inputs: Any, output: Any) -> None:
            kept.append(output if isinstance(output, Tensor) else output[0])
            if not to_the_end and kept is outputs[-1]:
                raise _LastLayerReachedError

        with ExitStack() as hooks, suppress(_LastLayerReachedError):
            for layer, kept in zip(self._layers, outputs, strict=True):
                hooks.enter_context(layer.register_forward_hook(partial(keep, kept)))
            return outputs, run()
        return outputs, None

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"model.name={self._model.name} cannot be a draft's target: {reason}. Choose another model.")
