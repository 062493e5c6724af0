import json

import pytest

from harness.data.text.sources import find_sources
from harness.errors import UserError
from harness.generation.prompts import PromptReader
from harness.run.spec import load_config

USER, REPLY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}


def read(path, content, *overrides):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    data = load_config(["model=tiny", f"data.path='{path}'", *overrides]).data
    return [prompt.turns for prompt in PromptReader(find_sources("data.path", data.path, data).sources, data)]


@pytest.mark.parametrize(
    ("name", "content", "overrides"),
    [
        ("a.jsonl", {"messages": [USER, REPLY]}, []),
        ("a.jsonl", {"messages": [USER]}, []),
        ("a.jsonl", {"messages": [USER, REPLY], "input_ids": [1, 2]}, []),
        ("a.json", [{"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "No."}]}], []),
        ("a.jsonl", {"question": "Why?", "answer": "No."}, []),
        ("a.jsonl", {"instruction": "Why?", "input": ""}, []),
        ("a.jsonl", {"prompt": "Why?"}, []),
        ("a.jsonl", {"prompt": [USER]}, []),
        ("a.jsonl", {"prompt": "Why?", "chosen": "Yes.", "rejected": "No."}, []),
        ("a.jsonl", {"text": "Why?"}, []),
        ("a.jsonl", {"ask": "Why?"}, ["data.fields.prompt=ask"]),
        ("a.csv", "question,answer\nWhy?,No.\n", []),
        ("a.csv", "id,Question\n1,Why?\n", []),
        ("a.csv", "ask\nWhy?\n", ["data.fields.prompt=ask"]),
        ("a.txt", "\nWhy?\r\n\n", []),
    ],
)
def test_every_format_gives_its_prompt(tmp_path, name, content, overrides):
    assert read(tmp_path / name, content, *overrides) == [[USER, None]]


def test_a_text_file_has_one_prompt_per_line(tmp_path):
    assert [turns[0]["content"] for turns in read(tmp_path / "a.txt", "One\nTwo\n\nThree")] == ["One", "Two", "Three"]


def test_a_greeting_and_an_answered_tool_call_stay_as_context(tmp_path):
    call = {**REPLY, "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
    result = {"role": "tool", "content": "7"}
    (turns,) = read(tmp_path / "a.jsonl", {"messages": [REPLY, USER, call, result, REPLY, USER]})
    assert turns == [{**REPLY, "weight": 0}, USER, {**call, "weight": 0}, result, None, USER, None]


@pytest.mark.parametrize(
    ("record", "words"),
    [({"ask": "Why?"}, "data.fields.prompt"), ({"input_ids": [1, 2]}, "token ids"), ({"prompt": " "}, "no user")],
)
def test_a_record_without_a_prompt_is_named_or_skipped(tmp_path, record, words):
    content = f'{{"prompt": "Why?"}}\n{json.dumps(record)}\n'
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{words}"):
        read(tmp_path / "a.jsonl", content)
    assert read(tmp_path / "a.jsonl", content, "data.skip_broken=true") == [[USER, None]]
