"""Images in shards: WebDataset's tar files, Parquet and Arrow. Each file is indexed once, and then read by offset."""

import glob
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.data.images.catalog import Categorical, ShardCatalog, unpack_strings
from harness.data.images.config import ImageConfig, is_shard, shard_patterns
from harness.data.images.folders import splits_in
from harness.data.images.index import Index, cached
from harness.data.images.tables import index_table
from harness.data.images.webdataset import index_tar
from harness.errors import UserError, listed, plural
from harness.io.digests import value_digest
from harness.io.paths import find_files
from harness.trace import progress


def holds_shards(location: Path) -> bool:
    """Of a folder or a glob."""
    pattern = f"{glob.escape(str(location))}/**" if location.is_dir() else str(location)
    return any(map(is_shard, glob.iglob(pattern, recursive=True)))  # noqa: PTH207


def read_shards(key: str, path: str, config: ImageConfig) -> ShardCatalog:
    files, others = _find(key, path)
    if key == "data.eval_path":  # groups only decide what is held out
        config = replace(config, fields=replace(config.fields, group=None))
    indexes, holders = [], []
    for done, file in enumerate(files, start=1):
        index, holder = _index(file, config)
        if not config.skip_broken and (damage := unpack_strings(index["damage"])):
            raise UserError(f"{damage[0]}. Copy it again, or set data.skip_broken=true to use what comes before that.")
        indexes.append(index)
        holders.append(holder)
        progress("Indexing shards", done, len(files))

    def joined(name: str) -> np.ndarray:
        return np.concatenate([index.pop(name) for index in indexes])

    def categorical(name: str) -> Categorical:
        return Categorical.joined([Categorical(index.pop(name), index[f"{name}_names"]) for index in indexes])

    catalog = ShardCatalog(
        format="+".join(sorted({file.suffix.lower()[1:].replace("tar", "webdataset") for file in files})),
        starts=np.cumsum([0, *(len(index["sizes"]) for index in indexes)]),
        labels=categorical("labels"),
        groups=categorical("groups"),
        warnings=list(_warnings(indexes, others)),
        shards=files,
        holders=holders,
        offsets=joined("offsets"),
        sizes=joined("sizes"),
        keys=joined("keys"),
    )
    for role, given in (("label", catalog.labels), ("group", catalog.groups)):
        if key == "data.path" and (name := getattr(config.fields, role)) and len(catalog) and not len(given.names):
            raise UserError(f"No image of {key}={path} has a value for data.fields.{role}={name}. Check the name.")
    return catalog


def _find(key: str, path: str) -> tuple[list[Path], list[Path]]:
    """The shards, and the other files of a folder."""
    files, others = dict[Path, None](), list[Path]()
    for pattern in shard_patterns(path):
        found, _ = find_files(key, pattern, any_suffix=True)
        shards = [file for file in found if is_shard(file.name)]
        others += sorted(set(found) - set(shards))
        if len(splits := splits_in(shards)) > 1:
            example = next(file for file in shards if "train" in str(file) or file is shards[-1])
            raise UserError(
                f"{key}={pattern} holds the splits {listed(splits)}, which would all be read as one. Name the files of "
                f"one split, such as {example}, with a glob or as a folder; and those of another in data.eval_path."
            )
        files |= dict.fromkeys(file.absolute() for file in shards)
    if packed := [file for file in files if file.suffix.lower() not in (".tar", ".parquet", ".arrow", ".feather")]:
        raise UserError(
            f"{packed[0]} is compressed, so its images cannot be read by offset. Unpack it to a plain .tar."
        )
    return list(files), others


def _index(file: Path, config: ImageConfig) -> tuple[Index, Path]:
    """With the file that its offsets are in."""
    status, root = file.stat(), config.cache_root()
    key = ["shard", str(file.resolve()), status.st_size, status.st_mtime_ns, config.fields.image]
    copy = root / "images" / f"{value_digest(key)[:32]}.bin"

    def build() -> Index:
        is_tar = file.suffix.lower() == ".tar"
        return (index_tar(file, config.fields) if is_tar else index_table(file, config.fields, copy)).arrays()

    index = cached(root, [key, vars(config.fields)], build, lambda index: not index["is_unpacked"] or copy.exists())
    return index, copy if index["is_unpacked"] else file


def _warnings(indexes: list[Index], others: list[Path]) -> Iterator[str]:
    passed_over = Counter[str]()
    for index in indexes:
        yield from (f"{damage}. Only what comes before that is used." for damage in unpack_strings(index["damage"]))
        passed_over += Counter(
            dict(zip(unpack_strings(index["passed_over"]), index["passed_over_counts"].tolist(), strict=True))
        )
    yield from (f"Passed over in the shards: {count:,} x {kind}." for kind, count in passed_over.items())
    if others:
        yield f"Passed over {plural(len(others), 'file')}, not named as shards: {listed(map(str, others))}."
    if unused := sorted({name for index in indexes for name in unpack_strings(index["unused"])}):
        yield f"The fields {listed(unused)} are not used. To use one, set data.fields.label or data.fields.group."
