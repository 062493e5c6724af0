"""Renders prompts and finds stop tokens, with the same code that renders chats for training."""

from typing import Any

from harness.data.config import TextConfig
from harness.data.text.chat import ChatTemplate, Rendered, render_without_template
from harness.data.text.encode import start_of_text
from harness.data.text.records import BrokenRecord, Chat, first_surrogate
from harness.errors import UserError

_PROBE = "lockstepreply"


class ChatFormat:
    def __init__(self, config: TextConfig, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        has_template = config.use_template and tokenizer.chat_template
        self._template = ChatTemplate(tokenizer, config.template_args) if has_template else None

    def sequences(self, chat: Chat) -> list[Rendered]:
        if self._template:
            return list(self._template.sequences(chat))
        return [render_without_template(chat, start_of_text(self.tokenizer), self.tokenizer.eos_token or "")]

    def prompt(self, chat: Chat, location: str) -> list[int]:
        """The token ids that precede the next reply. `location` is the chat's file and line, for error messages."""
        try:
            text, spans = self._with_probe(chat)
        except BrokenRecord as problem:
            raise UserError(f"{location}: {problem}") from None
        if first_surrogate(text) is not None:
            raise UserError(f"{location}: some bytes of the prompt are not text. Remove them.")
        return self.tokenizer.backend_tokenizer.encode(text[: spans[-1][0]], add_special_tokens=False).ids

    def content(self, reply: list[int]) -> str:
        text = self.tokenizer.backend_tokenizer.decode(reply, skip_special_tokens=False)
        return text if self._template else text.removeprefix(" ")  # render_without_template adds that space again

    def stop_tokens(self, model: Any) -> frozenset[int]:
        return stop_tokens(model, self.tokenizer, self._template.end_of_turn if self._template else "")

    def _with_probe(self, chat: Chat) -> Rendered:
        history = [{**message, "weight": 0} for message in chat.messages]  # so that only the probe is rendered
        return self.sequences(Chat([*history, {"role": "assistant", "content": _PROBE}], chat.tools))[-1]


def stop_tokens(model: Any, tokenizer: Any, end_of_turn: str = "") -> frozenset[int]:
    """The declared end tokens, and the first special token of `end_of_turn`, which a base model may not declare."""
    declared = model.generation_config.eos_token_id
    ending = tokenizer.backend_tokenizer.encode(end_of_turn, add_special_tokens=False).ids
    special = [token for token in ending if token in tokenizer.added_tokens_decoder]
    stops = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id, *special[:1]]
    return frozenset(token for token in stops if token is not None)
