"""Finds where the answers start in a pair of texts that each hold the prompt too, such as those of HH-RLHF."""

import re
from itertools import pairwise

from harness.data.text.messages import MAX_MESSAGES
from harness.data.text.records import Chat, Completion, Message, shared_length

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user", "question", "q", "instruction"), "user"),
    **dict.fromkeys(("assistant", "ai", "bot", "gpt", "answer", "a", "response"), "assistant"),
}
_SPEAKER = re.compile(rf"^(?:#+ ?)?({'|'.join(_ROLES)}):", re.IGNORECASE | re.MULTILINE)
_REPLY_HEADER = re.compile(
    r"<\|im_start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n|\[/INST\]"
    r"|(?<=\s)ASSISTANT:"
)


def split_pair(chosen: str, rejected: str) -> tuple[tuple[Completion, Completion], bool]:
    """Also says whether the prompt's end is only a guess: the last word that both texts share."""
    shared = chosen[: shared_length(chosen, rejected)]
    speakers = list(_SPEAKER.finditer(shared))
    if any(_ROLES[speaker[1].lower()] == "assistant" for speaker in speakers):
        while _ROLES[speakers[-1][1].lower()] != "assistant":
            speakers.pop()
    else:
        speakers = []
    starts = [match.end() for match in (*speakers[-1:], *_REPLY_HEADER.finditer(shared))]
    start = max(starts, default=_shared_words(shared))
    history = _messages(shared, speakers) if speakers and start == speakers[-1].end() else None

    def side(text: str) -> Completion:
        as_chat = history and Chat([*history, {"role": "assistant", "content": text[start:].strip()}])
        return Completion(text[:start], text[start:], as_chat or None)

    return (side(chosen), side(rejected)), not starts


def _messages(text: str, speakers: list[re.Match[str]]) -> list[Message] | None:
    """Those before the last speaker, if the text is a transcript in which user and assistant take turns."""
    messages = [
        {"role": _ROLES[speaker[1].lower()], "content": text[speaker.end() : following.start()].strip(), "weight": 0}
        for speaker, following in pairwise(speakers)
    ]
    roles = [message["role"] for message in messages if message["role"] != "system"]
    takes_turns = [*roles, "assistant"] == ["user", "assistant"] * (len(roles) // 2 + 1)
    return (
        messages if takes_turns and len(messages) < MAX_MESSAGES and not text[: speakers[0].start()].strip() else None
    )


def _shared_words(shared: str) -> int:
    """The length of a common prefix, cut back to a word boundary: 0 for "blue" and "black"."""
    if not any(character.isspace() for character in shared):
        return len(shared) if not shared.isascii() else 0  # a script that is written without spaces
    return len(shared.rstrip() if shared[-1].isspace() else "".join(shared.rsplit(maxsplit=1)[:-1]))
