"""The state of a conversation while its assistant turns are generated."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.data.randomness import keyed_rng
from harness.data.text.samples import Chat
from harness.generation.chat import ChatFormat
from harness.generation.prompts import Prompt


@dataclass(frozen=True)
class Reply:
    message: dict[str, Any]
    cut_off: bool


@dataclass(frozen=True)
class LengthLimits:
    new_tokens: int  # of one reply
    length: int  # of a conversation


class Conversation:
    def __init__(self, prompt: Prompt, chat_format: ChatFormat, limits: LengthLimits) -> None:
        self.prompt, self._format, self._limits = prompt, chat_format, limits
        self.chat = Chat([], prompt.tools)
        self.replies: list[Reply] = []
        self.ids: list[int] = []  # the prompt of the next reply
        self.max_tokens = 0  # the token limit of the next reply; 0 once the conversation is over
        self._advance()

    @property
    def hit_length_limit(self) -> bool:
        """Whether it reached the length limit before all turns were answered."""
        return not self.max_tokens and len(self.chat.messages) < len(self.prompt.turns)

    def rng(self, seed: int) -> np.random.Generator:
        """For sampling the next reply. It does not depend on the batch or the server."""
        return keyed_rng(seed, "answer", self.prompt.index, len(self.replies))

    def add(self, reply: Reply) -> None:
        self.replies.append(reply)
        self.chat.messages.append({**reply.message, "cut_off": True} if reply.cut_off else reply.message)
        self._advance()

    def record(self) -> dict[str, Any]:
        return {"messages": self.chat.messages, **({"tools": self.chat.tools} if self.chat.tools else {})}

    def _advance(self) -> None:
        rest = self.prompt.turns[len(self.chat.messages) :]
        self.max_tokens = 0
        if not rest:
            return
        given = [message for message in rest[: rest.index(None)] if message]
        self.ids = self._format.prompt(Chat(self.chat.messages + given, self.chat.tools), self.prompt.place)
        self.max_tokens = max(0, min(self._limits.new_tokens, self._limits.length - len(self.ids)))
        if self.max_tokens:
            self.chat.messages.extend(given)
