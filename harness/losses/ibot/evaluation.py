"""Evaluates the teacher's backbone, and warns of collapse. Each image is evaluated once, on one of the ranks.

The teacher may be sharded, so all ranks call it equally often: with a blank crop, if they have nothing else.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from harness.data.images.dataset import ImageDataset, ImageSplits
from harness.data.images.multicrop import MultiCropCollator
from harness.data.loader_config import LoaderConfig
from harness.data.randomness import StepDraws, keyed_rng, sample
from harness.distributed.world import World
from harness.engine.config import in_steps
from harness.engine.loss import Step
from harness.engine.observer import Findings
from harness.losses.chunks import chunks
from harness.losses.ibot.classifiers import PROBE_BLOCKS, Labelled, knn_hits, linear_probe
from harness.losses.ibot.hyperparameters import IbotHyperparameters
from harness.losses.ibot.network import Network
from harness.losses.ibot.pictures import crop_sheet, pca_sheet
from harness.losses.ibot.schedules import teacher_temperature
from harness.losses.ibot.targets import TargetNormalizer, TeacherTargets
from harness.losses.ibot.terms import FactoredLogits, entropy
from harness.trace import progress

_PICTURE_IMAGES = 8
_MONITORED_PATCHES = 4  # of each image
_WARNING_DELAY = 0.1  # share of the run without collapse warnings, since an untrained network looks collapsed


@dataclass(frozen=True)
class Evaluation:
    config: IbotHyperparameters
    splits: ImageSplits
    collator: MultiCropCollator
    loader: LoaderConfig

    def run(
        self, teacher: Network, cls_normalizer: TargetNormalizer, patch_normalizer: TargetNormalizer, step: Step
    ) -> Findings:
        findings = self._monitor(teacher, {"cls": cls_normalizer, "patch": patch_normalizer}, step)
        findings.include(self._picture(teacher, step), "")
        if self.splits.queries:  # last, since no collective may wait for rank 0's probe
            findings.include(self._classify(teacher, step), "")
        return findings

    def _monitor(self, teacher: Network, normalizers: dict[str, TargetNormalizer], step: Step) -> Findings:
        """Collapse metrics on a fixed sample of training images, whose features every rank gets."""
        patches = self.collator.geometry.grid**2
        picked = np.sort(keyed_rng(0, "monitored patches").permutation(patches)[:_MONITORED_PATCHES]).tolist()

        def embed(crops: Tensor) -> Tensor:
            cls, patches = teacher.last_blocks(crops, 1)
            return torch.cat([cls, patches[:, picked]], dim=1)

        images = self.splits.train.part(sample(len(self.splits.train), self.config.monitor_images))
        tokens = self._features(images, embed, step.world, self.collator)[0].features
        if not len(tokens):
            return Findings()
        output = teacher.score(torch.cat([tokens[:, 0], tokens[:, 1:].flatten(0, 1)]), len(tokens))
        numbers = {"effective_rank": effective_rank(output.cls_tokens)}
        temperature, single_rank = teacher_temperature(self.config.teacher, step), World(device=step.world.device)
        for kind, scores in (("cls", output.cls), ("patch", output.patches)):
            targets = normalizers[kind]([scores.features], scores.prototypes, temperature, single_rank)[0]
            numbers |= {f"{kind}_{name}": value for name, value in target_monitors(scores, targets).items()}
        warns = step.number > in_steps(_WARNING_DELAY, step.total)
        warnings = collapse_warnings(numbers, self.config.head.prototypes, len(tokens)) if warns else []
        return Findings(numbers, alerts=list(warnings))

    def _classify(self, teacher: Network, step: Step) -> Findings:
        config, world, classes = self.config, step.world, len(self.splits.classes)
        probing = step.number == step.total and config.probe.steps > 0

        def embed(crops: Tensor) -> Tensor:
            cls, patches = teacher.last_blocks(crops, PROBE_BLOCKS if probing else 1)
            return torch.cat([cls, patches.mean(1, keepdim=True)], dim=1)

        bank, readable = self._features(self.splits.bank, embed, world, self.collator)
        queries, _ = self._features(self.splits.queries, embed, world, self.collator)
        if len(bank.labels) < 2 or not len(queries.labels):
            return Findings(notes=["Too few labelled images could be read for k-NN."])
        own = slice(world.dp_rank, None, world.dp_size)
        bank_set = Labelled(bank.features[:, -2], bank.labels)
        query_set = Labelled(queries.features[own, -2], queries.labels[own])
        hits = world.sum(knn_hits(bank_set, query_set, classes, config.knn_neighbours, config.knn_temperature)).tolist()
        names = ["knn_accuracy", *(f"knn_accuracy_{k}" for k in config.knn_neighbours[1:])]
        findings = Findings({name: count / len(queries.labels) for name, count in zip(names, hits, strict=True)})
        findings.numbers["knn_queries"] = len(queries.labels)
        if probing:
            collators = [
                self.collator.for_step(StepDraws(step.seed, view, training=False, indices=()))
                for view in range(config.probe.views)
            ]
            views = [self._features(readable, embed, world, collator)[0].features for collator in collators]
            if world.is_main:
                rng = keyed_rng(step.seed, "probe")
                accuracy, table = linear_probe(bank, views, queries, classes, config.probe, rng)
                findings.include(Findings({"linear_accuracy": accuracy}, {"linear_probes": table}), "")
        return findings

    def _features(
        self, images: ImageDataset, embed: Callable[[Tensor], Tensor], world: World, collator: MultiCropCollator
    ) -> tuple[Labelled, ImageDataset]:
        """The features of all readable images, on every rank, and the subset of `images` that they belong to."""
        blank = self._blank(world)
        features = blank.new_zeros(len(images), *embed(blank).shape[1:])
        read = torch.zeros(len(images), dtype=torch.int32)
        own = torch.arange(len(images))[world.dp_rank :: world.dp_size]
        per_pass = self.loader.micro_batch_size or -(-(self.loader.batch_size or 1) // world.dp_size)
        limit = 2 * per_pass  # as many crops as the teacher reads at once in training
        passes = 0
        for rows in chunks(len(own), limit):
            readable, crops = collator.eval_crops([images[position] for position in own[rows].tolist()])
            embedded = embed(crops.to(world.device) if len(crops) else blank)
            if len(crops):
                features[own[rows][readable]] = embedded
                read[own[rows][readable]] = 1
            passes += 1
            progress("Embedding images", rows.stop, len(own))
        for _ in range(passes, -(-len(images) // (limit * world.dp_size))):  # as many as the first rank runs
            embed(blank)
        kept = world.sum(read).bool()
        labels = torch.from_numpy(images.labels)[kept].to(world.device)
        return Labelled(world.sum(features)[kept], labels), images.part(kept.numpy())

    def _blank(self, world: World) -> Tensor:
        geometry = self.collator.geometry
        return torch.zeros(1, geometry.channels, geometry.global_side, geometry.global_side, device=world.device)

    def _picture(self, teacher: Network, step: Step) -> Findings:
        if not step.world.is_main:
            teacher.last_blocks(self._blank(step.world), 1)
            return Findings()
        train, geometry, findings = self.splits.train, self.collator.geometry, Findings()
        examples = [train[position] for position in sample(len(train), _PICTURE_IMAGES).tolist()]
        _, crops = self.collator.eval_crops(examples)
        _, patches = teacher.last_blocks(crops.to(step.world.device) if len(crops) else self._blank(step.world), 1)
        if len(crops):
            findings.pictures["patch_pca"] = pca_sheet(crops, patches, geometry)
            if step.number == 0:
                findings.pictures["crops"] = crop_sheet(self.collator(examples), geometry)
        return findings


_ROWS = 128
_COLLAPSE_MARGIN = 0.02  # of the largest entropy, ln(prototypes)
_MIN_RANK = 2.0
_MIN_IMAGES = 16  # with fewer, a low rank or a single prototype may be due to the data


def target_monitors(scores: FactoredLogits, targets: TeacherTargets) -> dict[str, float]:
    """In nats. `information` is the mutual information of image and prototype: 0 if all targets are equal."""
    count, mean_entropy = len(scores.features), scores.features.new_zeros(())
    mean, largest = scores.features.new_zeros(len(scores.prototypes)), torch.zeros_like(mean_entropy)
    for rows in chunks(count, _ROWS):
        part = targets[rows]
        mean_entropy += entropy(part) / count
        mean += part.sum(0) / count
        largest = torch.maximum(largest, (scores.features[rows] @ scores.prototypes.T).abs().max())
    usage = entropy(mean)
    values = {
        "entropy": mean_entropy,
        "usage_entropy": usage,
        "information": usage - mean_entropy,
        "max_logit": largest,
    }
    return {name: value.item() for name, value in values.items()}


def effective_rank(tokens: Tensor) -> float:
    """exp of the entropy of the normalised singular values of the unit-length tokens."""
    if not tokens.isfinite().all():
        return math.nan
    values = torch.linalg.svdvals(functional.normalize(tokens, dim=1).cpu().double())
    return entropy(values / values.sum()).exp().item()


def collapse_warnings(numbers: Mapping[str, float], prototypes: int, images: int) -> Iterator[str]:
    if images < _MIN_IMAGES:
        return
    limit = math.log(prototypes)
    for kind, name in (("cls", "CLS"), ("patch", "patch")):
        entropy, usage = numbers[f"{kind}_entropy"], numbers[f"{kind}_usage_entropy"]
        if entropy > (1 - _COLLAPSE_MARGIN) * limit:
            yield (
                f"Collapse: the {name} targets are uniform\nTheir entropy is {entropy:.2f} of at most {limit:.2f}, so "
                "they teach nothing. If that lasts, lower loss.teacher.final_temperature or optim.lr."
            )
        elif usage < _COLLAPSE_MARGIN * limit:
            yield (
                f"Collapse: one prototype takes all {name} targets\nThe mean target's entropy is {usage:.2f} of at "
                f"most {limit:.2f}. Use loss.targets=sinkhorn, or raise loss.teacher.temperature."
            )
        elif usage - entropy < _COLLAPSE_MARGIN * limit:
            yield (
                f"Collapse: the {name} targets ignore the image\nAll images get nearly the same target "
                f"({usage - entropy:.3f} nats of information). Lower optim.lr, or raise loss.teacher.momentum."
            )
    if (rank := numbers["effective_rank"]) < _MIN_RANK:
        yield (
            f"Collapse: all images have nearly the same features\nThe effective rank of the CLS tokens is {rank:.1f}. "
            "Look at the crops in the run folder, lower optim.lr, or raise loss.koleo_weight."
        )
