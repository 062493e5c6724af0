"""Finds where the answers start in a pair of texts that each hold the prompt too, such as those of HH-RLHF."""

import re

from harness.data.text.messages import MAX_MESSAGES
from harness.data.text.records import Chat, Completion, Message, Sample, shared_length

_CHAT_ASSISTANTS = ("assistant", "ai", "bot", "gpt")
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user", "question", "q", "instruction"), "user"),
    **dict.fromkeys((*_CHAT_ASSISTANTS, "answer", "a", "response"), "assistant"),
}
_SPEAKER = re.compile(rf"^(?:#+ ?)?({'|'.join(_ROLES)}):", re.IGNORECASE | re.MULTILINE)
_REPLY_HEADER = re.compile(
    r"<\|im_start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n|\[/INST\]"
    r"|(?<=\s)ASSISTANT:"
)


def is_transcript(text: str) -> bool:
    speakers = _speakers(text)
    opens_with_a_turn = bool(speakers) and not text[: speakers[0].start()].strip() and _role(speakers[0]) != "assistant"
    return opens_with_a_turn and any(speaker[1].lower() in _CHAT_ASSISTANTS for speaker in speakers)


def split_pair(chosen: str, rejected: str) -> tuple[tuple[Sample, Sample] | None, list[str]]:
    """The two sides, or None if they do not start alike; and notes on what is uncertain."""
    shared = chosen[: shared_length(chosen, rejected)]
    speakers = _speakers(shared)
    while speakers and _role(speakers[-1]) != "assistant":
        speakers.pop()
    starts = [match.end() for match in (*speakers[-1:], *_REPLY_HEADER.finditer(shared))]
    if not (start := max(starts, default=_shared_words(shared))):
        return None, []
    is_chat = bool(speakers) and start == speakers[-1].end() and _takes_turns(shared, speakers)
    labels, notes = {speaker[1].lower() for speaker in speakers}, {"prompt guessed"} if not starts else set()

    def side(text: str) -> Sample:
        later = [speaker for speaker in _SPEAKER.finditer(text, start) if speaker[1].lower() in labels]
        if not any(_role(speaker) != "assistant" for speaker in later):
            later = []
        if not is_chat or len(later) > MAX_MESSAGES:
            notes.update(["turns in an answer"] * bool(later or _REPLY_HEADER.search(text, start)))
            return Completion(text[:start], text[start:], None)
        messages = _messages(text, [*speakers, *later])
        chat = Chat([each | {"weight": 0} for each in messages[: len(speakers) - 1]] + messages[len(speakers) - 1 :])
        return chat if later else Completion(text[:start], text[start:], chat)

    return (side(chosen), side(rejected)), sorted(notes)


def _role(speaker: re.Match[str]) -> str:
    return _ROLES[speaker[1].lower()]


def _speakers(text: str) -> list[re.Match[str]]:
    """Where an "Assistant:" speaks, a line that starts with "A:" or "Question:" is part of a message."""
    speakers = list(_SPEAKER.finditer(text))
    if not any(speaker[1].lower() in _CHAT_ASSISTANTS for speaker in speakers):
        return speakers
    user = next((speaker[1].lower() for speaker in speakers if _role(speaker) == "user"), None)
    return [speaker for speaker in speakers if speaker[1].lower() in ("system", user, *_CHAT_ASSISTANTS)]


def _takes_turns(text: str, speakers: list[re.Match[str]]) -> bool:
    roles = [role for role in map(_role, speakers) if role != "system"]
    is_all_turns = len(speakers) <= MAX_MESSAGES and not text[: speakers[0].start()].strip()
    return is_all_turns and roles == ["user", "assistant"] * (len(roles) // 2)


def _messages(text: str, speakers: list[re.Match[str]]) -> list[Message]:
    ends = [*(speaker.start() for speaker in speakers[1:]), len(text)]
    return [
        {"role": _role(speaker), "content": text[speaker.end() : end].strip()}
        for speaker, end in zip(speakers, ends, strict=True)
    ]


def _shared_words(shared: str) -> int:
    """The length of a common prefix, cut back to a word boundary: 0 for "blue" and "black"."""
    if not any(character.isspace() for character in shared):
        return len(shared) if not shared.isascii() else 0  # a script that is written without spaces
    return len(shared.rstrip() if shared[-1].isspace() else "".join(shared.rsplit(maxsplit=1)[:-1]))
