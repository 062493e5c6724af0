"""The frozen model that a draft learns to imitate."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.distributed.device import FastPath, is_simulated
from harness.distributed.world import World
from harness.generation.batch import greedy_answers
from harness.generation.chat import stop_tokens
from harness.generation.probe import plan_generation
from harness.io.cache import MOVE_IT, using_cache
from harness.io.digests import value_digest
from harness.losses.config import BuildContext
from harness.losses.draft.feature_cache import FORMAT_VERSION, FeatureCache, FeatureFile, FeatureRequest, reserve
from harness.losses.draft.taps import LayerTaps
from harness.models.language_model import LanguageModel
from harness.trace import scope

log = logging.getLogger(__name__)


# The greedy answers to this rank's prompts, each of at most its limit of tokens, and with any stop token.
Answerer = Callable[[Sequence[list[int]], Sequence[int]], list[list[int]]]


class Features(NamedTuple):
    """Read-only, since the cache may still be writing them."""

    layer_states: Tensor  # [rows x width, target layers x hidden]: the outputs of the target layers
    last: Tensor  # [rows x width, hidden], the input of the output layer; width 0 unless the objective needs it


class Target:
    """Not an nn.Module, which keeps it out of the draft's parameters, broadcasts and saved weights."""

    def __init__(self, model: LanguageModel, layer_ids: Sequence[int], *, needs_last_state: bool) -> None:
        self.model, self.name = model.requires_grad_(False), model.name
        # As in the servers, a draft reads the rows without any scale that the target gives them.
        self.embedding_weight: Tensor = model.model.get_input_embeddings().weight
        self.head = model.head
        self.output_weight = self.head.weight
        self._layer_ids, self._needs_last_state = list(layer_ids), needs_last_state
        self._taps = LayerTaps(model, layer_ids)
        self._cache: FeatureCache | None = None
        if not is_simulated():
            self._taps.check()

    def fast_paths(self) -> list[FastPath]:
        return [self.model.varlen]

    def compile(self) -> None:
        self.model.wrap_layers(compiled=True)

    def prefetch(self, batch: TextBatch, *, training: bool) -> None:
        """Announce a call of `features`, for the cache to read ahead."""
        if self._cache and not batch.is_filler:
            self._cache.expect(_request(batch, batch.index.tolist(), training))

    def features(self, batch: TextBatch, indices: Sequence[int] = (), *, training: bool = True) -> Features:
        """`indices` are those of the batch's examples, for the cache; a filler has none."""
        with scope("target"):
            cache, request = self._cache if indices else None, _request(batch, indices, training)
            joined = cache.read(request) if cache else None
            if joined is None:
                joined = self._run(batch)
                if cache:
                    cache.write(request, joined)
            joined = joined.to(batch.input_ids.device, non_blocking=True)
        states_width = len(self._layer_ids) * self.output_weight.shape[1]
        return Features(joined[:, :states_width], joined[:, states_width:])

    def answerer(self, context: BuildContext, hint: str) -> Answerer:
        """Every rank must call it, and then call the result equally often, with equally many prompts.

        `hint` ends the error for a target that cannot generate.
        """
        stops = stop_tokens(self.model.model, context.source.tokenizer, context.splits.summary.get("stop_tokens", ()))
        context.world.barrier("loading the target")
        return partial(greedy_answers, self.model, plan_generation(self.model, hint, context.world), stops)

    def forward_flops(self, batch: TextBatch, *, with_padding: bool = False) -> float:
        """0 with a cache, where it is not known beforehand whether the target will run."""
        share = 1.0 if self._needs_last_state else (self._layer_ids[-1] + 1) / self.model.config.num_hidden_layers
        return 0.0 if self._cache else share * self.model.forward_flops(batch, with_padding=with_padding)

    def use_cache(self, context: BuildContext) -> None:
        identity = [context.source.revision, context.splits.fingerprint, self._layer_ids, self._needs_last_state]
        key = value_digest([*identity, str(context.dtype)])[:32]
        folder = context.cache_root / f"features-v{FORMAT_VERSION}" / key
        width = (len(self._layer_ids) + self._needs_last_state) * self.output_weight.shape[1]
        train, held_out = (
            FeatureFile(folder / f"{name}.bin", dataset, width, context.dtype)
            for name, dataset in (("train", context.splits.train), ("eval", context.splits.all_held_out))
        )
        if context.world.is_main:
            log.info("Feature cache: %.2f GB in %s", (train.size + held_out.size) / 1e9, folder, extra={"show": True})
        context.world.barrier("loading the target")
        with using_cache("feature cache", context.cache_root):
            reserve(folder, [train, held_out])
        report = partial(_warn_of_failed_write, context.world)
        self._cache = FeatureCache({True: train, False: held_out}, self.output_weight.device, report)

    @torch.no_grad()
    def _run(self, batch: TextBatch) -> Tensor:
        layer_states, last = self._taps.read(lambda: self.model(batch), to_the_end=self._needs_last_state)
        outputs = [batch.expand_shared(states.flatten(0, 1)) for states in layer_states]
        return torch.cat(outputs if last is None else [*outputs, last], dim=-1).to(self.output_weight.dtype)


def load_target(context: BuildContext, layer_ids: Sequence[int], *, needs_last_state: bool) -> Target:
    """Every rank must call it."""
    model = LanguageModel.load(context.source, context.dtype, context.world.device, packs=context.packs)
    return Target(model, layer_ids, needs_last_state=needs_last_state)


def _request(batch: TextBatch, indices: Sequence[int], training: bool) -> FeatureRequest:
    return FeatureRequest(training, tuple(indices), batch.spans, batch.input_ids.numel())


def _warn_of_failed_write(world: World, error: Exception) -> None:
    log.info("Writing to the feature cache failed.", exc_info=error)
    if world.channel.post_first("feature-cache", world.rank):  # one warning for all ranks
        log.warning("The feature cache takes no more entries (%s), so the target runs for the rest. %s", error, MOVE_IT)
