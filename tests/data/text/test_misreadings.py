"""Records that are easy to misread: each is read rightly, or draws a warning that says what was done."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from harness.data.text.chat import Rendered
from harness.data.text.messages import read_messages, read_tools
from harness.data.text.records import BrokenRecord
from harness.data.text.tokens import Request, SpanTokenizer

USER = {"role": "user", "content": "q"}


def reply(content="a", **more):
    return {"role": "assistant", "content": content, **more}


def openai_pair(**given):
    return {"input": {"messages": [USER], **given}, "preferred_output": [reply()], "non_preferred_output": [reply("b")]}


def pair(start, chosen="good", rejected="bad", **more):
    return {"chosen": start + chosen, "rejected": start + rejected, **more}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            pair("\n\nHuman: Hi\n\nAssistant: ", "Yes\n\nHuman: More\n\nAssistant: Done"),
            "<user\nHi>\n<assistant\n«Yes>»\n<user\nMore>\n<assistant\n«Done>»\n",
        ),
        (pair("\n\nHuman: Hi\n\nAssistant: ", prompt="Hi"), "<user\nHi>\n<assistant\n«good>»\n"),
        (
            pair("\n\nHuman: FAQ\n\nAssistant: Question: Why?\nAnswer: "),
            "<user\nFAQ>\n<assistant\n«Question: Why?\nAnswer: good>»\n",
        ),
        (pair("Human: Pick\nA: x\nB: y\n\nAssistant: "), "<user\nPick\nA: x\nB: y>\n<assistant\n«good>»\n"),
        (
            {"messages": [USER, reply(), USER], "response": "b"},
            "<user\nq>\n<assistant\na>\n<user\nq>\n<assistant\n«b>»\n",
        ),
        (
            {"messages": [USER, reply(train="false"), USER, reply("b", cut_off="false")]},
            "<user\nq>\n<assistant\na>\n<user\nq>\n<assistant\n«b>»\n",
        ),
        ({"instruction": "12 or 7?", "question": "7", "output": "a"}, "<user\n12 or 7?\n\n7>\n<assistant\n«a>»\n"),
        (openai_pair(system="s"), "<system\ns>\n<user\nq>\n<assistant\n«a>»\n"),
        (openai_pair(system="") | {"system": "s"}, "<system\ns>\n<user\nq>\n<assistant\n«a>»\n"),
        ({"prompt": {"x": "q"}, "completion": {"x": "a"}}, "<user\nq>\n<assistant\n«a>»\n"),
    ],
)
def test_a_record_is_read_as_it_was_meant(load, marked, write, record, expected):
    assert marked(load(write([record])).train) == [expected]


@pytest.mark.parametrize(
    ("content", "name", "warning"),
    [
        ([pair("Say so. ", prompt="Say so.")], "a.jsonl", "both start with the prompt"),
        ([pair("[INST] q [/INST] ", "a [INST] r [/INST] b")], "a.jsonl", "further turns"),
        ("sentence\nfirst\n\nContent\nlast\n", "a.csv", "2 lines above a table's header"),
        ([{"messages": [USER, reply([{"text": "a", "score": 3}])]}], "a.jsonl", "'score (of a message)'"),
        ([{"messages": [USER | {"message": "x"}, reply()]}], "a.jsonl", "'message (of a message)'"),
        ([{"messages": [USER | {"thinking": "x"}, reply()]}], "a.jsonl", "'thinking (of a message)'"),
        ([openai_pair(notes="n")], "a.jsonl", "'input.notes' in 1 record"),
        ([{"messages": [USER, reply(reasoning_content="x", thinking="y")]}], "a.jsonl", "'thinking (of a message)'"),
        ([{"prompt": "q", "completion": "a", "label": label} for label in (0.0, 1.0)], "a.jsonl", "answer as bad"),
    ],
)
def test_what_is_uncertain_or_unread_is_named(load, write, content, name, warning):
    assert warning in " ".join(load(write(content, name)).summary["warnings"])


def test_reasoning_that_a_server_gives_under_two_names_is_all_read(load, write):
    record = {"messages": [USER, reply(reasoning_content="x", reasoning="x")]}
    assert load(write([record])).summary["unread_fields"] == {}


@pytest.mark.parametrize("role", ["system", "context", "tools"])
def test_an_optional_field_that_no_record_has_is_named(load, write, role):
    record, fields = {"prompt": "q", "completion": "a"}, {role: "extra"}
    (warning,) = load(write([record] * 2), fields=fields, eval_fraction=0).summary["warnings"]
    assert warning.startswith(f"data.fields.{role} has no effect: no record has a field 'extra'")
    some = write([record, record | {"extra": ""}], "some.jsonl")
    assert load(some, fields=fields, eval_fraction=0).summary["warnings"] == []


def test_two_stray_quotes_do_not_join_the_rows_between_them(load, write):
    assert len(load(write('prompt\tcompletion\n"open\ta\nq\tb\n5"\tc\n', "a.tsv")).train) == 3


def test_training_on_evaluation_data_is_named(load, write):
    train, test = write([{"text": "ab"}], "data/train.jsonl"), write([{"text": "cd"}], "data/testset.jsonl")
    assert "looks like a test" in load(train.parent).summary["warnings"][0]
    assert "it is in data.eval_path too" in load(test, eval_path=str(test)).summary["warnings"][0]


@pytest.mark.parametrize(
    "call", [{"name": "f", "kwargs": {"x": 1}}, {"function": {"name": "f"}, "arguments": {"x": 1}}]
)
def test_arguments_are_found_wherever_a_call_has_them(call):
    (message,) = read_messages([reply(tool_calls=[call])], "messages")
    assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (reply(tool_calls=[{"name": "f", "values": {"x": 1}}]), "a name and arguments"),
        (reply([{"text": "a"}, {"text": "b", "train": False}]), "a turn is trained whole"),
    ],
)
def test_a_message_that_would_be_trained_wrongly_is_refused(message, problem):
    with pytest.raises(BrokenRecord, match=problem):
        read_messages([message], "messages")


def test_anthropics_tool_definitions_keep_their_parameters():
    (tool,) = read_tools(json.dumps([{"name": "f", "input_schema": {"type": "object"}}]), "tools")
    assert tool["function"] == {"name": "f", "parameters": {"type": "object"}}


def test_a_prompt_that_ends_in_a_blank_line_has_the_tokens_that_a_server_gives_it():
    backend = Tokenizer(models.BPE({"q": 0, "a": 1, "Ċ": 2, "ĊĊ": 3}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    assert backend.encode("q\n\na").ids == [0, 2, 2, 1]
    tokenizer = SpanTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    (document,) = tokenizer.documents([Request(Rendered("q\n\na", [(3, 4)]), None)])
    assert (document.ids.tolist(), document.targets.tolist()) == ([0, 3, 1], [False, False, True])
