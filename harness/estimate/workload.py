"""A trainer and its largest micro-batches, from the config alone: random weights and made-up examples."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness.data.batch import Batch
from harness.data.config import TextConfig
from harness.data.examples import Document, Example, Splits, TextExample
from harness.data.images.config import ImageConfig, ImageFields
from harness.data.randomness import StepDraws
from harness.distributed.world import World
from harness.errors import UserError
from harness.losses.config import BuildContext
from harness.models.config import ModelConfig
from harness.models.safetensors_files import StoredTensor
from harness.models.source import ModelSource
from harness.models.structure import keep_only_text, max_positions
from harness.run.build import build_context
from harness.run.config import Config
from harness.run.plugins import PluginData

_MAX_EXAMPLES, _MAX_TOKENS = 2**14, 2**22  # that are made up, and so in a micro-batch
_SHORT_LENGTH = 32  # tokens; shorter examples would hold fewer targets in all


class RandomModelSource(ModelSource):
    """Reads only config.json, and a tokeniser only if the config changes it, since that may add tokens."""

    def __init__(self, settings: ModelConfig, device: torch.device) -> None:
        super().__init__(settings)
        self._device = device  # where a language model's weights are drawn; a CPU takes minutes for a large one

    @cached_property
    def tokenizer(self) -> Any:
        from harness.models.tiny import tiny_tokenizer

        return ModelSource(self.settings).tokenizer if self.settings.text_keys else tiny_tokenizer()

    @cached_property
    def stored_tensors(self) -> dict[str, StoredTensor]:
        return {}

    def causal_lm(self, dtype: torch.dtype, *, whole: bool = False) -> Any:
        config, trusted = copy.deepcopy(self.whole_config), self.settings.trust_remote_code
        with self._device:
            model = self.model_class.from_config(config, dtype=dtype, trust_remote_code=trusted)
        keep_only_text(model)
        return model

    def second_model(self, name: str, key: str | None) -> ModelSource:
        return RandomModelSource(ModelConfig(name, None, self.settings.trust_remote_code), self._device)

    def weights(self, kind: Any, dtype: torch.dtype, described: str, **options: Any) -> Any:
        return kind(self.from_pretrained(kind.config_class)).to(dtype)


@dataclass(frozen=True)
class RandomText:
    """Examples of one length, in which every token is a target and nothing is shared."""

    count: int
    length: int
    documents: int
    vocabulary: int

    @property
    def indices(self) -> np.ndarray:
        return np.arange(self.count)

    @property
    def lengths(self) -> np.ndarray:
        return np.full(self.count, self.length * self.documents)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, position: int) -> TextExample:
        ids = np.random.default_rng(position).integers(self.vocabulary, size=(self.documents, self.length))
        return TextExample(position, tuple(Document(each, np.ones(self.length, np.bool_)) for each in ids))

    def filler(self) -> TextExample:
        return TextExample.filler(self.documents)


@dataclass(frozen=True)
class Workload:
    context: BuildContext
    examples: int  # of the longest kind, in one rank's share of a step
    longest: Batch  # a micro-batch of those
    fullest: Batch  # the one with the most examples and tokens; a draft's memory grows with both

    @property
    def micro_batches(self) -> int:
        return -(-self.examples // len(self.longest.index))

    def largest_counts(self) -> dict[str, int]:
        one, other = ({"examples": len(batch.index), **batch.counts()} for batch in (self.longest, self.fullest))
        return {name: max(count, other[name]) for name, count in one.items()}

    @classmethod
    def of(cls, config: Config, world: World) -> "Workload":
        source, loader = RandomModelSource(config.model, world.device), config.loader
        collator = config.loss.build_collator(config.collator, source)
        splits = _splits(config, source)
        # The model is built whole, which fake tensors make free, and nothing is cached.
        context = replace(
            build_context(config, world, source, collator, splits, trains=False), shards=False, shard=None
        )
        data, longest_first = splits.train, np.argsort(-splits.train.lengths, kind="stable").tolist()

        def collated(examples: list[Example]) -> Batch:
            draws = StepDraws(config.seed, 0, training=True, indices=tuple(example.index for example in examples))
            return context.training.loader.collator.for_step(draws)(examples)

        tokens = loader.tokens and -(-loader.tokens // world.dp_size)
        count = -(-tokens // int(data.lengths.max())) if tokens else -(-(loader.batch_size or 1) // world.dp_size)
        offered = min(count, loader.micro_batch_size or count)
        longest = fullest = collated([data[position] for position in longest_first[:offered]])
        if len(longest.index) == len(data) < offered:
            raise UserError(
                f"A micro-batch of {offered:,} examples cannot be estimated, as only {len(data):,} are at hand. "
                "Lower loader.micro_batch_size."
            )
        if isinstance(data, RandomText) and (limit := getattr(collator, "max_tokens", None)):
            room = min(limit, tokens or limit) // data.documents
            most = min(room // _SHORT_LENGTH, room if tokens else count, loader.micro_batch_size or room)
            if most > len(longest.index):
                shorter = replace(data, length=min(data.length, room // most))
                fullest = collated([shorter[position] for position in range(most)])
        return cls(context, count, longest, fullest)


def _splits(config: Config, source: ModelSource) -> Splits[Any]:
    data = config.data
    if isinstance(data, PluginData):  # only its own code knows what its examples are like
        return config.load_data(ModelSource(config.model))
    if isinstance(data, ImageConfig):  # the crops' sizes do not depend on the images
        unset: dict[str, Any] = dict.fromkeys(("path", "eval_path", "limit", "max_examples", "encoding", "window"))
        return config.loss.load_data(replace(data, fields=ImageFields(None, None, None), **unset), source)
    limit = data.as_kind(TextConfig).max_length
    length = min(limit, max_positions(source.config) or limit)
    documents = 1 + config.loss.reads_pairs
    count = config.loader.batch_size or -(-(config.loader.tokens or 1) // (length * documents))
    train = RandomText(
        min(count, _MAX_EXAMPLES, _MAX_TOKENS // (length * documents) + 1),
        length,
        documents,
        source.config.vocab_size,
    )
    return Splits(train, replace(train, count=0), fingerprint="random", summary={})
