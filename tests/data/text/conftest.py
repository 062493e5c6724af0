import json
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from harness.config.check import check
from harness.config.compose import Composer
from harness.data.config import TextConfig
from harness.data.text.load import load_text_data
from harness.models.tiny import tiny_tokenizer

DEFAULTS = Composer().compose(["loss=sft"])["data"]


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def configure(tmp_path):
    """The shipped defaults, with a private cache and nothing held out."""

    def configure(path=None, **settings):
        ours = {
            "path": str(path) if isinstance(path, Path) else path,
            "cache_dir": str(tmp_path / "cache"),
            "eval_fraction": 0,
        }
        return check(TextConfig, OmegaConf.to_container(OmegaConf.merge(DEFAULTS, ours, settings)))

    return configure


@pytest.fixture
def write(tmp_path):
    """Saves bytes, text, or a list of records as JSON lines."""

    def write(content, name="data.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(configure, tokenizer):
    def load(path=None, *, pairs=False, **settings):
        return load_text_data(configure(path, **settings), tokenizer, pairs=pairs)

    return load


@pytest.fixture
def marked(tokenizer):
    """Each document as text, with «targets» marked, and < and > for the tokens around a turn."""

    def one(document):
        text = ""
        for start, end in zip(edges := _edges(document.targets), edges[1:], strict=False):
            stretch = tokenizer.decode(document.ids[start:end])
            text += f"«{stretch}»" if document.targets[start] else stretch
        return text.replace("<|im_start|>", "<").replace("<|im_end|>", ">")

    return lambda dataset: [one(document) for example in dataset for document in example.documents]


def _edges(targets):
    return [0, *(at for at in range(1, len(targets)) if targets[at] != targets[at - 1]), len(targets)]
