"""A tokeniser or chat template other than the model's own, and the embedding rows of tokens that are new to it."""

import copy
import json
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken
from torch import Tensor

from harness.errors import UserError
from harness.io.files import READ_ERRORS, open_file


def read_template(path: Path) -> str:
    """From a Jinja file, or from JSON with the key `chat_template`. Compiling it runs nothing."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        with open_file(path) as file:
            file.reconfigure(errors="strict")
            text = file.read()
        text = json.loads(text)["chat_template"] if path.suffix == ".json" else text
        if "messages" not in text:
            raise ValueError("it does not use `messages`")
        render_jinja_template([], chat_template=text)
    except TemplateSyntaxError as error:
        raise UserError(f"model.chat_template={path}, line {error.lineno}: {error.message} Fix the template.") from None
    except (*READ_ERRORS, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"model.chat_template={path} is no chat template ({error}). Name a Jinja file in UTF-8."
        ) from None
    return text


def tokens_of_template(tokenizer: Any) -> list[str]:
    """The added tokens that a tokeniser's chat template spells out."""
    return [token for token in tokenizer.get_added_vocab() if token.strip() and token in str(tokenizer.chat_template)]


def add_tokens(tokenizer: Any, tokens: Iterable[str]) -> None:
    """They are not special, so that a server leaves one such as <think> in the text."""
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])


@dataclass(frozen=True)
class NewRows:
    """Each new token starts as the mean of the tokens that the model's own tokeniser splits its text into."""

    pieces: dict[int, list[int]]  # by the new token's id; empty for the mean of all rows
    size: int  # of the vocabulary

    @classmethod
    def between(cls, own: Any | None, used: Any, rows: int) -> "NewRows":
        """`own` is None for a model that comes with no tokeniser. Its `rows` are then taken to fit `used`."""
        known = own.get_vocab() if own else {token: id_ for token, id_ in used.get_vocab().items() if id_ < rows}
        pieces = {}
        for token, id_ in used.get_vocab().items():
            if known.get(token) == id_ and id_ < rows:
                continue
            parts = list[int]()
            if own is not None:
                parts = [known[token]] if token in known else own.encode(used.decode([id_]), add_special_tokens=False)
            pieces[id_] = [part for part in parts if part < rows]
        return cls(pieces, max(rows, max(pieces, default=0) + 1))

    def applied(self, weight: Tensor, rows: slice = slice(None), dtype: torch.dtype | None = None) -> Tensor:
        """These `rows` of an embedding or output matrix, given the pretrained one."""
        start, stop, _ = rows.indices(self.size)
        result = weight.new_zeros(max(stop - start, 0), *weight.shape[1:], dtype=dtype)
        result[: len(weight[start:stop])] = weight[start:stop]
        mean = cache(lambda: weight.mean(0, dtype=torch.float32))
        for id_, parts in self.pieces.items():
            if start <= id_ < stop:
                result[id_ - start] = weight[parts].float().mean(0) if parts else mean()
        return result

    @torch.no_grad()
    def apply_to(self, model: Any) -> None:
        def by_token() -> list[Tensor]:
            """With the output layer's bias, if it has one."""
            return [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]

        values = [self.applied(weight) for weight in by_token()]
        with torch.random.fork_rng(devices=[]):  # resizing draws values, which are then overwritten
            model.resize_token_embeddings(self.size, mean_resizing=False)
        for weight, value in zip(by_token(), values, strict=True):
            weight.copy_(value)


def with_defaults(tokenizer: Any, variables: dict[str, Any]) -> Any:
    """A copy whose chat template takes these values where a request gives none."""
    lines = (f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n" for name, value in variables.items())
    result, template, prefix = copy.deepcopy(tokenizer), tokenizer.chat_template, "".join(lines)
    if template and prefix:
        named = isinstance(template, dict)
        result.chat_template = {name: prefix + text for name, text in template.items()} if named else prefix + template
    return result


def declare_stop_tokens(model: Any, tokenizer: Any, stop_tokens: Iterable[str], reassigned: Container[int]) -> None:
    """Servers stop at the ids in generation_config.json, or without that file at those in config.json.

    Ids that are `reassigned` mean another token than they did in the pretrained model.
    """
    vocabulary, generation = tokenizer.get_vocab(), model.generation_config
    trained = [vocabulary[token] for token in (*stop_tokens, tokenizer.eos_token) if token in vocabulary]
    declared = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    stops = list(dict.fromkeys([*trained, *(each for each in declared if each is not None and each not in reassigned)]))
    for config in (generation, model.config):
        if stops and set(stops) != set(declared):
            config.eos_token_id = stops
        for key in ("bos_token_id", "pad_token_id"):
            if getattr(config, key, None) in reassigned:
                setattr(config, key, getattr(tokenizer, key))
    # Unless it counts as unmodified, saving refuses what the model came with: a temperature without `do_sample`.
    generation._original_object_hash = hash(generation)
