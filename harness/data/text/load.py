"""Loads and splits text data. Every rank calls `load_text_data` independently, without collectives."""

import hashlib
import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data.config import SourceConfig, TextConfig
from harness.data.examples import ConcatDataset, Splits, TextExample
from harness.data.mixture import Mixture
from harness.data.randomness import held_out, sample
from harness.data.text.cache import InputDigests, cached_store, input_digests
from harness.data.text.sources import Listing, builtin_source, find_sources
from harness.data.text.store import DatasetStats, Store
from harness.data.text.summary import counts, listing_warnings, stats_warnings
from harness.data.text.template import ChatTemplate
from harness.data.text.version_0_1 import may_have_been_misread
from harness.errors import UserError
from harness.io.digests import value_digest


class TextDataset:
    """Some rows of a store. An example's index is its row plus `offset`."""

    def __init__(self, store: Store, rows: NDArray[np.int64], offset: int = 0) -> None:
        self.store, self.rows = store, rows
        self.indices = rows + offset
        self.lengths = store.lengths()[rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> TextExample:
        return TextExample(int(self.indices[position]), self.store.documents(int(self.rows[position])))

    def filler(self) -> TextExample:
        return TextExample.filler(self.store.documents_per_example)


@dataclass(frozen=True)
class _LoadedSource:
    listing: Listing
    store: Store
    inputs: InputDigests
    warnings: list[str]


def load_text_data(config: TextConfig, tokenizer: Any, *, pairs: bool) -> Splits[TextExample]:
    warnings = _check_template_args(config, tokenizer)
    load = partial(_load_source, tokenizer=tokenizer, pairs=pairs)
    named_sets = {f"data.eval_sets.{name}": source for name, source in config.eval_sets.items()}
    eval_path = {"data.eval_path": SourceConfig(config.eval_path)} if config.eval_path else {}
    for_eval = {key: load(key, config.of_source(source)) for key, source in (eval_path | named_sets).items()}
    taken = {file: key for key, source in for_eval.items() for file in source.listing.files}
    fraction = 0.0 if config.eval_path else config.eval_fraction
    wanted = {f"data.mix.{name}": config.of_source(source) for name, source in config.mix.items()}
    training = {
        key: load(key, _with_reserve(each, fraction), taken=taken)
        for key, each in (wanted or {"data.path": config}).items()
    }
    for key, source in (training | for_eval).items():
        warnings += [text if key == "data.path" else f"In {key}: {text}" for text in source.warnings]

    stores = [source.store for source in training.values()]
    held = [held_out(store.opens_group, fraction, config.eval_max_examples) for store in stores]
    offsets = np.cumsum([0, *map(len, stores)]).tolist()
    mixture = Mixture.of(config.mix, [int((~mask).sum()) for mask in held], offsets) if config.mix else None
    train = [
        TextDataset(stores[source], np.flatnonzero(~held[source]), offset)
        for source, offset in (mixture.copies() if mixture else [(0, 0)])
    ]
    held_parts = [TextDataset(*each) for each in zip(stores, map(np.flatnonzero, held), offsets, strict=False)]

    sets, offset = dict[str, TextDataset](), 0 if config.eval_path else offsets[-1]  # held-out indices are distinct
    for key, source in for_eval.items():
        sets[key] = TextDataset(source.store, sample(len(source.store), config.eval_max_examples), offset)
        offset += len(source.store)
        if left_out := len(source.store) - len(sets[key]):
            warnings.append(
                f"Evaluation uses a fixed sample of {len(sets[key]):,} examples from {key} and "
                f"leaves out {left_out:,}. Set data.eval_max_examples=null to use all."
            )
    evaluation = [sets["data.eval_path"]] if config.eval_path else held_parts
    if fraction and not any(evaluation):
        warnings.append("There is too little data to hold any out, so eval/loss is not measured.")

    stats, sources = (
        DatasetStats.total(store.manifest.stats for store in stores),
        [*training.values(), *for_eval.values()],
    )
    summary = {
        **counts(stats, np.concatenate([store.lengths() for store in stores])),
        "files": sum(len(source.listing.sources) for source in training.values()),
        "passed_over": {name: why for source in sources for name, why in source.listing.passed_over.items()},
        "train_examples": mixture.epoch_size if mixture else len(train[0]),
        "eval_examples": sum(map(len, evaluation)),
        "eval_left_out": len(for_eval["data.eval_path"].store) - len(evaluation[0]) if config.eval_path else 0,
        "eval_sets": {name: len(sets[f"data.eval_sets.{name}"]) for name in config.eval_sets},
        "sources": _source_rows(mixture, stores, held) if mixture else [],
        "template_args": config.template_args,
        "template_date": ChatTemplate(config, tokenizer).date,
        "cache": str(stores[0].folder.parent if mixture else stores[0].folder),
        "inputs": value_digest([source.inputs for source in sources]),
        "warnings": warnings,
    }
    identity: list[Any] = [
        [dataset.store.manifest.digests for dataset in (train[0], evaluation[0])],
        sources[0].inputs.tokenization,
        hashlib.sha256(np.concatenate([each.indices for each in evaluation]).astype("<i8").tobytes()).hexdigest(),
    ]
    if mixture or named_sets:  # appended, so that other data keeps the fingerprint that its runs recorded
        identity += [[source.store.manifest.digests for source in sources], mixture and mixture.per_epoch]
        identity += [[each.rows.tolist() for each in sets.values()]]
    return Splits(
        ConcatDataset.of(train),
        ConcatDataset.of(evaluation),
        value_digest(identity),
        summary,
        eval_sets={name: sets[f"data.eval_sets.{name}"] for name in config.eval_sets},
        mixture=mixture,
        may_have_been_misread=partial(
            may_have_been_misread, config, tokenizer, [each.listing for each in sources], summary
        ),
    )


def load_eval_data(config: TextConfig, tokenizer: Any, *, pairs: bool) -> Splits[TextExample]:
    """Holds nothing back for training: `path` and `eval_sets` are read as held-out data, and `train` is `eval`."""
    named = {
        "data.path": SourceConfig(config.path or []),
        **{f"data.eval_sets.{name}": each for name, each in config.eval_sets.items()},
    }
    sources = [_load_source(key, config.of_source(each), tokenizer, pairs=pairs) for key, each in named.items()]
    stores = [source.store for source in sources]
    offsets = np.cumsum([0, *map(len, stores)]).tolist()
    sets = [
        TextDataset(store, sample(len(store), config.eval_max_examples), offset)
        for store, offset in zip(stores, offsets, strict=False)
    ]
    summary = {
        **counts(stores[0].manifest.stats, stores[0].lengths()),
        "template_args": config.template_args,
        "warnings": [text for source in sources for text in source.warnings],
    }
    fingerprint = value_digest([[store.manifest.digests for store in stores], config.eval_max_examples])
    return Splits(sets[0], sets[0], fingerprint, summary, eval_sets=dict(zip(config.eval_sets, sets[1:], strict=True)))


def _load_source(
    key: str, config: TextConfig, tokenizer: Any, *, pairs: bool, taken: dict[Any, str] | None = None
) -> _LoadedSource:
    """`taken` is given for training data: the files that are evaluated on, each with the key that names it."""
    if config.path is not None:
        listing = find_sources(key, config.path, config, taken)
    elif pairs and config.builtin not in ("auto", "preferences"):
        raise UserError(f"This loss needs pairs, and data.builtin={config.builtin} has none. Use preferences.")
    else:
        automatic = "preferences" if pairs else "passages"
        listing = Listing([builtin_source(automatic if config.builtin == "auto" else config.builtin)])
    inputs = input_digests(listing.sources, config, tokenizer, pairs=pairs)
    store = cached_store(listing.sources, config, tokenizer, inputs, pairs=pairs)
    warnings = listing_warnings(listing, for_training=taken is not None)
    warnings += stats_warnings(store.manifest.stats, listing.sources, config, tokenizer)
    return _LoadedSource(listing, store, inputs, warnings)


def _with_reserve(config: TextConfig, fraction: float) -> TextConfig:
    """`data.limit` counts training records, so those that will be held out are read on top."""
    if not (config.limit and fraction):
        return config
    reserve = max(round(config.limit * fraction / (1 - fraction)), 1)
    return replace(config, limit=config.limit + min(reserve, config.eval_max_examples or reserve))


def _source_rows(mixture: Mixture, stores: list[Store], held: list[NDArray[np.bool_]]) -> list[dict[str, Any]]:
    """What each source gives to an epoch. With a fractional weight its targets are the mean over epochs."""
    means = [store.target_counts()[~mask].mean() for store, mask in zip(stores, held, strict=True)]
    targets = [round(mean * count) for mean, count in zip(means, mixture.per_epoch, strict=True)]
    return [
        {
            "name": mixture.names[source],
            "format": "+".join(sorted(store.manifest.stats.formats)),
            "weight": mixture.weights[source],
            "examples": mixture.per_epoch[source],
            "example_share": mixture.per_epoch[source] / mixture.epoch_size,
            "targets": targets[source],
            "target_share": targets[source] / sum(targets),
        }
        for source, store in enumerate(stores)
    ]


def _check_template_args(config: TextConfig, tokenizer: Any) -> list[str]:
    """An unused argument only warns, because a sweep over models may set one that only some templates use."""
    reserved = {"messages", "strftime_now", *inspect.signature(tokenizer.apply_chat_template).parameters}
    if taken := sorted(reserved.intersection(config.template_args)):
        raise UserError(f"data.template_args.{taken[0]} is not a template variable that can be set. Drop it.")
    return [
        f"data.template_args.{name} has no effect: the model's chat template does not use it."
        for name in config.template_args
        if name not in str(tokenizer.chat_template or "")
    ]
