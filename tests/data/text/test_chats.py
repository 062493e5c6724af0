"""Particular chats. test_chat_rule.py has the rule itself."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from harness.data.text.load import load_text_data
from harness.errors import UserError

HERE = Path(__file__).parent
THINKS = HERE.parent / "cases/cut-off-inside-reasoning/template.jinja"
OPENS = HERE / "templates/opens-reasoning-and-drops-old.jinja"
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Elm"}}}


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize("switch", [{"weight": 0}, {"loss": False}, {"train": False}, {"masked": True}])
def test_a_turn_can_be_switched_off(load, write, marked, switch):
    splits = load(write([{"messages": [user("P"), reply("R", **switch), user("Q"), reply("A")]}]))
    assert marked(splits.train) == ["<user\nP>\n<assistant\nR>\n<user\nQ>\n<assistant\n«A>»\n"]
    assert splits.summary["warnings"] == []


@pytest.mark.parametrize(
    ("template", "message", "target"),
    [
        (THINKS, reply("", reasoning_content="First", cut_off=True), "«<think>First»"),
        (THINKS, reply("Fi", reasoning_content="First", cut_off=True), "«<think>First</think>Fi»"),
        (OPENS, reply("", reasoning_content="First", cut_off=True), "<think>\n«First»"),
        (OPENS, reply("First", cut_off=True), "<think>\n«First»"),
        (OPENS, reply("First\n</think>\n\nFive."), "<think>\n«First\n</think>\n\nFive.>»"),
        (OPENS, reply("Five."), "<think>\n«\n</think>\n\nFive.>»"),
    ],
)
def test_reasoning_is_closed_once_and_only_if_the_model_closed_it(
    tokenizer, load, write, marked, template, message, target
):
    tokenizer.chat_template = template.read_text()
    (text,) = marked(load(write([{"messages": [user("Q"), message]}])).train)
    assert text.partition("assistant\n")[2].startswith(target)


def test_a_reply_that_the_template_empties_is_counted_and_not_trained(tokenizer, load, write, marked):
    tokenizer.chat_template = THINKS.read_text()
    call, result = reply("", tool_calls=[CALL], reasoning_content="Hm."), {"role": "tool", "content": "Noon"}
    splits = load(write([{"messages": [user("Q"), call, result, reply("A")]}]))
    assert marked(splits.train)[0].count("«") == 1
    assert splits.summary["untrained_replies"] == {"emptied": 1}
    assert splits.summary["left_out_by_template"]["tool calls"] == 1


def test_a_reply_that_the_template_fills_with_the_users_text_is_not_trained(tokenizer, load, write):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ messages[0].content + '!' if m.role == 'assistant' }}{{ m.content }}"
        "<|im_end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    with pytest.raises(UserError, match="puts other messages' text inside them"):
        load(write([{"messages": [user("Q"), reply("A")]}]))


def test_no_token_holds_both_the_prompts_end_and_the_replys_start(configure, write):
    letters = ["</s>", *"usera:nt \nQA"]
    vocabulary = {token: number for number, token in enumerate([*dict.fromkeys(letters), ":A"])}
    backend = Tokenizer(models.BPE(vocabulary, [(":", "A")]))
    backend.decoder = decoders.Fuse()
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    splits = load_text_data(configure(write([{"messages": [user("Q"), reply("A")]}])), tokenizer, pairs=False)
    (document,) = splits.train[0].documents
    assert tokenizer.convert_ids_to_tokens(document.ids[-3:].tolist()) == [":", "A", "</s>"]
    assert (document.targets[-3:].tolist(), splits.summary["warnings"]) == ([False, True, True], [])


def test_unread_fields_are_counted_unless_they_are_ignored(load, write):
    path = write(
        [{"messages": [user("Q"), reply("A", score=1)], "id": 1}, {"messages": [user("Q"), reply("A")], "id": 2}]
    )
    assert load(path).summary["unread_fields"] == {"id": 2, "score (of a message)": 1}
    assert load(path, ignore_fields=["id", "score"]).summary["warnings"] == []
