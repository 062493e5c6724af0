"""Record formats, masks and the rule for length."""

import pytest
from tokenizers.processors import TemplateProcessing

from harness.errors import UserError


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def said(speaker, value):
    return {"from": speaker, "value": value}


ANSWERED = "<user\nQ>\n<assistant\n«A>»\n"
CALLED = '<user\nQ>\n<assistant\n«{"name": "f", "arguments": {"x": 1}}>»\n<tool\n2>\n<assistant\n«A>»\n'
CALL = {"name": "f", "arguments": '{"x":1}'}
SINGLES = [
    ({"text": "Doc"}, "text", "«Doc>»"),
    ({"messages": [user("Q"), reply("A"), user("unanswered")]}, "messages", ANSWERED),
    ({"messages": [user([{"type": "text", "text": "Q"}]), reply([{"value": "A"}])]}, "messages", ANSWERED),
    ({"messages": [user("A"), reply("A")]}, "messages", "<user\nA>\n<assistant\n«A>»\n"),
    ({"messages": [reply("Hi"), user("Q"), reply("A")]}, "messages", "<assistant\n«Hi>»\n" + ANSWERED),
    ({"messages": [reply("Hi", weight=0), user("Q"), reply("A")]}, "messages", "<assistant\nHi>\n" + ANSWERED),
    (
        {"messages": [user("Q"), reply(None, tool_calls=[{"function": CALL}]), said("tool", "2"), reply("A")]},
        "messages",
        CALLED,
    ),
    ({"messages": [user("Q"), reply(None, function_call=CALL), said("function", 2), reply("A")]}, "messages", CALLED),
    (
        {
            "conversations": [
                said("human", "Q"),
                said("function_call", '{"name": "f", "arguments": {"x": 1}}'),
                said("observation", "2"),
                said("gpt", "A"),
            ]
        },
        "sharegpt",
        CALLED,
    ),
    ({"system": "S", "conversations": [said("human", "Q"), said("gpt", "A")]}, "sharegpt", "<system\nS>\n" + ANSWERED),
    ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, "alpaca", ANSWERED),
    ({"instruction": "Q", "context": "C", "response": "A"}, "alpaca", ANSWERED.replace("Q", "Q\n\nC")),
    ({"prompt": [user("Q")], "completion": [reply("A")]}, "prompt_completion", ANSWERED),
    ({"input": "Q", "output": "A"}, "prompt_completion", ANSWERED),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference", ANSWERED),
    ({"instruction": "Q", "output": "A", "chosen": "C", "rejected": "B"}, "preference", ANSWERED),
]
PAIRS = [
    {"prompt": "Q", "chosen": "A", "rejected": "B"},
    {"instruction": "Q", "input": "", "output": "C", "chosen": "A", "rejected": "B"},
    {"prompt": [user("Q")], "chosen": [reply("A")], "rejected": [reply("B")]},
    {"chosen": [user("Q"), reply("A")], "rejected": [user("Q"), reply("B")]},
    {"prompt": "Q", "chosen": [user("Q"), reply("A")], "rejected": [user("Q"), reply("B")]},
    {"conversations": [said("human", "Q")], "chosen": said("gpt", "A"), "rejected": said("gpt", "B")},
    {"input": {"messages": [user("Q")]}, "preferred_output": [reply("A")], "non_preferred_output": [reply("B")]},
]
TWO_REPLIES = [user("P"), reply("R"), user("Q"), reply("A")]


@pytest.mark.parametrize(("record", "name", "expected"), SINGLES)
def test_each_format_is_recognised_and_masked(record, name, expected, load, write, marked):
    splits = load(write([record]))
    assert marked(splits.train) == [expected]
    assert splits.summary["format"] == name


@pytest.mark.parametrize("record", PAIRS)
def test_each_preference_format_gives_the_same_pair(record, load, write, marked):
    train = load(write([record]), pairs=True).train
    assert marked(train) == [ANSWERED, ANSWERED.replace("A", "B")]
    assert train.lengths.tolist() == [sum(len(document.ids) for document in train[0].documents)]


def test_earlier_replies_in_a_pair_are_prompt(load, write, marked):
    record = {"chosen": TWO_REPLIES, "rejected": [*TWO_REPLIES[:3], reply("B")]}
    assert marked(load(write([record]), pairs=True).train)[0] == "<user\nP>\n<assistant\nR>\n" + ANSWERED


def test_an_implicit_text_prompt_ends_between_words(load, write, marked):
    record = {"chosen": "It is blue", "rejected": "It is black"}
    assert marked(load(write([record]), pairs=True).train) == ["It is« blue>»", "It is« black>»"]


def test_pairs_are_required_for_a_preference_loss(load, write):
    with pytest.raises(UserError, match=r"line 1: this loss needs preference pairs.*alpaca"):
        load(write([{"instruction": "Q", "output": "A"}]), pairs=True)


def test_named_fields_win_over_detection(load, write, marked):
    path = write([{"ask": "Q", "say": "A", "text": "T"}])
    assert marked(load(path, fields={"prompt": "ask", "completion": "say"}).train) == [ANSWERED]
    with pytest.raises(UserError, match=r"'aks' \(data.fields.prompt\).*Did you mean 'ask'"):
        load(path, fields={"prompt": "aks", "completion": "say"})


