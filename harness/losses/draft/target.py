"""The frozen model that a draft learns to imitate."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.distributed.device import FastPath, is_simulated
from harness.distributed.world import World
from harness.io.cache import MOVE_IT, using_cache
from harness.io.digests import value_digest
from harness.losses.config import BuildContext
from harness.losses.draft.feature_cache import FORMAT_VERSION, FeatureCache, FeatureFile, FeatureRequest, reserve
from harness.losses.draft.target_backends.base import Answerer, TargetBackend, WantedStates
from harness.losses.draft.target_backends.embeddings_only import EmbeddingsOnly
from harness.losses.draft.target_backends.local import LocalBackend
from harness.losses.draft.target_backends.sharded import ShardedBackend
from harness.losses.draft.target_backends.vllm import VllmBackend
from harness.models.language_model import LanguageModel
from harness.trace import scope

log = logging.getLogger(__name__)


class Features(NamedTuple):
    """Read-only, since the cache may still be writing them."""

    layer_states: Tensor  # [rows x width, target layers x hidden]: the outputs of the target layers
    last: Tensor  # [rows x width, hidden], the input of the output layer; width 0 unless the objective needs it


class Target:
    """Not an nn.Module, which keeps it out of the draft's parameters, broadcasts and saved weights."""

    def __init__(
        self, model: LanguageModel | TargetBackend, layer_ids: Sequence[int], *, needs_last_state: bool
    ) -> None:
        self._wanted = WantedStates(list(layer_ids), needs_last_state)
        self._backend = backend = model if isinstance(model, TargetBackend) else LocalBackend(model, self._wanted)
        self.model = backend.model  # which only a local target can run
        self.name, self.embedding_weight, self.head = backend.model.name, backend.embedding_weight, backend.head
        self.output_weight = self.head.weight
        self._width = self._wanted.number * self.output_weight.shape[1]
        self._cache: FeatureCache | None = None
        self._on_host: dict[FeatureRequest, TextBatch] = {}  # so that no tokens are read back from the device

    def fast_paths(self) -> list[FastPath]:
        return self._backend.fast_paths()

    def compile(self) -> None:
        self._backend.compile()

    def prefetch(self, batch: TextBatch, *, training: bool) -> None:
        """Announce a call of `features`, for the cache and the servers to work ahead."""
        if batch.is_filler:
            return
        request = _request(batch, batch.index.tolist(), training)
        if self._cache:
            self._cache.expect(request)
        if self._backend.is_remote:
            self._on_host[request] = batch
            self.request_early(batch, training=training)

    def request_early(self, batch: TextBatch, *, training: bool) -> None:
        """For the loader's thread, which has a batch some steps before `prefetch` does."""
        if not (self._cache and self._cache.holds(_request(batch, batch.index.tolist(), training))):
            self._backend.expect(batch, training=training)

    def features(self, batch: TextBatch, indices: Sequence[int] | None = None, *, training: bool = True) -> Features:
        """`indices` are those of the batch's examples: none for a filler, and None for text outside the data.

        Every rank must call it equally often if the target is sharded.
        """
        with scope("target"):
            cache, request = self._cache if indices else None, _request(batch, indices or (), training)
            on_host, joined = self._on_host.pop(request, None), cache.read(request) if cache else None
            needed = joined is None and (indices is None or len(indices) > 0)
            if self._backend.must_run(needed, is_cached=self._cache is not None):
                computed = self._run(on_host or batch)
                if cache and needed:
                    cache.write(request, computed)
                joined = computed if joined is None else joined
            elif joined is None:
                joined = self.output_weight.new_zeros(request.rows, self._width)
            elif on_host:
                self._backend.forget(on_host)
            joined = joined.to(self.output_weight.device, non_blocking=True)
        states_width = len(self._wanted.layer_ids) * self.output_weight.shape[1]
        return Features(joined[:, :states_width], joined[:, states_width:])

    def answerer(self, context: BuildContext, hint: str) -> Answerer:
        """Every rank must call it, and then call the result equally often.

        `hint` ends the error for a target that cannot generate.
        """
        return self._backend.answerer(context, hint)

    def forward_flops(self, batch: TextBatch, *, with_padding: bool = False) -> float:
        """On this rank. 0 with a cache, where it is not known beforehand whether the target will run."""
        return 0.0 if self._cache else self._backend.forward_flops(batch, with_padding=with_padding)

    def use_cache(self, context: BuildContext) -> None:
        identity = [context.source.revision, context.splits.fingerprint, *self._wanted, str(context.dtype)]
        key = value_digest(identity + ["vllm"] * self._backend.is_remote)[:32]  # a server has its own precision
        folder = context.cache_root / f"features-v{FORMAT_VERSION}" / key
        train, held_out = (
            FeatureFile(folder / f"{name}.bin", dataset, self._width, context.dtype)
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
        return self._backend.run(batch)


def load_target(context: BuildContext, layer_ids: Sequence[int], *, needs_last_state: bool) -> Target:
    """As the `target` group says. Every rank must call it."""
    backend = _backend(context, WantedStates(list(layer_ids), needs_last_state))
    target = Target(backend, layer_ids, needs_last_state=needs_last_state)
    if backend.is_remote:
        for feed in (context.training, context.held_out, *context.eval_sets.values()):
            feed.loader.on_batch = partial(target.request_early, training=feed is context.training)
    return target


def _backend(context: BuildContext, wanted: WantedStates) -> TargetBackend:
    kind, source = context.target.kind, context.source
    if kind == "vllm":
        return VllmBackend(context, wanted) if context.trains else EmbeddingsOnly(context, wanted)
    if context.target_shards > 1:
        return ShardedBackend(context, wanted)
    if kind == "sharded" and not (context.trains or is_simulated() or source.settings.is_builtin):
        return EmbeddingsOnly(context, wanted)  # one process exports, and the target may not fit it
    return LocalBackend(LanguageModel.load(source, context.dtype, context.world.device, packs=context.packs), wanted)


def _request(batch: TextBatch, indices: Sequence[int], training: bool) -> FeatureRequest:
    return FeatureRequest(training, tuple(indices), batch.spans, batch.input_ids.numel())


def _warn_of_failed_write(world: World, error: Exception) -> None:
    log.info("Writing to the feature cache failed.", exc_info=error)
    if world.channel.post_first("feature-cache", world.rank):  # one warning for all ranks
        log.warning("The feature cache takes no more entries (%s), so the target runs for the rest. %s", error, MOVE_IT)
