"""Finds the images and splits them. Every rank calls `load_image_data` independently, without collectives."""

import hashlib
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.config.fields import Paths, as_list
from harness.data.images.arrays import patterns, read_idx, read_npz
from harness.data.images.catalog import NONE, EncodedCatalog, ImageCatalog, JoinedCatalog
from harness.data.images.config import ImageConfig, is_shard
from harness.data.images.dataset import SKIP_HINT, ImageDataset, ImageSplits
from harness.data.images.decode import NOTES, SUFFIXES, ImageDecoder
from harness.data.images.folders import read_folder, read_glob
from harness.data.images.index import check_files
from harness.data.images.manifest import read_manifest
from harness.data.images.shards import holds_shards, read_shards
from harness.data.randomness import held_out, sample
from harness.errors import UserError
from harness.io.digests import value_digest
from harness.io.paths import SHARD_SEPARATOR, expanded

_MAX_PROBLEMS_SHOWN = 5
_SAMPLE_CHECKED = 32  # of a set that is too large to check in full


class _CheckedCatalog(NamedTuple):
    catalog: ImageCatalog
    usable: NDArray[np.int64]  # indices
    checked: bool  # whether every image is known to decode
    warnings: list[str]

    def dataset(self, decoder: ImageDecoder, classes: NDArray[np.str_]) -> ImageDataset:
        return ImageDataset(self.catalog, decoder, self.usable, self.catalog.labels.codes_in(classes)[self.usable])


def load_image_data(config: ImageConfig, channels: int) -> ImageSplits:
    decoder = ImageDecoder(config, channels)
    sources = [_open_all("data.path", config.path, decoder)]
    if config.eval_path:
        sources.append(_open_all("data.eval_path", config.eval_path, decoder))
    classes = np.unique(np.concatenate([source.catalog.labels.names for source in sources]))
    warnings = [*sources[0].warnings, *(f"In data.eval_path: {text}" for each in sources[1:] for text in each.warnings)]

    def capped(cap: int | None, dataset: ImageDataset) -> ImageDataset:
        if cap is None or cap >= len(dataset):
            return dataset
        return dataset.part(np.arange(cap) if config.sample == "first" else sample(len(dataset), cap))

    full = sources[0].dataset(decoder, classes)
    if config.eval_path:
        train, evaluation = full, capped(config.eval_max_examples, sources[1].dataset(decoder, classes))
    else:
        held = _held_out(full.catalog.groups.codes[full.indices], config)
        train, evaluation = full.part(~held), full.part(held)
        if config.eval_fraction and not evaluation:
            warnings.append("There are too few images or groups to hold any out, so none is evaluated.")
    train = capped(config.limit, capped(config.max_examples, train))

    bank, queries = capped(config.bank_max_examples, train.labelled()), evaluation.labelled()
    if len(np.unique(bank.labels)) < 2 or not queries:
        bank, queries = capped(0, bank), capped(0, queries)
        warnings.append("There is no k-NN or linear probe: they need two classes, and labelled images held out.")
    elif unseen := np.isin(queries.labels, bank.labels, invert=True).sum():
        warnings.append(f"{unseen:,} held-out image(s) are of a class that the k-NN bank lacks, and count as wrong.")

    groups = full.catalog.groups.codes
    summary = {
        "format": full.catalog.format,
        "examples": len(full),
        "labelled": len(full.labelled()),
        "classes": len(classes),
        "groups": len(np.unique(groups[groups != NONE])),
        "skipped": sum(len(source.catalog) - len(source.usable) for source in sources),
        "checked": all(source.checked for source in sources),
        "train_examples": len(train),
        "eval_examples": len(evaluation),
        "bank_examples": len(bank),
        "warnings": warnings,
    }
    chosen = [hashlib.sha256(part.indices.astype("<i8").data).hexdigest() for part in (train, evaluation)]
    contents = [source.catalog.digest() for source in sources]
    fingerprint = value_digest([contents, chosen, config.window, config.background])
    summary["inputs"] = fingerprint  # which covers the files' names, not what is read from them
    scored = capped(config.eval_loss_examples, evaluation)
    return ImageSplits(
        train,
        scored,
        fingerprint,
        summary,
        bank,
        queries,
        classes.tolist(),
        may_have_been_misread=partial(_may_have_been_misread, summary),
    )


def load_all_images(config: ImageConfig, channels: int) -> tuple[ImageDataset, list[str], list[str]]:
    """Those of `data.path`, with no split and no cap. Also the names of their classes, and any warnings."""
    source = _open_all("data.path", config.path, decoder := ImageDecoder(config, channels))
    classes = source.catalog.labels.names
    return source.dataset(decoder, classes), classes.tolist(), list(source.warnings)


