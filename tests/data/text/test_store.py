"""The cache, and the split."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import trace
from harness.data.randomness import held_out
from harness.data.text import cache
from harness.data.text.encode import Encoder
from harness.errors import UserError
from harness.io import digests

RECORDS = [{"text": f"record {number}"} for number in range(40)]
EXPECTED = [f"«record {number}>»" for number in range(40)]


@pytest.fixture(autouse=True)
def encoded(monkeypatch):
    """The first line of each shard of ten records that this process tokenises."""
    monkeypatch.setattr(cache, "SHARD_RECORDS", 10)
    lines, encode = [], Encoder.__call__

    def recording(self, batch):
        lines.append(batch.records[0].line)
        return encode(self, batch)

    monkeypatch.setattr(Encoder, "__call__", recording)
    return lines


class OnProgress(trace.Listener):
    def __init__(self, act):
        self._act = act

    def progress(self, task, done, total):
        if done < total:
            self._act()


def test_the_cache_follows_content_not_names(load, write, encoded):
    first = load(write(RECORDS))
    assert load(write(RECORDS, "moved.jsonl")).fingerprint == first.fingerprint
    assert encoded == [1, 11, 21, 31]


def test_the_fingerprint_follows_all_that_changes_examples(load, write, tokenizer):
    path = write(RECORDS)
    prints = [load(path), load(path, max_length=5), load(path, eval_fraction=0.1), load(write(RECORDS[::-1]))]
    tokenizer.chat_template += " "
    prints.append(load(path))
    tokenizer.add_tokens(["record"])
    prints.append(load(path))
    assert len({splits.fingerprint for splits in prints}) == len(prints)
    assert prints[-1].summary["tokens"] < prints[-2].summary["tokens"]


def test_a_remembered_digest_notices_an_edit(write, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_CACHED_FROM", 0)
    monkeypatch.setattr(digests, "_CLOCK_TICK", -1)
    before = digests.file_digest(write("one"), tmp_path)
    assert len(list((tmp_path / "digests").iterdir())) == 1
    assert digests.file_digest(tmp_path / "data.jsonl", tmp_path) == before
    assert digests.file_digest(write("other"), tmp_path) != before


@pytest.mark.parametrize("name", ["ids.bin", "targets.bin", "ends.bin", "opens_group.bin", "manifest.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_store_is_rebuilt(name, damage, load, write, marked, encoded):
    path = write(RECORDS)
    victim = Path(load(path).summary["cache"]) / name
    content = bytearray(victim.read_bytes())
    victim.unlink()
    content[-9] ^= 1
    if damage != "delete":
        victim.write_bytes(content if damage == "flip" else content[:16])
    assert marked(load(path).train) == EXPECTED
    assert len(encoded) == 8


def test_an_interrupted_build_keeps_its_shards(load, write, marked, encoded, tmp_path):
    def stop_after_two():
        if len(encoded) == 2:
            raise KeyboardInterrupt

    path = write(RECORDS)
    with pytest.raises(KeyboardInterrupt), trace.listening(OnProgress(stop_after_two)):
        load(path)
    with next(tmp_path.rglob("ids.bin")).open("ab") as file:
        file.write(b"half of a shard")
    assert marked(load(path).train) == EXPECTED
    assert encoded == [1, 11, 21, 31]


def test_of_racing_jobs_one_builds(load, write, marked, encoded):
    path, all_arrived = write(RECORDS), threading.Barrier(3)
    arrived = set()

    def meet_once():  # the builder stands still until the others report that they wait
        if threading.get_ident() not in arrived:
            arrived.add(threading.get_ident())
            all_arrived.wait(60)

    with trace.listening(OnProgress(meet_once)), ThreadPoolExecutor(3) as pool:
        results = list(pool.map(load, [path] * 3))
    assert [marked(splits.train) for splits in results] == [EXPECTED] * 3
    assert encoded == [1, 11, 21, 31]


def test_a_file_that_changes_under_the_builder_is_not_cached(load, write, marked):
    path = write(RECORDS)
    with pytest.raises(UserError, match="changed while"), trace.listening(OnProgress(lambda: write(RECORDS[:5]))):
        load(path)
    assert marked(load(write(RECORDS)).train) == EXPECTED


def test_worker_processes_keep_order_and_name_lines(load, write, marked, encoded):
    assert marked(load(write(RECORDS), workers=2).train) == EXPECTED
    with pytest.raises(UserError, match="line 41: the record is not valid JSON"):
        load(write(write(RECORDS).read_text() + "oops"), workers=2)
    assert encoded == []


def test_an_unusable_cache_folder_is_explained(load, write):
    path = write(RECORDS)
    with pytest.raises(UserError, match=r"data\.cache_dir"):
        load(path, cache_dir=str(path))


def test_what_the_cap_leaves_over_is_trained_on(load, write, marked):
    splits = load(write(RECORDS), eval_fraction=0.5, eval_max_examples=3)
    assert len(splits.eval) == 3
    assert sorted([*splits.train.indices, *splits.eval.indices]) == list(range(40))
    assert marked(splits.eval) == [EXPECTED[example.index] for example in splits.eval]


def test_an_evaluation_file_is_sampled_and_says_so(load, write):
    other = str(write(RECORDS[:9], "eval.jsonl"))
    splits = load(write(RECORDS), eval_path=other, eval_fraction=0.5, eval_max_examples=4)
    assert (len(splits.train), len(splits.eval)) == (40, 4)
    assert "leaves out 5" in splits.summary["warnings"][0]


@given(st.lists(st.integers(1, 5), min_size=2, max_size=30), st.floats(0.001, 0.999), st.none() | st.integers(1, 9))
def test_held_out_groups_are_whole_and_both_sides_get_some(sizes, fraction, cap):
    group = np.repeat(np.arange(len(sizes)), sizes)
    held = held_out(np.diff(group, prepend=-1) > 0, fraction, cap)
    assert 0 < held.sum() < len(held)
    assert set(group[held]).isdisjoint(group[~held])
    assert cap is None or held.sum() <= cap or len(set(group[held])) == 1
