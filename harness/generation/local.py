"""Generates replies in this process, in batches of prompts of similar length."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from harness.generation.batch import generate
from harness.generation.chat import ChatFormat
from harness.generation.probe import plan_generation
from harness.generation.prompts import Conversation, Reply
from harness.generation.sampling import choose
from harness.models.language_model import LanguageModel

_SORTED_BATCHES = 8  # sort this many batches at a time, or a stopped job would have only the shortest prompts


class LocalGenerator:
    def __init__(
        self, model: LanguageModel, chat_format: ChatFormat, *, batch_size: int, temperature: float, seed: int
    ) -> None:
        self._model, self._format = model, chat_format
        self._batch_size, self._temperature, self._seed = batch_size, temperature, seed
        self._stops = chat_format.stop_tokens(model.model)
        self._plan = plan_generation(model, "Serve it, and use --server.")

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
        limits = [each.max_tokens for each in batch]
        draws = np.stack([each.rng(self._seed).random(max(limits), np.float32) for each in batch])
        uniforms = torch.tensor(draws, device=self._model.device)

        def sample(logits: Tensor, active: list[int], step: int) -> list[int]:
            count(len(active))
            return choose(logits, self._temperature, uniforms[active, step, None]).tolist()

        for done in generate(self._model, self._plan, [each.ids for each in batch], limits, self._stops, sample):
            message = {"role": "assistant", "content": self._format.content(done.tokens)}
            yield batch[done.prompt], Reply(message, cut_off=done.cut_off)
