"""Small inputs that version 0.1 read wrongly, one for each kind of fault, through the commands that users type."""

import json
from datetime import date
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.data.text.sources import find_sources
from harness.generation.chat import ChatFormat
from harness.generation.prompts import Conversation, LengthLimits, PromptReader
from harness.models.source import ModelSource
from harness.run.spec import load_config
from tests.support.launch import read_lines

CASES = Path(__file__).parent / "cases"
PAIRS = ("pandas-cells", "already-templated", "pairs-unknown-fields")
IMAGES = ("exif-faulty-tag", "png-long-metadata", "split-folders-with-year", "twelve-bit-dark", "escape-in-manifest")


def overrides(case, file="input*"):
    template = [f"model.chat_template='{path}'" for path in (CASES / case).glob("template.jinja")]
    loss = ["loss=ibot"] if case in IMAGES else ["loss=dpo" if case in PAIRS else "loss=sft", "model=tiny"]
    return [*loss, *template, f"data.path='{next((CASES / case).glob(file))}'"]


@pytest.fixture
def described(capsys):
    def described(case, *more):
        main(["data", "--json", *overrides(case), "data.eval_fraction=0", *more])
        return json.loads(capsys.readouterr().out)

    return described


def marked(report):
    parts = report["sample"].get("document") or report["sample"]["chosen"]
    text = "".join(f"[[{part['text']}]]" if part["target"] else part["text"] for part in parts)
    return text.replace("<|im_start|>", "^").replace("<|im_end|>", "$")


def exchange(question, answer):
    return f"^user\n{question}$\n^assistant\n[[{answer}]]"


@pytest.mark.parametrize(
    ("case", "examples", "first"),
    [
        ("system-moves-user-trained", 1, "(ask)Answer briefly. When is high tide?(/ask)[[At noon.$]]"),
        ("cut-off-inside-reasoning", 1, exchange("What is 2 and 3?", "<think>First add the two")),
        ("reasoning-stripped-inline", 1, exchange("What is 2 and 3?", "<think>Two and three.</think>Five.$")),
        ("arguments-as-text", 1, exchange("High tide?", 'tide {"port": "Elm"}$')),
        ("pandas-cells", 2, exchange("Hi?", "Hello$")),
        ("question-dropped", 1, exchange("Answer briefly.\n\nCapital of France?", "Paris$")),
        (
            "alpaca-history-dropped",
            1,
            exchange("When is high tide at Elm?", "At noon.$") + "\n" + exchange("And low tide?", "At six.$"),
        ),
        ("parquet-null-arguments", 2, exchange("Look it up.", '{"name": "tide", "arguments": {"port": "Elm"}}$')),
        ("folder-zstd-passed-over", 2, "[[The tide rises.$]]"),
        ("arrow-file-format", 1, "[[The tide rises.$]]"),
        ("one-column", 1, "[[Hello, world$]]"),
        ("leading-quote", 1, exchange("Say it", '"Hello," she said$')),
    ],
)
def test_it_is_read_with_no_warning(described, case, examples, first):
    report = described(case)
    assert (report["examples"], marked(report).rstrip("\n"), report["warnings"]) == (examples, first, [])


@pytest.mark.parametrize(
    ("case", "target", "warning"),
    [
        ("no-end-of-turn", "[[At six.]]", "with no stop token"),
        ("text-beside-call-dropped", '{"port": "Elm"}}$]]', "leaves out the text beside tool calls of 1 record"),
        ("kto-bad-answers-trained", "[[At noon.$]]", "Skipped 1 example: their label marks the answer as bad"),
        ("already-templated", "[[At noon.", "set data.use_template=false"),
        ("transcript-pair-sft", "[[I think it is at noon.$]]", "not read: 'rejected' in 1 record"),
        ("reasoning-parts", "[[Five.$]]", "leaves out the reasoning of 1 record"),
        ("folder-test-split-trained", "[[Yes.$]]", "test-00000-of-00001.parquet, which looks like a test"),
    ],
)
def test_it_draws_one_warning(described, case, target, warning):
    report = described(case)
    assert target in marked(report)
    (given,) = report["warnings"]
    assert warning in given


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("images-column-ignored", "line 1: field 'images' holds pictures"),
        ("pairs-unknown-fields", "data.fields.chosen and data.fields.rejected"),
        ("escape-in-manifest", r"\x1b]0;title\x07a.png cannot be read"),
    ],
)
def test_it_is_refused(described, case, message, capsys):
    with pytest.raises(SystemExit):
        described(case)
    assert message in capsys.readouterr().err.replace("\n", " ")