def _open_all(key: str, paths: Paths | None, decoder: ImageDecoder) -> _CheckedCatalog:
    named = as_list(paths)
    if named and all(map(is_shard, named)):  # one set, with one check of its images
        named = [SHARD_SEPARATOR.join(named)]
    parts = [_open(key, path, decoder) for path in named] or [_open(key, None, decoder)]
    if len(parts) == 1:
        return parts[0]
    catalog = JoinedCatalog.of([part.catalog for part in parts])
    usable = np.concatenate([part.usable + start for part, start in zip(parts, catalog.starts, strict=False)])
    warnings = [warning for part in parts for warning in part.warnings]
    return _CheckedCatalog(catalog, usable, all(part.checked for part in parts), warnings)


def _open(key: str, path: str | None, decoder: ImageDecoder) -> _CheckedCatalog:
    config = decoder.config
    catalog = patterns() if path is None else _catalog(key, path, decoder)
    if not len(catalog):
        raise UserError(
            f"{key}={path} holds no image ({', '.join(SUFFIXES)}). For a manifest or an array, name the file itself. "
            + " ".join(catalog.warnings)
        )
    everything = np.arange(len(catalog))
    if not isinstance(catalog, EncodedCatalog):
        return _CheckedCatalog(catalog, everything, True, catalog.warnings)

    checks_all = config.check_up_to is None or len(catalog) <= config.check_up_to
    checked = sample(len(catalog), None if checks_all else min(_SAMPLE_CHECKED, config.check_up_to or 0)).tolist()
    broken, notes = check_files(catalog, checked, decoder)
    warnings = catalog.warnings + [
        NOTES[note].format(
            images=f"{len(found):,} of {len(checked):,} checked images (such as {catalog.name(found[0])})"
        )
        for note, found in notes.items()
    ]
    if not checks_all:
        return _CheckedCatalog(catalog, everything, False, warnings)
    named = "; ".join(list(broken.values())[:_MAX_PROBLEMS_SHOWN])
    if len(broken) == len(catalog):
        raise UserError(f"None of the images of {key}={path} can be used: {named}.")
    if broken and not config.skip_broken:
        raise UserError(f"{len(broken):,} image(s) of {key}={path} cannot be used: {named}. {SKIP_HINT}")
    skipped = [f"Skipped {len(broken):,} broken image(s): {named}."] if broken else []
    return _CheckedCatalog(catalog, np.delete(everything, list(broken)), True, warnings + skipped)


def _may_have_been_misread(summary: dict[str, Any], recorded: dict[str, Any], started: datetime | None) -> bool:
    """Version 0.1 skipped images with faulty metadata, and took more folders of splits for classes."""
    same_files = summary["examples"] + summary["skipped"] == recorded["examples"] + recorded["skipped"]
    return same_files and (summary["skipped"] < recorded["skipped"] or summary["classes"] < recorded["classes"])


def _catalog(key: str, path: str, decoder: ImageDecoder) -> ImageCatalog:
    config, location = decoder.config, expanded(path)
    name = location.name.lower().removesuffix(".gz")
    if location.is_file() and name.endswith((".csv", ".tsv", ".txt")):
        return read_manifest(location, config)
    if config.encoding and not config.eval_path:
        raise UserError(f"data.encoding applies to a manifest, which {path} is not. Drop it.")
    if location.is_file() and name.endswith(".npz"):
        return read_npz(location, decoder, for_eval=key == "data.eval_path")
    loose = None if is_shard(path) and not location.is_dir() else _without_fields(key, path, decoder)
    if loose is None or (not len(loose) and holds_shards(location)):
        return read_shards(key, path, config)
    if key == "data.path" and (roles := [role for role, column in vars(config.fields).items() if column]):
        raise UserError(
            f"data.fields.{roles[0]} applies to a manifest, shards or an NPZ file, which {path} is not. Drop it."
        )
    return loose


def _without_fields(key: str, path: str, decoder: ImageDecoder) -> ImageCatalog:
    config, location = decoder.config, expanded(path)
    if location.is_file():
        return read_idx(location, decoder)
    if location.is_dir():
        return read_folder(location, config.cache_root())
    if location.exists():
        raise UserError(f"{key}={path} is not a regular file. Data is read more than once, so save it to disk.")
    return read_glob(location)


def _held_out(groups: NDArray[np.int64], config: ImageConfig) -> NDArray[np.bool_]:
    """An image without a group is a group of its own."""
    order = np.argsort(groups, kind="stable")
    opens_group = (np.diff(groups[order], prepend=NONE) != 0) | (groups[order] == NONE)
    held = np.empty(len(groups), np.bool_)
    held[order] = held_out(opens_group, config.eval_fraction, config.eval_max_examples)
    return held
