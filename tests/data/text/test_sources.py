"""Which files and records are read, and how several sources are joined."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.data.config import MixedSourceConfig
from harness.data.mixture import Mixture
from harness.data.text import cache
from harness.data.text.tokens import BATCH_CHARS, SpanTokenizer
from harness.errors import UserError
from harness.run.spec import load_config


def texts(name, count):
    return [{"text": f"{name}{number}"} for number in range(count)]


def test_linked_folders_are_read_once_and_other_files_are_listed(load, write, tmp_path):
    write(texts("a", 1), "data/a.jsonl")
    write(texts("b", 2), "elsewhere/b.jsonl")
    notes = write("x", "data/notes.docx")
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "data")
    summary = load(tmp_path / "data").summary
    assert (summary["files"], summary["examples"]) == (2, 3)
    assert summary["passed_over"][str(notes)] == "of unknown type"
    assert "notes.docx" in summary["warnings"][0]
    (tmp_path / "data/c.jsonl").symlink_to("gone.jsonl")
    with pytest.raises(UserError, match=r"c\.jsonl is a link to gone\.jsonl, which does not exist"):
        load(tmp_path / "data")


def test_a_saved_data_set_is_read_by_its_state_file(load, marked, tmp_path):
    import datasets

    datasets.Dataset.from_list(texts("a", 2)).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "mapped"})
    assert list((tmp_path / "saved").glob("cache-*.arrow"))
    assert marked(load(tmp_path / "saved").train) == ["«a0>»", "«a1>»"]


@pytest.mark.parametrize("number", ["1.10", "1e3", "-0.0", "12345678901234567890.5", "7"])
def test_a_number_keeps_its_spelling(load, write, marked, number):
    path = write(f'{{"prompt": "Q", "completion": {number}}}\n')
    assert f"«{number}>»" in marked(load(path).train)[0]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_each_layout_of_pandas_json_gives_the_rows(load, write, marked, orient, indent):
    import pandas as pd

    rows = [{"prompt": f"Q{number}", "completion": f"A{number}"} for number in range(12)]
    saved = write(pd.DataFrame(rows).to_json(orient=orient, indent=indent), "frame.json")
    assert marked(load(saved).train) == marked(load(write(rows)).train)


def test_json_in_a_cell_is_read_as_messages(load, write, marked):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    cell = json.dumps(messages).replace('"', '""')
    table = write(f'messages\n"{cell}"\n', "chats.csv")
    assert marked(load(table).train) == marked(load(write([{"messages": messages}])).train)


@pytest.mark.parametrize("field", ["text", "completion"])
def test_a_huge_record_is_never_given_whole_to_the_tokeniser(load, write, monkeypatch, field):
    sizes, encode, batch = [], SpanTokenizer._encode, SpanTokenizer._batch
    monkeypatch.setattr(SpanTokenizer, "_encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    monkeypatch.setattr(
        SpanTokenizer,
        "_batch",
        lambda self, all_: sizes.extend(len(each.rendered.text) for each in all_) or batch(self, all_),
    )
    record = {field: "tide " * 300_000} | ({"prompt": "Q"} if field == "completion" else {})
    summary = load(write([record]), workers=1).summary
    assert max(sizes) < BATCH_CHARS // 8
    assert summary["tokens"] == (1_500_001 if field == "text" else 1024)


def test_a_list_of_paths_is_read_in_order_up_to_the_limit(load, write, marked):
    paths = [str(write(texts(name, 30), f"{name}.jsonl")) for name in "ba"]
    assert marked(load(paths, limit=32).train)[-3:] == ["«b29>»", "«a0>»", "«a1>»"]
    held_out = load(paths, limit=20, eval_fraction=0.1)
    assert (len(held_out.train), len(held_out.eval)) == (20, 2)


@given(st.lists(st.tuples(st.sampled_from([0, 0.1, 0.5, 1, 1.5, 2, 3]), st.integers(1, 30)), min_size=1, max_size=4))
def test_an_epoch_holds_what_the_weights_say_and_no_example_is_favoured(sources):
    sources = [(1, 3), *sources]
    weights, sizes = zip(*sources, strict=True)
    configs = {f"s{number}": MixedSourceConfig("", weight=weight) for number, weight in enumerate(weights)}
    offsets = [sum(sizes[:number]) for number in range(len(sizes) + 1)]
    mixture = Mixture.of(configs, list(sizes), offsets)
    indices = [offset + row for source, offset in mixture.copies() for row in range(sizes[source])]
    assert len(set(indices)) == len(indices)
    seen = Counter()
    for epoch in range(5):
        shown = [indices[position] for position in mixture.positions(epoch, seed=3)]
        assert len(set(shown)) == len(shown)
        per_source = Counter(map(mixture.source_of, shown))
        seen.update(index % offsets[-1] for index in shown)
        for source, (weight, size) in enumerate(sources):
            assert abs(per_source[source] - weight * size) <= 0.5 or (per_source[source] == 1 and weight)
            times = [seen[offsets[source] + row] for row in range(size)]
            assert max(times) - min(times) <= 1


@pytest.fixture
def mix(write):
    sums = write([{"ask": f"{n}+{n}", "say": str(2 * n)} for n in range(10)], "sums.jsonl")
    return {
        "prose": {"path": str(write(texts("a", 20), "prose.jsonl")), "weight": 0.5},
        "sums": {"path": str(sums), "weight": 3, "fields": {"prompt": "ask", "completion": "say"}},
    }


def test_each_source_has_its_own_fields_and_share(load, mix):
    prose, sums = load(mix=mix).summary["sources"]
    assert [prose[key] for key in ("format", "examples", "example_share", "targets")] == ["text", 10, 0.25, 25]
    assert [sums[key] for key in ("format", "examples", "targets", "target_share")] == [
        "prompt_completion",
        30,
        75,
        0.75,
    ]


def test_other_weights_tokenise_nothing_again(load, mix, monkeypatch):
    first = load(mix=mix)
    monkeypatch.delattr(cache, "Encoder")
    mix["sums"]["weight"] = 1
    assert load(mix=mix).fingerprint != first.fingerprint
    assert len(load(mix["prose"]["path"]).train) == 20


def test_what_is_held_out_does_not_depend_on_the_weights_and_is_never_trained(load, mix, marked):
    first = load(mix=mix, eval_fraction=0.2)
    mix["prose"]["weight"] = 2
    second = load(mix=mix, eval_fraction=0.2)
    assert marked(first.eval) == marked(second.eval)
    assert len(first.eval) == 6
    assert not set(marked(first.eval)) & set(marked(second.train))


@pytest.mark.parametrize("given", ["data.mix.a=FILE", "+data.mix.a=FILE", "data.mix.a={path:FILE}"])
def test_a_source_keeps_its_path_when_a_weight_follows(write, given):
    file = str(write(texts("a", 1)))
    source = load_config(["model=tiny", given.replace("FILE", file), "data.mix.a.weight=2"]).data.mix["a"]
    assert (source.path, source.weight) == (file, 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.mix.a.path=FILE", "data.path=FILE"], "data.path and data.mix are both set"),
        (["data.mix.a.path=FILE", "data.mix.a.wieght=2"], r"Did you mean '?data.mix.a.weight"),
        (["data.mix.a.weight=2"], "data.mix.a.path"),
        (["data.mix.a.path=FILE", "data.mix.a.weight=0"], "nothing to train on"),
        (["data.mix.a.path=FILE", "data.mix.a.weight=-1"], "data.mix.a.weight"),
        (["data.eval_sets.b=missing.jsonl"], "data.eval_sets.b.*missing.jsonl"),
        (["data.path=[FILE,missing.jsonl]"], "missing.jsonl"),
        (["data.path=[]"], "a path or a list of paths"),
        (["data.template_date=yesterday"], "is not a date"),
    ],
)
def test_a_bad_source_is_refused_by_its_key(write, overrides, message):
    file = write(texts("a", 1))
    with pytest.raises(UserError, match=message):
        load_config(["model=tiny", *(each.replace("FILE", str(file)) for each in overrides)]).data.check_paths()
