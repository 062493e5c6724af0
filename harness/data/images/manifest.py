"""A CSV table of image paths, with an optional label and an optional group."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.data.images.catalog import Categorical, FileCatalog, pack_strings
from harness.data.images.config import ImageConfig
from harness.data.images.index import Index, cached
from harness.data.images.shard_index import MAX_LABEL_CHARS
from harness.data.text.read_tables import read_csv
from harness.data.text.records import BrokenRecord, Record, as_user_errors
from harness.errors import UserError, listed
from harness.io.digests import file_digest
from harness.io.files import open_file, open_raw
from harness.io.paths import expanded
from harness.trace import progress

_TASK = "Reading the manifest"
COLUMNS = {  # in order of preference, without case, spaces or punctuation
    "image": ("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "image", "img"),
    "label": ("label", "class", "classname", "category", "target"),
    "group": ("group", "groupid"),
}
_NO_HEADER = (
    "Start the table with a row of column names: path, and optionally label and group. "
    "Or name yours with data.fields.image, data.fields.label and data.fields.group."
)
_MISSING = re.compile(r"NA|(?i:#?n/a|nan|null)|#[A-Z/0]+[!?]")  # missing values in R, pandas, SQL and Excel
_INTEGER_FLOAT = re.compile(r"(-?\d+)\.0+")  # pandas writes integers as floats in a column with missing values


def read_manifest(path: Path, config: ImageConfig) -> FileCatalog:
    root = config.cache_root()
    try:
        key = ["manifest", file_digest(path, root), config.encoding, vars(config.fields)]
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the file.") from error
    index = cached(root, key, lambda: _ManifestReader(path, config).index())
    return FileCatalog(
        format="manifest",
        root=path.absolute().parent,
        keys=index["paths"],
        labels=Categorical(index["labels"], index["classes"]),
        groups=Categorical(index["groups"], np.array([], np.str_)),
        warnings=index["warnings"].tolist(),
    )


class _ManifestReader:
    def __init__(self, path: Path, config: ImageConfig) -> None:
        self._path, self._config = path, config
        self._columns: dict[str, str] = {}  # from a key of data.fields to its column name
        self._header: list[str] = []

    def index(self) -> Index:
        cells: dict[str, list[str]] = {role: [] for role in COLUMNS}
        for line, row, *_ in self._records():
            for role, cell in zip(COLUMNS, self._cells(line, row), strict=True):
                cells[role].append(cell)
        paths, labels = cells["image"], self._categorical(cells["label"])
        return {
            "paths": pack_strings(paths),
            "labels": labels.codes,
            "classes": labels.names,
            "groups": _group_duplicates(paths, self._categorical(cells["group"]).codes),
            "warnings": np.array(list(self._warnings(paths, labels)), np.str_),
        }

    def _records(self) -> Iterator[Record]:
        with (
            as_user_errors(str(self._path)),
            open_raw(self._path) as raw,
            open_file(raw, encoding=self._config.encoding) as text,
        ):
            size = self._path.stat().st_size + 1
            for number, record in enumerate(read_csv(text, self._is_header, _NO_HEADER)):
                if number % 50_000 == 0:
                    progress(_TASK, raw.tell(), size)
                yield record
        progress(_TASK, size, size)

    def _is_header(self, cells: list[str]) -> bool:
        by_name, chosen = {column_key(cell): cell for cell in cells}, vars(self._config.fields)
        self._columns, self._header = {}, cells
        for role, usual in COLUMNS.items():
            names = [column_key(chosen[role])] if chosen[role] else usual
            if found := [by_name[name] for name in names if name in by_name]:
                self._columns[role] = found[0]
            elif role == "image":
                return False
            elif chosen[role]:
                raise UserError(f"{self._path} has no column data.fields.{role}={chosen[role]}. It has {cells}.")
        return True

    def _cells(self, line: int, row: dict[str, str] | BrokenRecord) -> tuple[str, str, str]:
        if isinstance(row, BrokenRecord):
            raise UserError(f"{self._path}, line {line}: {row}")
        path = row.get(self._columns["image"], "").strip().replace("\\", "/")
        label, group = (row.get(self._columns[key], "") if key in self._columns else "" for key in ("label", "group"))
        if not path or "\0" in path:
            raise UserError(f"{self._path}, line {line}: the row names no image. Give it a path, or remove it.")
        if max(len(label), len(group)) > MAX_LABEL_CHARS:
            raise UserError(
                f"{self._path}, line {line}: a label or group is over {MAX_LABEL_CHARS} characters. Shorten it."
            )
        path = os.fsdecode(path.encode())  # file names are UTF-8, whatever the locale says
        return str(expanded(path)) if path.startswith("~") else path, label, group

    def _categorical(self, cells: list[str]) -> Categorical:
        cleaned = {cell: _clean_cell(cell) for cell in set(cells)}
        return Categorical.of([cleaned[cell] for cell in cells])

    def _warnings(self, paths: list[str], labels: Categorical) -> Iterator[str]:
        if repeats := len(paths) - len(set(paths)):
            yield f"{repeats:,} row(s) repeat an earlier path. Such an image is used once for each row."
        if len({name.casefold() for name in labels.names}) < len(labels.names):
            yield "Some labels differ only in letter case, and count as different classes."
        unused = [cell.strip() for cell in self._header if cell.strip() and cell not in self._columns.values()]
        roles = [f"data.fields.{role}" for role in COLUMNS if role not in self._columns] or ["it in data.fields"]
        if unused:
            yield f"The columns {listed(unused)} are not used. To use one, set {' or '.join(roles)}."


def column_key(name: str) -> str:
    return re.sub(r"[\s_.#\ufeff-]", "", name).casefold()


def _clean_cell(cell: str) -> str:
    text = unicodedata.normalize("NFKC", " ".join(cell.split()))
    integer = _INTEGER_FLOAT.fullmatch(text)
    return "" if _MISSING.fullmatch(text) else integer[1] if integer else text


def _group_duplicates(paths: list[str], groups: np.ndarray) -> np.ndarray:
    """Put ungrouped rows that name the same file in one group, so that no image is both trained on and held out."""
    first_row: dict[str, int] = {}
    for row, path in enumerate(paths):
        first = first_row.setdefault(path, row)
        if first != row and groups[row] < 0:
            groups[row] = groups[first] = groups[first] if groups[first] >= 0 else len(paths) + first
    return groups
