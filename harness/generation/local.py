"""Generates replies in this process, in batches of prompts of similar length."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.generation.cache import KeyValueCache
from harness.generation.chat import ChatFormat
from harness.generation.prompts import Conversation, Reply
from harness.generation.sampling import choose

_SORTED_BATCHES = 8  # sort this many batches at a time, or a stopped job would have only the shortest prompts
_PREFILL_TOKENS = 2048  # per pass, which bounds the activations whatever the batch size


class LocalGenerator:
    def __init__(self, model: Any, chat_format: ChatFormat, *, batch_size: int, temperature: float, seed: int) -> None:
        self._model, self._format = model.eval(), chat_format
        self._batch_size, self._temperature, self._seed = batch_size, temperature, seed
        self._stops = chat_format.stop_tokens(model)

    def answer(self, conversations: Iterable[Conversation], count: Callable[[int], None]) -> Iterator[Conversation]:
        waiting = iter(conversations)
        while window := list(itertools.islice(waiting, _SORTED_BATCHES * self._batch_size)):
            while window := sorted((each for each in window if each.max_tokens), key=lambda each: len(each.ids)):
                for start in range(0, len(window), self._batch_size):
                    for conversation, reply in self._generate(window[start : start + self._batch_size], count):
                        conversation.add(reply)
                        if not conversation.max_tokens:
                            yield conversation

    @torch.inference_mode()
    def _generate(
        self, batch: list[Conversation], count: Callable[[int], None]
    ) -> Iterator[tuple[Conversation, Reply]]:
        device = self._model.device
        width, steps = max(len(each.ids) for each in batch), max(each.max_tokens for each in batch)
        padding = torch.tensor([width - len(each.ids) for each in batch], device=device)
        uniforms = torch.tensor(
            np.stack([each.rng(self._seed).random(steps, np.float32) for each in batch]), device=device
        )
        cache = KeyValueCache(self._model.config.num_hidden_layers, width + steps, len(batch))
        hidden = self._prefill([each.ids for each in batch], padding, cache)
        generated: list[list[int]] = [[] for _ in batch]
        active = list(range(len(batch)))  # for each row of the cache, its index in the batch
        for step in range(steps):
            logits = self._model.get_output_embeddings()(hidden)
            tokens = choose(logits, self._temperature, uniforms[active, step, None]).tolist()
            count(len(tokens))
            for row in reversed(range(len(active))):
                conversation, reply = batch[active[row]], generated[active[row]]
                stopped = tokens[row] in self._stops
                reply += [] if stopped else [tokens[row]]
                if stopped or len(reply) == conversation.max_tokens:
                    message = {"role": "assistant", "content": self._format.content(reply)}
                    yield conversation, Reply(message, cut_off=not stopped)
                    cache.copy_row(len(active) - 1, row)  # the last row fills the gap, so the rest need not move
                    active[row] = active[-1]
                    active.pop()
            if not active:
                return
            cache.seek(width + step, slice(len(active)))
            hidden = self._run([generated[index][-1:] for index in active], padding[active], cache)

    def _prefill(self, prompts: list[list[int]], padding: Tensor, cache: KeyValueCache) -> Tensor:
        """`prompts` are sorted by length. Their common prefix, such as a system message, is computed once."""
        width, last = len(prompts[-1]), len(prompts) - 1
        shared = next(
            index
            for index, tokens in enumerate(zip(*prompts, strict=False))
            if len(set(tokens)) > 1 or index == len(prompts[0]) - 1
        )
        if shared:
            cache.seek(0, slice(last, None))
            self._run([prompts[last][:shared]], padding[last:], cache)
            for row, prompt in enumerate(prompts[:last]):
                cache.copy_row(last, row, shift=width - len(prompt))
        count, parts = max(1, _PREFILL_TOKENS // (width - shared)), []
        for first in range(0, len(prompts), count):
            rows = slice(first, first + count)
            start = width - len(prompts[rows][-1]) + shared  # before it, these rows hold padding or the shared prefix
            cache.seek(start, rows)
            ids = [([0] * (width - len(prompt)) + prompt)[start:] for prompt in prompts[rows]]
            parts.append(self._run(ids, padding[rows], cache))
        return torch.cat(parts)

    def _run(self, ids: list[list[int]], padding: Tensor, cache: KeyValueCache) -> Tensor:
        """The last hidden state of each row. Rows are padded on the left, by `padding` tokens."""
        seen = cache.get_seq_length()
        positions = torch.arange(seen + len(ids[0]), device=padding.device) - padding[:, None]
        inputs, own_positions = torch.tensor(ids, device=padding.device), positions[:, seen:].clamp_min(0)
        return cache.run(self._model, inputs, attention_mask=positions >= 0, position_ids=own_positions)[:, -1].clone()
