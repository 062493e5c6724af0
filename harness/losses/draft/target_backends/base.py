"""What computes a target's hidden states and answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from harness.data.batch import TextBatch
from harness.distributed.device import FastPath
from harness.losses.config import BuildContext
from harness.models.head import OutputHead
from harness.models.language_model import LanguageModel

# The greedy answers to this rank's prompts, each of at most its limit of tokens, and with any stop token.
Answerer = Callable[[Sequence[list[int]], Sequence[int]], list[list[int]]]


class WantedStates(NamedTuple):
    layer_ids: list[int]
    last: bool  # whether the input of the output layer follows the outputs of those layers

    @property
    def number(self) -> int:
        return len(self.layer_ids) + self.last


class TargetBackend:
    """Of the model's weights, only the embedding and the output layer are sure to be at hand."""

    is_remote = False  # if so, `run` takes a batch on the host, which `expect` may announce

    def __init__(self, model: LanguageModel, wanted: WantedStates) -> None:
        self.model, self.wanted = model, wanted
        # As in the servers, a draft reads the rows without any scale that the target gives them.
        self.embedding_weight: Tensor = model.model.get_input_embeddings().weight
        self.head: OutputHead = model.head

    def run(self, batch: TextBatch) -> Tensor:
        """[rows x width, wanted states x hidden], on the device."""
        raise NotImplementedError

    def answerer(self, context: BuildContext, hint: str) -> Answerer:
        raise NotImplementedError

    def must_run(self, needed: bool, *, is_cached: bool) -> bool:
        """Asked once for each batch. `needed` is false for a filler, and for one that the cache has."""
        return needed or not (is_cached or self.is_remote)

    def expect(self, batch: TextBatch, *, training: bool) -> None:
        """`run` or `forget` will follow. Any thread may call it, also twice for one batch."""

    def forget(self, batch: TextBatch) -> None:
        pass

    def forward_flops(self, batch: TextBatch, *, with_padding: bool) -> float:
        """On this rank."""
        return 0.0

    def fast_paths(self) -> list[FastPath]:
        return []

    def compile(self) -> None:
        pass
