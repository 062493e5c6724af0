"""Normalises OpenAI and ShareGPT conversations to the message format that chat templates expect."""

from typing import Any

from harness.data.text.records import BrokenRecord, Message, as_text, parse_if_string, preview, wrong_type

MAX_MESSAGES = 1000  # each reply is rendered with all earlier turns, so the cost is quadratic

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def read_messages(value: Any, field: str) -> list[Message]:
    turns = parse_if_string(value, field)
    if isinstance(turns, dict):
        return [_message(turns, field)]
    if not isinstance(turns, list):
        raise wrong_type(field, "a list of messages", turns)
    if len(turns) > MAX_MESSAGES:
        raise BrokenRecord(f"field {field!r} has more than the limit of {MAX_MESSAGES:,} messages. Split it.")
    return [_message(turn, f"{field}[{index}]") for index, turn in enumerate(turns)]


def read_tools(value: Any, field: str) -> list[dict[str, Any]] | None:
    tools = _objects(value, field, "a list of tool definitions") if value else []
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _message(turn: Any, field: str) -> Message:
    if not isinstance(turn, dict):
        raise wrong_type(field, "a message with a role and content", turn)
    lowercased = {key.strip().lower(): value for key, value in turn.items()}
    given = {key: value for key, value in lowercased.items() if value is not None}
    role_key = "from" if "from" in given else "role"
    content_key = "value" if "value" in given else "content"
    speaker = str(given.pop(role_key, None)).strip().lower()
    if speaker not in _ROLES:
        raise wrong_type(f"{field}.{role_key}", "system, user, assistant or tool", lowercased.get(role_key))
    if not lowercased.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise BrokenRecord(f"field {field!r} has no 'content', only {preview(list(turn))}. Add or rename it.")
    if given.get("weight", 1) not in (0, 1):
        raise wrong_type(f"{field}.weight", "0 or 1", given["weight"])

    content = given.pop(content_key, "")
    calls_key = "function_call" if "function_call" in given else "tool_calls"
    calls = given.pop(calls_key, None)
    if speaker == "function_call":
        content, calls, calls_key = "", content, content_key
    message = {**given, "role": _ROLES[speaker], "content": _content(content, f"{field}.{content_key}")}
    if calls:
        field = f"{field}.{calls_key}"
        message["tool_calls"] = [_call(call, field) for call in _objects(calls, field, "a list of tool calls")]
    return message


def _content(content: Any, field: str) -> str:
    if not isinstance(content, list):
        return as_text(content, field)
    return "".join(_part(part, f"{field}[{index}]") for index, part in enumerate(content))


def _part(part: Any, field: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, field)
    if part.get("type", "text") != "text":
        raise BrokenRecord(f"field {field!r} is of type {preview(part['type'])}; only text is read. Remove it.")
    return as_text(part.get("text", part.get("value")), f"{field}.text")


def _call(call: dict[str, Any], field: str) -> dict[str, Any]:
    function = call.get("function", call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise wrong_type(field, "a call with a name and arguments", call)
    arguments = parse_if_string(function.get("arguments") or {}, f"{field}.arguments")
    identifier = {"id": call["id"]} if call.get("id") else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _objects(value: Any, field: str, expected: str) -> list[dict[str, Any]]:
    value = parse_if_string(value, field)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise wrong_type(field, expected, value)
    return items
