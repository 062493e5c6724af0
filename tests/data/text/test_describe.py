import json

from harness.cli.data import describe
from harness.data.text.load import load_text_data


def test_users_text_is_shown_inertly_with_its_targets(configure, write, tokenizer, capsys):
    path = write([{"prompt": "[bold]Q\x1b[2J", "chosen": "A", "rejected": "B"}])
    describe(load_text_data(configure(path), tokenizer, pairs=True), tokenizer, as_json=False)
    shown = capsys.readouterr().out
    assert "[bold]Q\\x1b[2J" in shown
    assert "[[A<|im_end|>]]" in shown
    assert "[[B<|im_end|>]]" in shown


def test_json_is_one_object(configure, write, tokenizer, capsys):
    splits = load_text_data(configure(write([{"text": "abc"}, {"text": " "}])), tokenizer, pairs=False)
    describe(splits, tokenizer, as_json=True)
    report = json.loads(capsys.readouterr().out)
    expected = {"format": "text", "examples": 1, "tokens": 4, "targets": 3, "skipped": 1, "truncated": 0}
    assert {key: report[key] for key in expected} == expected
    assert report["sample"]["document"] == [{"text": "abc<|im_end|>", "target": True}]
