"""WebDataset's tar files, Parquet and Arrow: the same images as loose files give, or a message that names the shard."""

import gzip
import json
import tarfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from harness.config.compose import parse
from harness.data.images.tar import members
from harness.errors import UserError
from harness.io.paths import absolute_path
from tests.support.vision import encoded, write_tar


def png(shade):
    return encoded(Image.new("RGB", (4 + shade, 3), (shade, 0, 0)))


def samples(shades, folder=""):
    return [
        (f"{folder}{n:03}.{field}", data) for n in shades for field, data in (("cls", b"%d" % (n % 2)), ("png", png(n)))
    ]


def seen(splits):
    """Each image's shade and class."""
    train, classes = splits.train, [*splits.classes, None]
    return [(train[at].read(1).getpixel((0, 0))[0], classes[train.labels[at]]) for at in range(len(train))]


def expected(shades):
    return [(shade, str(shade % 2)) for shade in shades]


def warnings(splits):
    return " ".join(splits.summary["warnings"])


@pytest.fixture
def shards(tmp_path):
    for number, shades in enumerate([range(3), [], range(3, 7)], start=9):
        write_tar(tmp_path / f"train-{number:03}.tar", samples(shades))
    return tmp_path


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.lists(st.text("aé =.\n", min_size=1, max_size=30), min_size=1, max_size=4), st.binary(max_size=1100)
        )
    ),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_members_are_those_that_tarfile_wrote(tmp_path_factory, named, kind):
    files = [("/".join(parts), content) for parts, content in named]
    path = write_tar(tmp_path_factory.mktemp("tar") / "a.tar", files, kind)
    with path.open("rb") as file:
        found = [(name.decode(), path.read_bytes()[offset : offset + size]) for name, offset, size in members(file)]
    assert found == files


@pytest.mark.parametrize(
    "pattern",
    ["", "*.tar", "train-{009..011}.tar", "train-{009,010,011}.tar", "train-009.tar::{0}/train-{010..011}.tar", None],
)
def test_every_way_to_name_the_shards_gives_the_same_set(load, shards, pattern):
    path = sorted(map(str, shards.iterdir())) if pattern is None else f"{shards}/{pattern.replace('{0}', str(shards))}"
    splits = load(path)
    assert (seen(splits), splits.summary["format"]) == (expected(range(7)), "webdataset")
    assert splits.fingerprint == load(shards).fingerprint
    assert splits.train.catalog.name(3) == f"{shards}/train-011.tar:003.png"


def test_a_missing_shard_is_named_without_expanding_the_rest(configure, shards):
    with pytest.raises(UserError, match=r"lacks \S+/train-012\.tar"):
        configure(f"{shards}/train-{{009..999999999999}}.tar").check_paths()


@pytest.mark.parametrize(("suffix", "count"), [("tar", 2), ("parquet", 3)])
def test_a_pattern_that_the_shell_has_expanded_is_refused(suffix, count):
    overrides = [f"data.path=a-{number}.{suffix}" for number in range(count)]
    assert len(parse(overrides[1:])) == count - 1
    with pytest.raises(UserError, match="only the last would be read"):
        parse(overrides)


def test_shards_beside_a_loose_image_are_named(load, shards):
    (shards / "preview.png").write_bytes(png(1))
    assert "not the shards beside them" in warnings(load(shards))


def test_joined_sets_hold_in_any_directory(tmp_path):
    assert absolute_path("a-{0..3}.tar::b.tar", tmp_path) == f"{tmp_path}/a-{{0..3}}.tar::{tmp_path}/b.tar"


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_as_people_make_it(load, tmp_path, kind):
    folder = "./v1.2/" + "long-" * 22 + "/"
    files = [(f"{folder}._000.png", b"finder"), ("__meta__/a.png", b""), *samples(range(2), folder), ("README.md", b"")]
    files += [("x.CLS", b"\xef\xbb\xbf1\r\n"), ("x.PNG", png(5)), ("x.seg.png", png(9)), ("x.pkl", b"never loaded")]
    joined = write_tar(tmp_path / "a", files, kind).read_bytes() + write_tar(tmp_path / "b", samples([6])).read_bytes()
    (tmp_path / "all.tar").write_bytes(joined)
    splits = load(tmp_path / "all.tar")
    assert seen(splits) == expected([0, 1, 5, 6])
    assert all(
        words in warnings(splits)
        for words in ("2 x hidden", "1 x sample without an image", "md, pkl, seg.png", "1 x further image")
    )
    assert seen(load(tmp_path / "all.tar", fields={"image": "seg.png"})) == [(9, "1")]


def test_labels_and_groups_from_json_hold_across_shards(load, tmp_path):
    for shard in range(2):
        about = [
            (n, json.dumps({"kind": "ab"[n % 2], "patient": n % 3}).encode()) for n in range(6 * shard, 6 * shard + 6)
        ]
        write_tar(
            tmp_path / f"{shard}.tar",
            [each for n, text in about for each in ((f"{n}.png", png(n)), (f"{n}.json", text))],
        )
    splits = load(tmp_path, fields={"label": "json.kind", "group": "json.patient"}, eval_fraction=0.34)
    assert (splits.classes, len(splits.eval), len(set(splits.eval.indices % 3))) == (["a", "b"], 4, 1)
    plain = write_tar(tmp_path / "plain.tar", samples(range(2)))
    assert len(load(tmp_path / "0.tar", eval_path=str(plain), fields={"group": "json.patient"}).eval) == 2
    plain.unlink()
    with pytest.raises(UserError, match=r"has a value for data\.fields\.label=json\.knid"):
        load(tmp_path, fields={"label": "json.knid"})


