"""Evaluates the teacher's backbone, and warns of collapse. Each image is evaluated once, on one of the ranks.

The teacher may be sharded, so all ranks call it equally often: with a blank crop, if they have nothing else.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.data.images.dataset import ImageDataset, ImageSplits
from harness.data.images.multicrop import MultiCropCollator
from harness.data.loader_config import LoaderConfig
from harness.data.randomness import StepDraws, keyed_rng, sample
from harness.distributed.world import World
from harness.engine.config import in_steps
from harness.engine.loss import Step
from harness.engine.observer import Findings
from harness.intervals import share_95
from harness.losses.chunks import chunks
from harness.losses.ibot.classifiers import PROBE_BLOCKS, Labelled, knn_hits, linear_probe
from harness.losses.ibot.hyperparameters import IbotHyperparameters
from harness.losses.ibot.monitors import collapse_warnings, effective_rank, patch_locality, target_monitors
from harness.losses.ibot.network import Network
from harness.losses.ibot.pictures import crop_sheet, pca_sheet
from harness.losses.ibot.schedules import teacher_temperature
from harness.losses.ibot.targets import TargetNormalizer
from harness.models.vision.backbone import Backbone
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

    def run(self, teacher: Network[Backbone], normalizers: dict[str, TargetNormalizer], step: Step) -> Findings:
        """`normalizers` has those of `cls` and `patch`, unless the network has no prototypes."""
        findings = self._monitor(teacher, normalizers, step)
        findings.include(self._picture(teacher, step), "")
        if self.splits.queries:  # last, since no collective may wait for rank 0's probe
            findings.include(self._classify(teacher, step), "")
        return findings

    def _monitor(self, teacher: Network[Backbone], normalizers: dict[str, TargetNormalizer], step: Step) -> Findings:
        """Collapse metrics on a fixed sample of training images, whose features every rank gets."""
        grid = self.collator.geometry.grid
        picked = np.sort(keyed_rng(0, "monitored patches").permutation(grid**2)[:_MONITORED_PATCHES]).tolist()

        def embed(crops: Tensor) -> Tensor:
            cls, patches = teacher.last_blocks(crops, 1)
            return torch.cat([patch_locality(patches)[:, None], cls[:, 0], patches[:, picked].flatten(1)], dim=1)

        images = self.splits.train.part(sample(len(self.splits.train), self.config.monitor_images))
        features = self._features(images, embed, step.world, self.collator)[0].features
        if not len(features):
            return Findings()
        locality, tokens = features[:, 0], features[:, 1:].unflatten(1, (1 + len(picked), -1))
        output = teacher.score(torch.cat([tokens[:, 0], tokens[:, 1:].flatten(0, 1)]), len(tokens))
        numbers = {"effective_rank": effective_rank(output.cls_tokens)}
        if grid > 1:
            numbers["patch_locality"] = locality.mean().item()
        temperature, single_rank = teacher_temperature(self.config.teacher, step), World(device=step.world.device)
        for kind, scores in (("cls", output.cls), ("patch", output.patches)) if normalizers else ():
            targets = normalizers[kind]([scores.features], scores.prototypes, temperature, single_rank)[0]
            numbers |= {f"{kind}_{name}": value for name, value in target_monitors(scores, targets).items()}
        warns = step.number > in_steps(_WARNING_DELAY, step.total)
        prototypes = self.config.head.counts if normalizers else {}
        warnings = collapse_warnings(numbers, prototypes, len(tokens)) if warns else []
        return Findings(numbers, alerts=list(warnings))

    def _classify(self, teacher: Network[Backbone], step: Step) -> Findings:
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
        low, high = share_95(hits[0], len(queries.labels))
        findings.numbers |= {"knn_accuracy_low": low, "knn_accuracy_high": high, "knn_queries": len(queries.labels)}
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

    def _picture(self, teacher: Network[Backbone], step: Step) -> Findings:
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
