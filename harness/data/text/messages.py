"""Normalises conversations, as OpenAI, Anthropic, ShareGPT and training tools write them, to what templates expect."""

import re
from typing import Any

from harness.data.text.records import BY_COLUMN, BrokenRecord, Message, as_text, parse_if_string, preview, wrong_type

MAX_MESSAGES = 1000  # each reply is rendered with all earlier turns, so the cost is quadratic
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
KNOWN_KEYS = frozenset(("role", "content", "tool_calls", "tool_call_id", "weight", "cut_off", *REASONING_KEYS))
OF_A_MESSAGE = " (of a message)"  # after a key, in the list of unread fields

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
# Other tools' names for `weight`, each with the value that switches a turn's loss off.
_SWITCHES = {
    **dict.fromkeys(("loss", "train", "training", "loss_weight", "loss_mask", "step_loss_mask"), 0),
    "masked": 1,
}
_FLAGS = {"true": 1, "yes": 1, "1": 1, "false": 0, "no": 0, "0": 0}
_OF_A_PART = ("type", "text", "value", "content")
_ARGUMENT_KEYS = ("arguments", "input", "parameters", "args", "kwargs")
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("reasoning", "thinking", "reasoning_text"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
    "tool_result": "result",
}
_STARTS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from)["']""")
_MAY_BE_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["']\w+["']\s*:""")


def is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def reasoning_field(message: Message) -> str:
    return next(filter(None, map(message.get, REASONING_KEYS)), "")


def holds_messages(value: Any) -> bool:
    """Whether a field holds messages, possibly as text, as in a table's cell. An answer may be other JSON."""
    if not isinstance(value, str):
        return isinstance(value, (list, dict))
    if not _MAY_BE_MESSAGES.match(value):
        return False
    try:
        turns = parse_if_string(value, "")
    except BrokenRecord:
        return bool(_STARTS_LIKE_MESSAGES.match(value))  # so that reading it names the fault
    return all(
        isinstance(turn, dict)
        and str(turn.get("role", turn.get("from"))).lower() in _ROLES
        and turn.keys() & {"content", "value", "tool_calls"}
        for turn in (turns if isinstance(turns, (list, tuple)) else [turns])
    )


def read_messages(value: Any, field: str) -> list[Message]:
    turns = parse_if_string(value, field)
    if isinstance(turns, dict):
        return _messages(turns, field)
    if not isinstance(turns, list):
        raise wrong_type(field, "a list of messages", turns)
    _check_count(turns, field)
    return [message for index, turn in enumerate(turns) for message in _messages(turn, f"{field}[{index}]")]


def read_history(value: Any, field: str) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs of texts or as messages."""
    exchanges = parse_if_string(value, field) if value else []
    if not (isinstance(exchanges, list) and all(isinstance(each, (list, tuple)) for each in exchanges)):
        return read_messages(exchanges, field)
    if any(len(exchange) != 2 for exchange in exchanges):
        raise wrong_type(field, "a list of [question, answer] pairs", exchanges)
    turns = [turn for exchange in exchanges for turn in zip(("user", "assistant"), exchange, strict=True)]
    _check_count(turns, field)
    return [{"role": role, "content": as_text(text, field)} for role, text in turns]


def read_tools(value: Any, field: str) -> list[dict[str, Any]] | None:
    tools = _objects(value, field, "a list of tool definitions") if value else []
    tools = [{"parameters" if key == "input_schema" else key: item for key, item in tool.items()} for tool in tools]
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _check_count(turns: list[Any], field: str) -> None:
    if len(turns) > MAX_MESSAGES:
        raise BrokenRecord(f"field {field!r} has more than the limit of {MAX_MESSAGES:,} messages. Split it.")


def _messages(turn: Any, field: str) -> list[Message]:
    """One message, after any tool results that its content holds."""
    if not isinstance(turn, dict):
        raise wrong_type(field, "a message with a role and content", turn, BY_COLUMN * isinstance(turn, str | list))
    lowercased = {str(key).strip().lower(): value for key, value in turn.items()}
    given = {key: value for key, value in lowercased.items() if value is not None}
    role_key = "from" if "from" in given else "role"
    content_key = "value" if "value" in given else "content"
    speaker = str(given.pop(role_key, None)).strip().lower()
    if speaker not in _ROLES:
        raise wrong_type(f"{field}.{role_key}", "system, user, assistant or tool", lowercased.get(role_key))
    if not lowercased.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise BrokenRecord(f"field {field!r} has no 'content', only {preview(list(turn))}. Add or rename it.")

    content = given.pop(content_key, "")
    calls_key = "function_call" if "function_call" in given else "tool_calls"
    calls = given.pop(calls_key, None)
    if speaker in ("function_call", "tool_call"):
        content, calls, calls_key = "", content, content_key
    message = {**(_options(given, field) if given else {}), "role": _ROLES[speaker], "content": ""}
    if calls:
        message["tool_calls"] = _calls(calls, f"{field}.{calls_key}")
    if not isinstance(content, list):
        return [message | {"content": as_text(content, f"{field}.{content_key}")}]
    results = _add_parts(message, content, f"{field}.{content_key}")
    return results if results and not message["content"] else [*results, message]


def _options(given: dict[str, Any], field: str) -> dict[str, Any]:
    """A message's further keys, with any switch for its loss turned into `weight`."""
    if given.get("weight", 1) not in (0, 1):
        raise wrong_type(f"{field}.weight", "0 or 1", given["weight"])
    for key, value in list(given.items()):
        if key in _SWITCHES and _flag(value) in (0, 1):
            del given[key]
            given |= {"weight": 0} if _flag(value) == _SWITCHES[key] else {}
        elif key == "cut_off":
            given[key] = bool(_flag(value))
        elif key in REASONING_KEYS:
            given[key] = as_text(value, f"{field}.{key}")
    return given


def _flag(value: Any) -> Any:
    """A switch as 0 or 1, also if it is written as text."""
    return _FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value


def _add_parts(message: Message, parts: list[Any], field: str) -> list[Message]:
    """Adds text, reasoning and calls to `message`. Returns the tool results, which are messages of their own."""
    results = []
    for index, part in enumerate(parts):
        name = f"{field}[{index}]"
        given = (
            {key: value for key, value in part.items() if value is not None}
            if isinstance(part, dict)
            else {"text": part}
        )
        kind = _PART_KINDS.get(str(given.get("type", "text")))
        value = next((given[key] for key in ("text", "value", given.get("type"), "content") if key in given), None)
        if kind is None:
            raise BrokenRecord(
                f"field {name!r} is of type {preview(given['type'])}; only text, reasoning and tool calls are read. "
                "Remove it."
            )
        if kind == "call":
            message.setdefault("tool_calls", []).extend(_calls(given if value is None else value, name))
            continue
        if isinstance(value, list):
            _add_parts(inner := {"content": ""}, value, name)
            value = inner["content"]
        text = as_text(value, f"{name}.text")
        if kind == "result":
            identifier = given.get("tool_use_id", given.get("tool_call_id"))
            results.append({"role": "tool", "content": text, **({"tool_call_id": identifier} if identifier else {})})
        else:
            key = "content" if kind == "text" else REASONING_KEYS[0]
            message[key] = message.get(key, "") + text
            others = _options({key: given[key] for key in given.keys() - {*_OF_A_PART, given.get("type")}}, name)
            if others.get("weight") == 0 and len(parts) > 1:
                raise BrokenRecord(
                    f"field {name!r} is switched off, but a turn is trained whole. Set the message's weight."
                )
            message.update(others | message)  # so that they are listed as unread
    return results


def _calls(value: Any, field: str) -> list[dict[str, Any]]:
    calls = []
    for call in _objects(value, field, "a list of tool calls"):
        function = call.get("function", call)
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise wrong_type(field, "a call with a name and arguments", call)
        given: Any = next(filter(None, map((call | function).get, _ARGUMENT_KEYS)), {})
        if not given and any(isinstance(item, dict) and item for item in function.values()):  # under another name
            raise wrong_type(field, "a call with a name and arguments", call)
        function = {"name": function["name"], "arguments": parse_if_string(given, f"{field}.arguments")}
        calls.append({**({"id": call["id"]} if call.get("id") else {}), "type": "function", "function": function})
    return calls


def _objects(value: Any, field: str, expected: str) -> list[dict[str, Any]]:
    value = parse_if_string(value, field)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise wrong_type(field, expected, value)
    return items