@pytest.mark.parametrize("zeros", [0, 3 << 20])
@pytest.mark.parametrize("cut", [100, 512 * 16, 512 * 19 + 9])  # in a header, between two samples, and in a file
def test_a_truncated_shard_is_named(load, shards, cut, zeros):
    load(shards)
    (last := shards / "train-011.tar").write_bytes(last.read_bytes()[:cut] + bytes(zeros))
    with pytest.raises(UserError, match=r"train-011\.tar is (truncated|not an uncompressed tar)"):
        load(shards)
    splits = load(shards, skip_broken=True)
    assert seen(splits) == expected(range(3 if cut == 100 else 4 if cut == 512 * 16 else 5))
    assert "train-011.tar is" in warnings(splits)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([("a.png", png(1)), ("b.png", png(2)), ("a.cls", b"1")], "sample a are not adjacent.*--sort=name"),
        ([("a.png", png(1)), ("a.png", png(2))], r"a\.png twice"),
        ([("a.1.png", png(1)), ("a.2.png", png(2))], r"has the images 1\.png, 2\.png"),
        ([("a.png", png(1)), ("b.png", b"text")], r"x\.tar:b\.png is not an image"),
        ([("a.png", png(1)), ("a.cls", b"\xff")], r"a\.cls is not text"),
        ([("a.txt", b"")], "holds no image"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(load, tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load(write_tar(tmp_path / "x.tar", files))


def test_compressed_shards_and_mixed_splits_are_refused(load, shards):
    (packed := shards / "val-0.tar.gz").write_bytes(gzip.compress((shards / "train-009.tar").read_bytes()))
    with pytest.raises(UserError, match="is compressed"):
        load(packed)
    with pytest.raises(UserError, match="holds the splits train, val"):
        load(shards)


def test_a_restart_reads_no_header(load, shards, monkeypatch):
    first = load(shards)
    monkeypatch.delattr("harness.data.images.webdataset.members")
    assert load(shards).fingerprint == first.fingerprint


@pytest.fixture
def hub_set():
    features = datasets.Features(
        {"id": datasets.Value("int32"), "img": datasets.Image(), "label": datasets.ClassLabel(names=["z", "a"])}
    )
    images = [None if n == 2 else {"bytes": png(n), "path": f"{n}.png"} for n in range(150)]
    return datasets.Dataset.from_dict({"id": range(150), "img": images, "label": [-1, *[1, 0] * 74, 1]}, features)


@pytest.mark.parametrize("kind", ["parquet", "saved", "feather"])
def test_a_column_of_images_as_datasets_stores_it(load, tmp_path, hub_set, kind, configure):
    if kind == "parquet":
        for part in range(2):
            hub_set.shard(2, part).to_parquet(tmp_path / "data" / f"train-0000{part}-of-00002.parquet", batch_size=50)
    elif kind == "saved":
        hub_set.save_to_disk(tmp_path, num_shards=2)
        (tmp_path / "cache-1.arrow").write_bytes(next(tmp_path.glob("*.arrow")).read_bytes())
    else:
        pyarrow.feather.write_feather(hub_set.data.table, tmp_path / "a.feather", compression="zstd", chunksize=40)
    wanted = [(0, None), *((n, "za"[n % 2]) for n in range(1, 150) if n != 2)]
    assert seen(splits := load(tmp_path)) == wanted
    assert all(words in warnings(splits) for words in ("1 x row without an image", "fields id are not used"))
    copies = list(configure().cache_root().rglob("*.bin"))
    assert bool(copies) == (kind != "saved")
    for copy in copies:
        copy.unlink()
    assert seen(load(tmp_path)) == wanted


def test_plain_columns_of_bytes(load, tmp_path):
    columns = {
        "left": pa.array(map(png, range(3)), pa.large_binary()),
        "right": [png(9)] * 3,
        "class": [0.0, 1.0, np.nan],
    }
    pyarrow.parquet.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"Set data\.fields\.image to one of .*: left, right"):
        load(path)
    assert seen(load(path, fields={"image": "left"})) == [(0, "0"), (1, "1"), (2, None)]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_truncated_table_is_named(load, tmp_path, hub_set, suffix):
    hub_set.to_parquet(tmp_path / "a.parquet")
    hub_set.save_to_disk(tmp_path / "saved")
    whole = next(tmp_path.rglob(f"*.{suffix}")).read_bytes()
    (path := tmp_path / f"cut.{suffix}").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match=rf"cut\.{suffix} is truncated"):
        load(path)


def test_a_stream_that_ends_between_batches_is_named_and_lists_are_no_labels(load, tmp_path):
    batch = pa.record_batch({"image": [png(1)], "label": [[1, 2]]}, metadata={"huggingface": '{"info": null}'})
    with pa.ipc.new_stream(path := tmp_path / "a.arrow", batch.schema) as writer:
        writer.write_batch(batch)
    assert seen(splits := load(path)) == [(1, None)]
    assert "fields label are not used" in warnings(splits)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"a\.arrow is truncated: it ends after 1 rows"):
        load(path)


def test_a_table_of_paths_is_refused(load, tmp_path):
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    pyarrow.parquet.write_table(pa.table({"image": pa.array([{"path": "a.png"}], kind)}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"row 0, names a\.png but does not hold it"):
        load(tmp_path)
