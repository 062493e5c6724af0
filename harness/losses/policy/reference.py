"""DPO's reference: the untrained policy's log-probabilities, scored once and shared by all jobs.

No second model stays in memory. Only the pairs that this run will use are scored, one per forward pass, so a
value does not depend on which job or layout filled the cache.
"""

import hashlib
import io
import logging
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor

from harness.data.collators import PackedCollator, SingleCollator
from harness.data.examples import Dataset, TextExample
from harness.data.plan import deal
from harness.distributed.tensors import autocast, move
from harness.errors import UserError
from harness.io.cache import MOVE_IT, check_writable, using_cache
from harness.io.files import write_atomic
from harness.losses.config import BuildContext
from harness.losses.policy.base import PolicyModel, TargetTokens
from harness.losses.policy.head import token_scores
from harness.trace import progress

FORMAT_VERSION = 1
log = logging.getLogger(__name__)

Sums = NDArray[np.float32]  # [examples of a split, 2], by position; NaN where not scored yet


class _Split:
    def __init__(self, dataset: Dataset[TextExample], sums: Sums) -> None:
        order = np.argsort(dataset.indices)
        self.indices, self.sums = dataset.indices[order], sums[order]


@dataclass(frozen=True)
class Reference:
    train: _Split
    held_out: _Split

    @classmethod
    def load_or_score(cls, policy: PolicyModel, context: BuildContext, chunk_size: int | None) -> "Reference":
        """Every rank must call it, before the first update."""
        splits = context.splits
        planned = np.zeros(len(splits.train), np.bool_)
        for step in context.training.plan.steps(context.steps):
            if step.epoch > 0 and not splits.mixture:  # later epochs of a mixture may show other pairs
                break
            planned[step.positions] = True
        scorer = _ReferenceScorer(policy, context, chunk_size)
        train = scorer.sums("train", splits.train, planned)
        held_out = splits.all_held_out
        sums = scorer.sums("held-out", held_out, np.ones(len(held_out), np.bool_))
        return cls(_Split(splits.train, train), _Split(held_out, sums))

    def lookup(self, index: Tensor, *, training: bool) -> Tensor:
        split = self.train if training else self.held_out
        return torch.from_numpy(split.sums[np.searchsorted(split.indices, index.numpy())])


@dataclass(frozen=True)
class _ReferenceScorer:
    policy: PolicyModel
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
        missing = np.flatnonzero(needed & np.isnan(sums[:, 0]))
        if world.is_main:
            log.info("Reference: %d of %d %s pairs were cached.", needed.sum() - len(missing), needed.sum(), name)
        if not len(missing):
            return sums

        assigned, scored = deal(missing, dataset.lengths, world.dp_size), torch.zeros(len(dataset), 2)
        mine = assigned[world.dp_rank]
        for done, position in enumerate(mine, start=1):
            scored[position] = self._score(dataset[position])
            progress(f"Scoring {name} pairs with the reference", done, len(mine))
        if self.context.shards:  # FSDP all-gathers in every pass, so all ranks must run equally many
            for _ in range(max(map(len, assigned)) - len(mine)):
                self._score(dataset.filler())
        world.barrier("scoring the reference")
        sums[missing] = world.sum(scored).numpy()[missing]
        if len(broken := missing[~np.isfinite(sums[missing]).all(axis=1)]):
            raise UserError(
                f"The reference model gives no finite log-probability for examples {dataset.indices[broken[:8]]}. "
                "Check model.name, or try train.precision=fp32."
            )
        if path:
            try:
                _merge_into(path, sums)
            except OSError as error:  # this run has its scores
                log.warning("The reference's scores could not be kept in %s (%s). %s", path.parent, error, MOVE_IT)
        return sums

    @torch.no_grad()
    def _score(self, pair: TextExample) -> Tensor:
        device, dtype = self.context.world.device, self.context.dtype
        collator = PackedCollator(max_tokens=1, fixed_length=False) if self.context.packs else SingleCollator()
        targets = move(TargetTokens.of(collator([pair])), device)
        with autocast(device, dtype):
            scores = token_scores(*self.policy.head_inputs(targets), self.chunk_size)
        return targets.per_document(scores.log_prob).cpu()

    def _path(self, name: str) -> Path:
        """The revision identifies the weights, and the fingerprint the token ids and labels."""
        context = self.context
        rounding = (context.dtype, context.world.device.type, context.packs)
        identity = (context.source.revision, context.splits.fingerprint, *rounding)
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
    """Another job may have added other pairs meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        np.savez(archive := io.BytesIO(), sums=np.where(np.isnan(sums), _read(path, len(sums)), sums))
        write_atomic(path, archive.getvalue())
