"""Ways to continue sequences with a model, fastest first. `harness.generation.probe` finds one that fits a model."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from harness.models.language_model import LanguageModel

_PREFILL_TOKENS = 2048  # per pass, which bounds the activations whatever the batch size


class CachedModel:
    """A model with its state after the tokens so far. Several rows are padded on the left."""

    def __init__(self, model: LanguageModel, capacity: int, rows: int = 1) -> None:
        self.model, self.device = model, model.device
        self.length = 0  # padding included
        self._padding: Tensor | None = None  # [rows], unless no row has any

    def run(self, ids: Sequence[Sequence[int]], *, rewindable: bool = False) -> Tensor:
        """Appends `ids`, and returns their hidden states, [rows, tokens, hidden]."""
        raise NotImplementedError

    def rewind(self, length: int) -> None:
        """Must follow every `rewindable` call, and keep at least its first token."""
        raise NotImplementedError

    def prefill(self, prompts: Sequence[list[int]]) -> Tensor:
        """`prompts` are sorted by length. Returns the last hidden state of each."""
        return self.run(self._pad(prompts))[:, -1].clone()

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Drops all other rows. No row may move to a later place."""
        if self._padding is not None:
            self._padding = self._padding[list(rows)]

    def _pad(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        padding = [len(prompts[-1]) - len(prompt) for prompt in prompts]
        self._padding = torch.tensor(padding, device=self.device) if any(padding) else None
        return [[0] * count + prompt for count, prompt in zip(padding, prompts, strict=True)]

    def _forward(self, ids: Sequence[Sequence[int]], rows: slice = slice(None), **inputs: Any) -> Tensor:
        seen, self.length = self.length, self.length + len(ids[0])
        if self._padding is not None:
            positions = torch.arange(self.length, device=self.device) - self._padding[rows, None]
            inputs |= {"attention_mask": positions >= 0, "position_ids": positions[:, seen:].clamp_min(0)}
        return self.model.hidden_states(input_ids=torch.tensor(ids, device=self.device), **inputs)


class LayerCache(DynamicLayer):
    """One layer's cache. It keeps every position so that it can be rolled back; the mask applies any sliding window."""

    def __init__(self, rows: int, capacity: int) -> None:
        super().__init__()
        self._rows, self._capacity = rows, capacity
        self.stores: list[Tensor] = []  # keys and values, each [rows, heads, capacity, head size]
        self.in_use = slice(0, rows)
        self.length = 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        states = key_states, value_states
        if not self.stores:
            self.stores = [new.new_zeros(self._rows, new.shape[1], self._capacity, new.shape[3]) for new in states]
        start, self.length = self.length, self.length + key_states.shape[2]
        keys, values = (store[self.in_use, :, : self.length] for store in self.stores)
        keys[:, :, start:], values[:, :, start:] = states
        return keys, values

    def get_seq_length(self) -> int:
        return self.length


class Preallocated(CachedModel):
    """For models whose only state is keys and values. transformers' DynamicCache copies them at every token."""

    def __init__(self, model: LanguageModel, capacity: int, rows: int = 1) -> None:
        super().__init__(model, capacity, rows)
        self._layers = [LayerCache(rows, capacity) for _ in range(model.config.num_hidden_layers)]
        self._cache = Cache(layers=[*self._layers])

    def run(self, ids: Sequence[Sequence[int]], *, rewindable: bool = False) -> Tensor:
        return self._run_rows(ids, slice(len(ids)))

    def rewind(self, length: int) -> None:
        self.length = length

    def prefill(self, prompts: Sequence[list[int]]) -> Tensor:
        """The prompts' common prefix, such as a system message, is computed once."""
        padded, width, last = self._pad(prompts), len(prompts[-1]), len(prompts) - 1
        shared = next(
            index
            for index, tokens in enumerate(zip(*prompts, strict=False))
            if not last or len(set(tokens)) > 1 or index == len(prompts[0]) - 1
        )
        if shared:
            self._run_rows([prompts[last][:shared]], slice(last, None))
            for row, prompt in enumerate(prompts[:last]):
                self._copy_row(last, row, shift=width - len(prompt))
        count, parts = max(1, _PREFILL_TOKENS // (width - shared)), []
        for first in range(0, len(prompts), count):
            rows = slice(first, first + count)
            self.length = width - len(prompts[rows][-1]) + shared  # before it, they hold padding or the shared prefix
            parts.append(self._run_rows([ids[self.length :] for ids in padded[rows]], rows)[:, -1].clone())
        return torch.cat(parts)

    def keep_rows(self, rows: Sequence[int]) -> None:
        super().keep_rows(rows)
        for place, row in enumerate(rows):
            if place != row:
                self._copy_row(row, place)

    def _run_rows(self, ids: Sequence[Sequence[int]], rows: slice) -> Tensor:
        for layer in self._layers:
            layer.length, layer.in_use = self.length, rows
        return self._forward(ids, rows, cache=self._cache, use_cache=True)

    def _copy_row(self, source: int, destination: int, shift: int = 0) -> None:
        for layer in self._layers:
            for store in layer.stores:
                store[destination, :, shift : shift + self.length] = store[source, :, : self.length]


class OwnCache(CachedModel):
    """The cache that the model makes for itself. It is rewound by `crop`, from recurrent states that it records."""

    def __init__(self, model: LanguageModel, capacity: int, rows: int = 1) -> None:
        super().__init__(model, capacity, rows)
        self._cache: Any = None

    def run(self, ids: Sequence[Sequence[int]], *, rewindable: bool = False) -> Tensor:
        if rewindable:
            self._cache.activate_past_recording(recurrent_states_to_keep=len(ids[0]) - 1)
        return self._advance(ids)

    def rewind(self, length: int) -> None:
        self._cache.crop(length - self.length)  # by 0 too, which frees what was recorded
        self.length = length

    def keep_rows(self, rows: Sequence[int]) -> None:
        super().keep_rows(rows)
        self._cache.reorder_cache(torch.tensor(rows, device=self.device))

    def recurrent_states(self) -> list[Tensor]:
        states = (getattr(layer, "recurrent_states", {}) for layer in self._cache.layers)
        return [state for layer in states for state in layer.values() if state is not None]

    def _advance(self, ids: Sequence[Sequence[int]]) -> Tensor:
        def keep_cache(_module: Any, _inputs: Any, output: Any) -> None:
            if isinstance(output, Mapping) and "cache" in output:
                self._cache = output["cache"]

        # As in `generate`, since some hybrids do not take the positions from their cache.
        positions = torch.arange(self.length, self.length + len(ids[0]), device=self.device).expand(len(ids), -1)
        with ExitStack() as hooks:
            for module in self.model.modules() if self._cache is None else ():
                if isinstance(module, PreTrainedModel):
                    hooks.enter_context(module.register_forward_hook(keep_cache))
            return self._forward(ids, cache=self._cache, use_cache=True, position_ids=positions)


class Replayed(OwnCache):
    """For a cache that cannot be cropped: it is rewound by running the kept tokens again on an earlier copy."""

    def run(self, ids: Sequence[Sequence[int]], *, rewindable: bool = False) -> Tensor:
        if rewindable:
            self._before = copy.deepcopy(self._cache), self.length, ids
        return self._advance(ids)

    def rewind(self, length: int) -> None:
        if length < self.length:
            self._cache, self.length, ids = self._before
            self._advance([row[: length - self.length] for row in ids])


class TokenByToken(Replayed):
    """For layers that read their state only when they are given a single token."""

    def _advance(self, ids: Sequence[Sequence[int]]) -> Tensor:
        advance = super()._advance
        if not self.length:
            return advance(ids)
        return torch.cat([advance([[token] for token in column]) for column in zip(*ids, strict=True)], dim=1)


class Uncached(CachedModel):
    """Runs its one row from the start in every call."""

    def __init__(self, model: LanguageModel, capacity: int, rows: int = 1) -> None:
        super().__init__(model, capacity, rows)
        self._ids: list[int] = []

    def run(self, ids: Sequence[Sequence[int]], *, rewindable: bool = False) -> Tensor:
        (new,) = ids
        self._ids, self.length = [*self._ids[: self.length], *new], 0
        return self._forward([self._ids], use_cache=False)[:, -len(new) :]

    def rewind(self, length: int) -> None:
        self.length = length
