"""Containers, encodings and paths."""

import gzip
import json
import subprocess
import sys

import pytest

from harness.data.text import read, read_json
from harness.data.text.records import MAX_DEPTH, MAX_RECORD_CHARS
from harness.errors import UserError

RECORDS = [{"question": 'Café, "noir"?\nOui', "answer": "007"}, {"question": "When?", "answer": "2024-01-05"}]
EXPECTED = ['<user\nCafé, "noir"?\nOui>\n<assistant\n«007>»\n', "<user\nWhen?>\n<assistant\n«2024-01-05>»\n"]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'question,answer\n"Café, ""noir""?\nOui",007\nWhen?,2024-01-05\n'
EXCEL = 'sep=;\nMy data;;\n;;\n Question ;ANSWER;\n"Café, ""noir""?\nOui";007;\n;;\nWhen?;2024-01-05;\n'
FILES = {
    "plain.jsonl": LINES,
    "lines.json": LINES,
    "no_suffix": LINES,
    "WINDOWS.JSONL": ("\n" + LINES).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "unmarked_utf16.jsonl": LINES.encode("utf-16-be"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "plain.csv": CSV,
    "excel.csv": EXCEL.replace("\n", "\r\n").encode("utf-8-sig"),
    "typed.csv": 'answer, question\n007, "Café, ""noir""?\nOui"\n2024-01-05, When?\n',
    "tabs.tsv": 'answer\tquestion\n007\t"Café, ""noir""?\nOui"\n2024-01-05\tWhen?'.encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_examples(name, load, write, marked):
    assert marked(load(write(FILES[name], name)).train) == EXPECTED


@pytest.mark.parametrize("block", [1, 2, 7])
def test_an_array_may_be_cut_anywhere_by_the_buffer(block, load, write, marked, monkeypatch):
    monkeypatch.setattr(read_json, "_BLOCK", block)
    records = [{**record, "extra": [True, None, -1.5e10, "😀"]} for record in RECORDS]
    assert marked(load(write(json.dumps(records, indent=1), "a.json")).train) == EXPECTED


def test_a_line_separator_inside_a_string_ends_no_record(load, write, marked):
    assert marked(load(write('{"text": "a\u2028b"}')).train) == ["«a\u2028b>»"]


def test_a_legacy_encoding_is_named_not_guessed(load, write, marked):
    path = write(CSV.encode("cp1252"), "a.csv")
    with pytest.raises(UserError, match=r"a\.csv, line 2: .*data\.encoding"):
        load(path)
    assert marked(load(path, encoding="cp1252").train) == EXPECTED


def test_parquet(load, tmp_path, marked):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(RECORDS).to_parquet(tmp_path / "a.parquet")
    assert marked(load(tmp_path / "a.parquet").train) == EXPECTED


def test_a_hub_name_goes_through_datasets(load, tmp_path, marked, monkeypatch):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    asked = []

    def stand_in(name, config, split):
        asked.append((name, config, split))
        return datasets.load_from_disk(tmp_path / "saved")

    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    assert marked(load("hf:team/sums:main@test").train) == EXPECTED
    assert asked == [("team/sums", "main", "test")]
    assert marked(load(tmp_path / "saved").train) == EXPECTED


def test_folders_and_globs_are_read_in_name_order(load, write, tmp_path, marked):
    write(RECORDS[1:], "set/more/b.jsonl")
    write(RECORDS[:1], "set/a.jsonl")
    write("About this data", "set/README.md")
    write("junk", "set/.hidden/c.jsonl")
    assert marked(load(tmp_path / "set").train) == EXPECTED
    assert marked(load(tmp_path / "set/**/*.jsonl").train) == EXPECTED


def test_a_long_text_file_is_one_document(load, write, marked, monkeypatch):
    monkeypatch.setattr(read, "PIECE_CHARS", 50)
    text = "".join(f"line {number}\n" for number in range(40))
    splits = load(write(text, "a.txt"), max_length=16)
    assert "".join(window.strip("«»") for window in marked(splits.train)) == text + ">"
    assert (splits.summary["records"], splits.summary["split_into_windows"]) == (1, 1)
    summary = load(write(text, "a.txt"), overlong="truncate").summary
    assert (summary["examples"], summary["truncated"]) == (1, 1)


GOOD = '{"text": "a"}'
BROKEN = {
    "syntax.jsonl": (f'{GOOD}\n\n{{"text": "b"\n', "line 3: the record is not valid JSON"),
    "type.jsonl": (f'{GOOD}\n{{"text": ["b"]}}', "line 2: field 'text' must be text"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: field 'text' holds half"),
    "syntax.json": (f'[\n{GOOD},\n{{"text":\n oops}}]', "line 4: the record is not valid JSON"),
    "cut.json": (f"[\n{GOOD},\n", "ends inside its JSON array"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "line 1: .* deeper"),
    "abyss.json": ("[" * 100_000, "line 1: .* deeper"),
    "empty.jsonl": ("", "There are no records"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "cannot be read"),
    "cell.csv": (CSV + "Why?,\n", "line 5: field 'answer' is missing or empty"),
    "comma.csv": (CSV + "Well, why?,So\n", "line 5: the row has more cells"),
    "quote.csv": (CSV + '"Why?,So\n', "line 5: the row's quotes do not match"),
    "columns.csv": ("q;a\n1;2\n", "line 1: the columns 'q', 'a' fit no known format"),
    "twice.csv": ("text,Text\n1,2\n", "two columns are called 'text'"),
    "book.xlsx": (b"PK\x03\x04", "save the sheet as CSV"),
    "notes.rst": ("Words", "data.file_type"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_explained(name, load, write):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(write(content, name))


@pytest.mark.parametrize(("name", "opening"), [("a.jsonl", '{"text":"'), ("a.json", '[{"text":"'), ("a.csv", "text\n")])
def test_a_record_past_the_size_limit_is_refused(name, opening, load, write):
    with pytest.raises(UserError, match="longer than the limit"):
        load(write(opening + "a" * (MAX_RECORD_CHARS + 9), name))


def test_broken_records_can_be_skipped_and_counted(load, write, marked):
    path = write(f'{GOOD}\noops\n{{"txet": "b"}}\n{GOOD}')
    for _ in ("built", "cached"):
        splits = load(path, skip_broken=True)
        assert marked(splits.train) == ["«a>»"] * 2
        assert splits.summary["skip_reasons"] == {"broken": 2}
        assert f"{path}, line 2" in splits.summary["warnings"][0]
    with pytest.raises(UserError, match="line 2"):
        load(path)


def test_a_mistyped_path_gets_the_nearest_name(configure, write, tmp_path):
    path = write(RECORDS, "sets/train.jsonl")
    with pytest.raises(UserError, match=f"data.eval_path=.*Did you mean {path}"):
        configure(path, eval_path=str(tmp_path / "stes/train.jsonl")).check_paths()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fields": {"prompt": "q"}}, "Set data.path too"),
        ({"path": "a", "fields": {"text": "t", "prompt": "q"}}, "different record formats"),
        ({"path": "a", "encoding": "ansi-ish"}, "not a text encoding"),
        ({"use_template": False, "template_args": {"a": 1}}, "has no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, configure):
    with pytest.raises(UserError, match=message):
        configure(**settings)


def test_the_config_imports_nothing_heavy():
    code = "import sys, harness.data.config; print({'torch', 'numpy', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