def test_each_cure_that_a_message_names_works(described):
    fields = ["data.fields.chosen=chosen_messages", "data.fields.rejected=rejected_messages"]
    assert "[[At noon.$]]" in marked(described("pairs-unknown-fields", *fields))
    assert "[[Red.$]]" in marked(described("images-column-ignored", "data.ignore_fields=[images]"))
    once = described("already-templated", "data.use_template=false")
    assert (marked(once), once["warnings"]) == (exchange("High tide?", "At noon.$"), [])
    test_split = next((CASES / "folder-test-split-trained/input").glob("test*"))
    apart = described("folder-test-split-trained", f"data.eval_path='{test_split}'")
    assert (apart["train_examples"], apart["eval_examples"]) == (1, 1)
    assert "test question" not in marked(apart)
    assert "nearly black" not in str(described("twelve-bit-dark", "data.window=[0,4095]")["warnings"])


def test_the_next_header_is_the_stop_token_if_it_is_one_token(described):
    report = described("no-end-of-turn", "model.added_tokens=['(user)']")
    assert marked(report) == "(user)High tide?(assistant)[[At noon.(user)]]Low tide?(assistant)[[At six.(user)]]"
    assert (report["stop_tokens"], report["warnings"]) == (["(user)"], [])


def test_reasoning_parts_are_targets_where_the_template_has_a_place(described):
    template = f"model.chat_template='{CASES}/cut-off-inside-reasoning/template.jinja'"
    assert "[[<think>Add them.</think>Five.$]]" in marked(described("reasoning-parts", template))


def test_the_date_is_recorded_and_can_be_set(described):
    assert described("template-reads-the-date")["template_date"] == date.today().isoformat()
    assert marked(described("template-reads-the-date", "data.template_date=2024-07-26")).startswith(
        "Today is 26 Jul 2024\n"
    )


@pytest.mark.parametrize(
    ("case", "images", "warning"),
    [
        ("exif-faulty-tag", 3, "is faulty, and is ignored"),
        ("png-long-metadata", 2, "is faulty, and is ignored"),
        ("split-folders-with-year", 12, "train2017, val2017 look like splits"),
        ("twelve-bit-dark", 4, "Set data.window"),
    ],
)
def test_every_image_is_read(described, case, images, warning):
    report = described(case)
    assert (report["examples"], report["skipped"], report["classes"]) == (images, 0, 0)
    assert warning in report["warnings"][0]


@pytest.mark.parametrize(
    ("case", "file", "prompt"),
    [
        ("system-moves-user-trained", "prompts.jsonl", "(ask)Answer briefly. When is high tide?(/ask)"),
        ("generation-prompt-ignored", "input.jsonl", "What is 2 and 3?<|im_end|>\n<|im_start|>assistant\n<think>"),
    ],
)
def test_the_model_is_shown_a_servers_prompt(case, file, prompt):
    config = load_config(overrides(case, file))
    tokenizer = ModelSource(config.model).tokenizer
    first = next(iter(PromptReader(find_sources("data.path", config.data.path, config.data).sources, config.data)))
    conversation = Conversation(first, ChatFormat(config.data, tokenizer), LengthLimits(8, 1024))
    assert tokenizer.decode(conversation.ids).endswith(prompt)


def test_each_user_turn_of_mt_bench_is_answered(tmp_path):
    main(["regenerate", *overrides("turns-prompts"), "--output", str(tmp_path / "a.jsonl"), "--max-new-tokens", "4"])
    (record,) = read_lines(tmp_path / "a.jsonl")
    assert [message["role"] for message in record["messages"]] == ["user", "assistant"] * 2
    assert [message["content"] for message in record["messages"][::2]] == ["When is high tide?", "And low tide?"]
