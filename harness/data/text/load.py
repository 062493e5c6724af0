"""Loads and splits text data. Every rank calls `load_text_data` independently, without collectives."""

import hashlib
import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data.config import TextConfig
from harness.data.examples import FILLER_INDEX, Document, Splits, TextExample
from harness.data.randomness import held_out, sample
from harness.data.text.cache import cached_store, tokenization_digest
from harness.data.text.sources import Source, builtin_source, find_sources
from harness.data.text.store import Store
from harness.data.text.summary import counts, stats_warnings
from harness.errors import UserError
from harness.io.digests import value_digest


class TextDataset:
    """A subset of a store's examples."""

    def __init__(self, store: Store, indices: NDArray[np.int64]) -> None:
        self.store = store
        self.indices = indices
        self.lengths = store.lengths()[indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> TextExample:
        index = int(self.indices[position])
        return TextExample(index, self.store.documents(index))

    def filler(self) -> TextExample:
        document = Document(np.zeros(2, np.int64), np.zeros(2, np.bool_))
        return TextExample(FILLER_INDEX, (document,) * self.store.documents_per_example)


def load_text_data(config: TextConfig, tokenizer: Any, *, pairs: bool) -> Splits[TextExample]:
    warnings = _check_template_args(config, tokenizer)
    sources = _training_sources(config, pairs=pairs)
    store = cached_store(sources, config, tokenizer, pairs=pairs)
    warnings += stats_warnings(store.manifest.stats, sources, config)

    held = held_out(store.opens_group, 0 if config.eval_path else config.eval_fraction, config.eval_max_examples)
    train, evaluation = TextDataset(store, np.flatnonzero(~held)), TextDataset(store, np.flatnonzero(held))
    left_out = 0
    if config.eval_path:
        eval_sources = find_sources("data.eval_path", config.eval_path, config)
        eval_store = cached_store(eval_sources, config, tokenizer, pairs=pairs)
        evaluation = TextDataset(eval_store, sample(len(eval_store), config.eval_max_examples))
        about_eval = stats_warnings(eval_store.manifest.stats, eval_sources, config)
        warnings += [f"In data.eval_path: {sentence}" for sentence in about_eval]
        if left_out := len(eval_store) - len(evaluation):
            warnings.append(
                f"Evaluation uses a fixed sample of {len(evaluation):,} examples from data.eval_path and "
                f"leaves out {left_out:,}. Set data.eval_max_examples=null to use all."
            )
    elif config.eval_fraction and not evaluation:
        warnings.append("There is too little data to hold any out, so nothing is evaluated.")

    split = hashlib.sha256(evaluation.indices.astype("<i8").tobytes()).hexdigest()
    contents = [dataset.store.manifest.digests for dataset in (train, evaluation)]
    summary = {
        **counts(store),
        "files": len(sources),
        "train_examples": len(train),
        "eval_examples": len(evaluation),
        "eval_left_out": left_out,
        "template_args": config.template_args,
        "cache": str(store.folder),
        "warnings": warnings,
    }
    fingerprint = value_digest([contents, tokenization_digest(config, tokenizer, pairs=pairs), split])
    return Splits(train, evaluation, fingerprint, summary)


def _training_sources(config: TextConfig, *, pairs: bool) -> list[Source]:
    if config.path is not None:
        return find_sources("data.path", config.path, config)
    if pairs and config.builtin not in ("auto", "preferences"):
        raise UserError(f"This loss needs pairs, and data.builtin={config.builtin} has none. Use preferences.")
    automatic = "preferences" if pairs else "passages"
    return [builtin_source(automatic if config.builtin == "auto" else config.builtin)]


def _check_template_args(config: TextConfig, tokenizer: Any) -> list[str]:
    """An unused argument only warns, because a sweep over models may set one that only some templates use."""
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
    if taken := sorted(reserved.intersection(config.template_args)):
        raise UserError(f"data.template_args.{taken[0]} is not a template variable that can be set. Drop it.")
    return [
        f"data.template_args.{name} has no effect: the model's chat template does not use it."
        for name in config.template_args
        if name not in str(tokenizer.chat_template or "")
    ]