def test_given_masks_are_kept(load, write):
    records = [
        {"input_ids": [5, 9, 2], "labels": [-100, 9, 2]},
        {"input_ids": [5, 9, 2], "loss_mask": [1, 0, 1]},
        {"input_ids": [5, 9, 2], "loss_mask": [1, 0, 0]},
        {"input_ids": [0, 9, 2], "attention_mask": [0, 1, 1]},
    ]
    splits = load(write(records))
    assert [example.documents[0].targets.tolist() for example in splits.train] == [[0, 1, 1], [1, 0, 1], [1, 1]]
    assert (splits.summary["targets"], splits.summary["skip_reasons"]) == (4, {"no_targets": 1})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [5, 260]}, "holds 260"),
        ({"input_ids": [5, 9], "labels": [9]}, "'labels' has 1 entries for 2"),
        ({"input_ids": [5, 9], "labels": [9, -100]}, "Do not shift"),
        ({"messages": [said("narrator", "Q")]}, r"'messages\[0\].from' must be system, user"),
        ({"messages": [{"role": "user", "contents": "Q"}]}, r"'messages\[0\]' has no 'content'"),
        ({"messages": [user([{"type": "image_url"}])]}, "only text, reasoning and tool calls are read"),
        ({"messages": [user("Q")] * 1001}, "limit of 1,000 messages"),
        ({"messages": [user("Q")]}, "No example is left.*no assistant reply"),
        ({"instruction": "Q", "output": None}, "'output' is missing"),
    ],
)
def test_a_bad_record_names_its_field(record, message, load, write):
    with pytest.raises(UserError, match=message):
        load(write([record]))


def test_a_template_that_rewrites_history_trains_the_last_reply_or_each_by_itself(tokenizer, load, write, marked):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.role == 'assistant' %}{{ think }}"
        "{% endif %}{{ m.content }}|{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
    path, think = write([{"messages": TWO_REPLIES}] * 2), {"think": "hm "}
    splits = load(path, template_args=think)
    assert marked(splits.train) == ["u:P|a:R|u:Q|a:«hm A|»"] * 2
    assert splits.summary["untrained_replies"] == {"rewritten": 2}
    assert "Set data.rewritten_turns=split" in splits.summary["warnings"][0]

    splits = load(path, template_args=think, rewritten_turns="split", eval_fraction=0.01)
    assert marked(splits.train) == marked(splits.eval) == ["u:P|a:«hm R|»", "u:P|a:R|u:Q|a:«hm A|»"]
    assert splits.summary["untrained_replies"] == {}


def test_what_a_template_ignores_is_reported(tokenizer, load, write):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    path = write([{"messages": [user("Q"), reply("A", function_call=CALL)]}])
    unused, dropped = load(path, template_args={"thinking": False}).summary["warnings"]
    assert "data.template_args.thinking has no effect" in unused
    assert "leaves out the tool calls of 1 record." in dropped


def test_a_template_that_raises_names_the_line(tokenizer, load, write):
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(UserError, match=r"line 1: .*roles must alternate"):
        load(write([{"messages": TWO_REPLIES}]))


def test_without_a_template(tokenizer, load, write, marked):
    tokenizer.chat_template = None
    records = [{"messages": TWO_REPLIES}, {"prompt": "1+2=", "completion": "3"}, {"question": "Q", "answer": "A"}]
    chat = "User: P\n\nAssistant:« R>»\n\nUser: Q\n\nAssistant:« A>»"
    assert marked(load(write(records)).train) == [chat, "1+2=«3>»", "Q\n«A>»"]


def test_the_start_token_is_never_doubled(tokenizer, load, write, marked):
    tokenizer.bos_token = start = "<|im_start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{start} $A", None, [(start, 1)])
    records = [{"text": "Doc"}, {"text": f"{start}Doc"}, {"prompt": "Q", "completion": "A"}]
    assert marked(load(write(records)).train) == ["«<Doc>»", "«<Doc>»", ANSWERED]


def test_long_examples_follow_the_policy(load, write, marked):
    path = write(
        [
            {"text": "x" * 24},
            {"prompt": "Q", "completion": "A" * 9},
            {"prompt": "Q" * 24, "completion": "A"},
            {"text": "ok"},
        ]
    )
    cut = "<user\nQ>\n<assistant\n«AAAA»"
    split = load(path, max_length=24)
    assert marked(split.train) == [f"«{'x' * 23}»", "«x>»", cut, "«ok>»"]
    assert (split.summary["truncated"], split.summary["skip_reasons"]) == (1, {"targets_cut_off": 1})
    assert marked(load(path, max_length=24, overlong="truncate").train) == [f"«{'x' * 24}»", cut, "«ok>»"]
    assert load(path, max_length=24, overlong="drop").summary["skip_reasons"] == {"too_long": 3}
    with pytest.raises(UserError, match=r"line 1: .*data.max_length=24"):
        load(path, max_length=24, overlong="refuse")


@pytest.mark.parametrize(("builtin", "pairs"), [("auto", False), ("instructions", False), ("auto", True)])
def test_built_in_data_is_plentiful_and_clean(builtin, pairs, load):
    splits = load(builtin=builtin, pairs=pairs)
    assert len(splits.train) > 500
    assert splits.summary["warnings"] == []
    filler = splits.train.filler()
    assert [document.targets.tolist() for document in filler.documents] == [[False, False]] * (1 + pairs)
