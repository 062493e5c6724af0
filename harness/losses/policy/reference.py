"""DPO's reference: the log-probabilities of the untrained policy or another model, scored once and shared by all jobs.

No second model stays in memory. Only the pairs that this run will use are scored. Their batches depend neither on
the rank count nor on what is cached, so a run that was killed while scoring gets the same values as one that was not.
"""

import hashlib
import io
import logging
import sys
import zipfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor

from harness.data.collators import PackedCollator, PaddedCollator
from harness.data.examples import Dataset, TextExample
from harness.distributed.tensors import autocast, move
from harness.errors import UserError
from harness.io.cache import MOVE_IT, check_writable, using_cache
from harness.io.files import write_atomic
from harness.losses.config import BuildContext
from harness.losses.policy.base import TargetTokens
from harness.losses.policy.head import token_scores
from harness.models.frozen import FrozenModel
from harness.models.language_model import LanguageModel
from harness.models.source import ModelSource
from harness.models.trainable import TrainableModel
from harness.trace import progress

FORMAT_VERSION = 1
_PASSES_PER_PART = 32  # on each rank, between two saves
log = logging.getLogger(__name__)

Sums = NDArray[np.float32]  # [examples of a split, 2], by position; NaN where not scored yet
Positions = NDArray[np.int64]


class _Split:
    def __init__(self, dataset: Dataset[TextExample], sums: Sums) -> None:
        order = np.argsort(dataset.indices)
        self.indices, self.sums = dataset.indices[order], sums[order]


@dataclass(frozen=True)
class Reference:
    train: _Split
    held_out: _Split

    @classmethod
    def load_or_score(
        cls, policy: TrainableModel, other: ModelSource | None, context: BuildContext, chunk_size: int | None
    ) -> "Reference":
        """Every rank must call it, before the first update. `other` is a separate reference model."""
        splits = context.splits
        planned = np.zeros(len(splits.train), np.bool_)
        for step in context.training.plan.steps(context.steps):
            if step.epoch > 0 and not splits.mixture:  # later epochs of a mixture may show other pairs
                break
            planned[step.positions] = True
        scorer = _ReferenceScorer(policy, other, context, chunk_size)
        train = scorer.sums("train", splits.train, planned)
        held_out = splits.all_held_out
        sums = scorer.sums("held-out", held_out, np.ones(len(held_out), np.bool_))
        return cls(_Split(splits.train, train), _Split(held_out, sums))

    def lookup(self, index: Tensor, *, training: bool) -> Tensor:
        split = self.train if training else self.held_out
        return torch.from_numpy(split.sums[np.searchsorted(split.indices, index.numpy())])


