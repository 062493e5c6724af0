"""A preallocated KV cache. transformers' DynamicCache copies itself at every token."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from harness.errors import UserError

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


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


class KeyValueCache(Cache):
    def __init__(self, layers: int, capacity: int, rows: int = 1) -> None:
        self._buffers = [LayerCache(rows, capacity) for _ in range(layers)]
        super().__init__(layers=[*self._buffers])

    def run(self, model: Any, input_ids: Tensor, **options: Any) -> Tensor:
        """The last hidden states of tokens that follow the cached ones."""
        length = self.get_seq_length() + input_ids.shape[1]
        output = model.base_model(input_ids=input_ids, cache=self, use_cache=True, **options)
        if self.get_seq_length() != length:  # the model would silently generate without its context
            raise UserError(f"{type(model).__name__} does not use transformers' key/value cache. Choose another model.")
        return output.last_hidden_state

    def seek(self, length: int, rows: slice | None = None) -> None:
        """Set the cached length. If `rows` is given, later calls use only those rows."""
        for buffer in self._buffers:
            buffer.length, buffer.in_use = length, rows or buffer.in_use

    def copy_row(self, source: int, destination: int, shift: int = 0) -> None:
        for buffer in self._buffers:
            for store in buffer.stores:
                store[destination, :, shift : shift + buffer.length] = store[source, :, : buffer.length]


def check_cacheable(config: Any, name: str, hint: str) -> None:
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise UserError(f"model.name={name} has {min(others)} layers, whose state is not keys and values. {hint}")
