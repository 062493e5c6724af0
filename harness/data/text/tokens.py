"""Tokenises rendered text, and turns spans of characters into a mask of tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from harness.data.examples import Document
from harness.data.text.chat import Rendered

# The tokeniser needs about 300 bytes for each character that it is given at once.
BATCH_CHARS = (1 << 20) + 1024
_PIECE_CHARS = 1 << 16  # of a text that is longer than a batch
_BEFORE_A_WORD = re.compile(r"(?<=\S) (?=\w)|(?<=\n)(?=\S)")


class Request(NamedTuple):
    rendered: Rendered
    enough: int | None  # tokens after which the rest is not needed


class SpanTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer

    def documents(self, requests: Iterable[Request]) -> Iterator[Document]:
        batch, chars = list[Request](), 0
        for request in requests:
            size = len(request.rendered.text)
            if chars + size > BATCH_CHARS:
                yield from self._batch(batch)
                batch, chars = [], 0
            if size > BATCH_CHARS:
                yield self._in_pieces(request.rendered, _word_boundaries(request.rendered.text), request.enough)
            else:
                batch.append(request)
                chars += size
        yield from self._batch(batch)

    def has_served_contexts(self, rendered: Rendered, document: Document) -> bool:
        """Whether the tokens before the first and the last reply are those of that prompt tokenised by itself."""
        for start in {rendered.spans[at][0] for at in (0, -1) if rendered.spans}:
            prompt = self._encode(rendered.text[:start]).ids if start < _PIECE_CHARS else []
            count = len(prompt)
            if 0 < count < len(document.ids) and not (
                document.ids[:count].tolist() == prompt and document.targets[count]
            ):
                return False
        return True

    def _batch(self, batch: list[Request]) -> Iterator[Document]:
        needs_offsets = any(request.rendered.spans for request in batch)
        encode = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
        encodings = encode([request.rendered.text for request in batch], add_special_tokens=False)
        for (rendered, enough), encoding in zip(batch, encodings, strict=True):
            document, straddled = _masked(rendered, encoding)
            if straddled:  # a server tokenises the prompt alone, so no token may hold the start of the reply too
                apart = self._in_pieces(rendered, straddled, None)
                if self._decode(apart) == self._decode(document):  # not so if the tokeniser adds a space to each text
                    document = apart
            if enough and len(document.ids) > enough:
                document = Document(document.ids[:enough].copy(), document.targets[:enough].copy())
            yield document

    def _in_pieces(self, rendered: Rendered, cuts: Iterable[int], enough: int | None) -> Document:
        pieces, count = list[Document](), 0
        for start, end in pairwise([0, *cuts, len(rendered.text)]):
            spans = rendered.spans and [(first - start, last - start) for first, last in rendered.spans]
            piece = Rendered(rendered.text[start:end], spans)
            pieces.append(_masked(piece, self._encode(piece.text))[0])
            count += len(pieces[-1].ids)
            if enough and count >= enough:
                break
        ids, targets = np.concatenate([each.ids for each in pieces]), np.concatenate([each.targets for each in pieces])
        return Document(ids[:enough], targets[:enough])

    def _encode(self, text: str) -> Any:
        return self._backend.encode(text, add_special_tokens=False)

    def _decode(self, document: Document) -> str:
        return self._backend.decode(document.ids.tolist(), skip_special_tokens=False)


def _masked(rendered: Rendered, encoding: Any) -> tuple[Document, list[int]]:
    """Also returns the starts that a reply affects. A token across one is a target if it adds only white space."""
    tokens, offsets = range(len(encoding)), encoding.token_to_chars  # listing all offsets would take longer
    targets, straddled = np.full(len(tokens), rendered.spans is None), []
    for start, end in rendered.spans or ():
        first = bisect_right(tokens, start, key=lambda token: offsets(token)[1])
        last = bisect_left(tokens, end, key=lambda token: offsets(token)[0])
        if first < last and offsets(first)[0] < start:
            straddled.append(start)
            first += not rendered.text[offsets(first)[0] : start].isspace()
        elif 0 < first < last and rendered.text[max(offsets(first - 1)[0] - 1, 0) : start].isspace():
            straddled.append(start)  # white space in several tokens may be one token at the end of a text
        targets[first:last] = start < end
    return Document(np.array(encoding.ids, np.uint32), targets), straddled


def _word_boundaries(text: str) -> Iterator[int]:
    """About one for every `_PIECE_CHARS`, where tokenisers start a new token anyway."""
    for start in range(_PIECE_CHARS, len(text), _PIECE_CHARS):
        boundary = _BEFORE_A_WORD.search(text, start, start + _PIECE_CHARS // 2)
        yield boundary.start() if boundary else start
