"""Renders prompts and finds stop tokens, with the same template as training."""

from collections.abc import Iterable
from typing import Any

from harness.data.config import TextConfig
from harness.data.text.records import BrokenRecord, Chat, first_surrogate
from harness.data.text.template import ChatTemplate, start_of_text
from harness.errors import UserError


class ChatFormat:
    def __init__(self, config: TextConfig, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._template = ChatTemplate(config, tokenizer)

    def prompt(self, chat: Chat, location: str) -> list[int]:
        """The token ids that precede the next reply. `location` is the chat's file and line, for error messages."""
        try:
            text = self._template.prompt(chat)
        except BrokenRecord as problem:
            raise UserError(f"{location}: {problem}") from None
        return self._encode(text, location)

    def opening(self, text: str, location: str) -> list[int]:
        """The token ids of a plain text that is to be continued."""
        start = start_of_text(self.tokenizer)
        return self._encode(start + text.removeprefix(start), location)

    def _encode(self, text: str, location: str) -> list[int]:
        if first_surrogate(text) is not None:
            raise UserError(f"{location}: some bytes of the prompt are not text. Remove them.")
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def content(self, reply: list[int]) -> str:
        text = self.tokenizer.backend_tokenizer.decode(reply, skip_special_tokens=False)
        return self._template.content_of(text)

    def stop_tokens(self, model: Any) -> frozenset[int]:
        try:
            ends = self._template.ending.stop, self._template.call_ending.stop
        except BrokenRecord as problem:
            raise UserError(f"Cannot tell where a reply ends: {problem}") from None
        return stop_tokens(model, self.tokenizer, ends)


def stop_tokens(model: Any, tokenizer: Any, ends_of_turn: Iterable[str]) -> frozenset[int]:
    """The declared end tokens, and those of the template, which a base model may not declare."""
    declared, added = model.generation_config.eos_token_id, tokenizer.get_added_vocab()
    stops = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return frozenset(token for token in (*stops, *map(added.get, ends_of_turn)) if token is not None)