@dataclass(frozen=True)
class _ReferenceScorer:
    policy: TrainableModel
    other: ModelSource | None
    context: BuildContext
    chunk_size: int | None

    def sums(self, name: str, dataset: Dataset[TextExample], needed: NDArray[np.bool_]) -> Sums:
        world = self.context.world
        path = self._path(name) if world.dp_rank == 0 else None  # one reader, so that ranks agree on what is missing
        with using_cache("reference cache", self.context.cache_root):
            sums = _read(path, len(dataset)) if path else np.zeros((len(dataset), 2), np.float32)
            if path and np.isnan(sums[needed]).any():
                check_writable(path.parent)
        world.barrier("loading the model")
        world.sum(torch.from_numpy(sums))
        missing = needed & np.isnan(sums[:, 0])
        if world.is_main:
            log.info("Reference: %d of %d %s pairs were cached.", needed.sum() - missing.sum(), needed.sum(), name)
        if not missing.any():
            return sums

        batches = [batch for batch in self._batches(dataset, np.flatnonzero(needed)) if missing[batch].any()]
        per_part = _PASSES_PER_PART * world.dp_size
        for start in range(0, len(batches), per_part):
            part = range(start, min(start + per_part, len(batches)))
            positions = np.concatenate(batches[start : part.stop])
            is_new = missing[positions]
            sums[positions[is_new]] = self._score_part(name, dataset, batches, part)[is_new]
            if len(broken := positions[~np.isfinite(sums[positions]).all(axis=1)]):
                raise UserError(
                    f"The reference model gives no finite log-probability for examples {dataset.indices[broken[:8]]}. "
                    "Check the model, or try train.precision=fp32."
                )
            if path:
                try:
                    _merge_into(path, sums)
                except OSError as error:  # this run has its scores
                    message = "The reference's scores could not be kept in %s (%s). %s"
                    log.warning(message, path.parent, error, MOVE_IT)
                    path = None
        world.barrier("saving the reference")
        if world.dp_rank > 0:
            sums[:] = 0
        return world.sum(torch.from_numpy(sums)).numpy()  # the first rank's, which are those of the file

    def _batches(self, dataset: Dataset[TextExample], positions: Positions) -> list[Positions]:
        """Pairs of similar length, the longest first, in batches no larger than a micro-batch of training may be."""
        feed = self.context.training
        collator, sizes = feed.loader.collator, dataset.lengths[positions]
        if isinstance(collator, PaddedCollator):
            sizes = np.array([2 * max(len(each.ids) for each in dataset[position].documents) for position in positions])
        max_tokens = collator.max_tokens if isinstance(collator, PackedCollator | PaddedCollator) else 0
        step_pairs = len(next(feed.plan.steps(1)).positions)
        max_pairs = min(step_pairs, feed.loader.config.micro_batch_size or step_pairs)
        order, batches, start = np.argsort(-sizes, kind="stable"), [], 0
        while start < len(order):
            count = max(1, min(max_pairs, max_tokens // sizes[order[start]]))
            batches.append(positions[order[start : start + count]])
            start += count
        return batches

    def _score_part(self, name: str, dataset: Dataset[TextExample], batches: list[Positions], part: range) -> Sums:
        """The sums of the batches numbered `part`, in order. The ranks take turns, and sync with the host once."""
        world = self.context.world
        ends = np.cumsum([len(batches[number]) for number in part]).tolist()
        scored = torch.zeros(ends[-1], 2, device=world.device)
        for first in part[:: world.dp_size]:
            if (number := first + world.dp_rank) in part:
                end, batch = ends[number - part.start], batches[number].tolist()
                scored[end - len(batch) : end] = self._score([dataset[position] for position in batch])
            elif self.context.shards:  # FSDP all-gathers in every pass, so all ranks must run equally many
                self._score([dataset.filler()])
            progress(f"Scoring {name} pairs with the reference", min(first + world.dp_size, part.stop), len(batches))
        on_host = scored.cpu()
        world.barrier("scoring the reference")
        return world.sum(on_host).numpy()

    @torch.no_grad()
    def _score(self, pairs: Sequence[TextExample]) -> Tensor:
        """[pairs, 2], on the device."""
        device, dtype = self.context.world.device, self.context.dtype
        collator = PackedCollator(sys.maxsize, False) if self.context.packs else PaddedCollator(sys.maxsize)
        targets = move(TargetTokens.of(collator(pairs)), device)

        def score(model: LanguageModel) -> Tensor:
            with autocast(device, dtype):
                hidden, head, labels = targets.head_inputs(model)
                return token_scores(hidden, head, labels, self.chunk_size).log_prob

        if self._other_model:
            return targets.per_document(self._other_model.run(score)).view(-1, 2)
        with self.policy.adapter.disabled() if self.policy.adapter else nullcontext():
            return targets.per_document(score(self.policy)).view(-1, 2)

    @cached_property
    def _other_model(self) -> FrozenModel | None:
        """Loaded only if some pair is not cached, and freed with this object."""
        context = self.context
        if self.other is None:
            return None
        return FrozenModel(self.other, context.dtype, context.world, packs=context.packs, shard=context.shard)

    def _path(self, name: str) -> Path:
        """The revision identifies the weights, and the fingerprint the token ids and labels."""
        context = self.context
        rounding = (context.dtype, context.world.device.type, context.packs)
        identity = ((self.other or context.source).revision, context.splits.fingerprint, *rounding)
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        return context.cache_root / f"reference-v{FORMAT_VERSION}" / f"{key}-{name}.npz"


def _read(path: Path, examples: int) -> Sums:
    try:
        with path.open("rb") as file:
            sums = np.load(file)["sums"]  # the archive's checksum catches damage
        if sums.shape == (examples, 2):
            return sums
    except FileNotFoundError:
        log.debug("%s does not exist yet.", path)
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        log.warning("The reference cache %s is damaged (%s), so it is scored again.", path, error)
        path.unlink(missing_ok=True)
    return np.full((examples, 2), np.nan, np.float32)


def _merge_into(path: Path, sums: Sums) -> None:
    """Another job may have added pairs meanwhile. `sums` takes its values, so that a resumed run reads the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        stored = _read(path, len(sums))
        np.copyto(sums, stored, where=~np.isnan(stored))
        np.savez(archive := io.BytesIO(), sums=sums)
        write_atomic(path, archive.getvalue())
