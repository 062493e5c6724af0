"""What is kept of one shard: where each image's bytes lie, and its key, label and group."""

import sys
from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from harness.data.images.catalog import Categorical, pack_strings
from harness.data.images.index import Index
from harness.errors import UserError

MAX_LABEL_CHARS = 256


@dataclass
class ShardIndex:
    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    sizes: "array[int]" = field(default_factory=lambda: array("q"))
    keys: bytearray = field(default_factory=bytearray)  # NUL-terminated
    labels: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    unused: set[str] = field(default_factory=set)  # fields or columns
    passed_over: Counter[str] = field(default_factory=Counter)  # by what they are
    damage: str = ""  # a sentence, if the images are only those before it
    is_unpacked: bool = False  # whether the offsets are those of a copy in the cache

    def add(self, key: bytes, offset: int, size: int, label: str, group: str) -> None:
        self.offsets.append(offset)
        self.sizes.append(size)
        self.keys += key + b"\0"
        self.labels.append(sys.intern(label))
        self.groups.append(sys.intern(group))

    def arrays(self) -> Index:
        labels, groups = Categorical.of(self.labels), Categorical.of(self.groups)
        return {
            "offsets": np.array(self.offsets, np.int64),
            "sizes": np.array(self.sizes, np.int64),
            "keys": np.frombuffer(self.keys, np.uint8),
            "labels": labels.codes,
            "labels_names": labels.names,
            "groups": groups.codes,
            "groups_names": groups.names,
            "unused": pack_strings(sorted(self.unused)),
            "passed_over": pack_strings(self.passed_over),
            "passed_over_counts": np.array(list(self.passed_over.values()), np.int64),
            "damage": pack_strings([self.damage] * bool(self.damage)),
            "is_unpacked": np.array(self.is_unpacked),
        }


def as_label(value: object, where: str) -> str:
    """A label or a group as text, which is empty if there is none: for null, NaN and -1."""
    if value is None or value != value:
        return ""
    text = (f"{value:.17g}" if isinstance(value, float) else str(value)).strip()
    if not isinstance(value, str | int | float) or len(text) > MAX_LABEL_CHARS:
        raise UserError(
            f"{where} is not one number or a text of up to {MAX_LABEL_CHARS} characters. "
            "Name another in data.fields.label or data.fields.group."
        )
    return "" if text == "-1" else text
