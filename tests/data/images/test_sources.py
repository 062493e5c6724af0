import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.cli import data as show_data
from harness.data.images import folders, manifest
from harness.errors import UserError

PIXELS = np.random.default_rng(0).integers(256, size=(6, 5, 7), dtype=np.uint8)
LABELS = np.array([3, 1, 3, 1, 10, 10], np.uint8)


def save(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(root / name, format="PNG")
    return root


def listing(splits, part="train"):
    dataset = getattr(splits, part)
    names = [Path(dataset.catalog.name(index)).name for index in dataset.indices]
    return dict(zip(names, [[*splits.classes, None][label] for label in dataset.labels], strict=True))


def images(splits, part="train"):
    dataset = getattr(splits, part)
    return np.stack([np.asarray(dataset[position].read(1)) for position in range(len(dataset))])


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_subfolders_are_classes_and_stray_files_are_ignored(load, tmp_path):
    save(tmp_path, "cat/a.PNG", "cat/old/b.jpeg", "dög/c.Tiff", "d.webp")
    save(tmp_path, "cat/._a.PNG", ".thumbnails/e.png", "__MACOSX/cat/a.png", "cat/Thumbs.db", "notes.txt", "f.HEIC")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    splits = load(tmp_path)
    assert listing(splits) == {"a.PNG": "cat", "b.jpeg": "cat", "c.Tiff": "dög", "d.webp": None}
    assert "Ignored 1 .heic file(s)" in splits.summary["warnings"][0]
    assert all(name in splits.summary["warnings"][1] for name in ("Passed over 5 files", "notes.txt", "._a.PNG"))
    assert listing(load(tmp_path / "*" / "*.[PT]*")) == {"a.PNG": "cat", "c.Tiff": "dög"}


def test_a_list_of_paths_shares_its_classes_and_can_be_limited(load, tmp_path):
    save(tmp_path, "one/cat/a.png", "one/dog/b.png", "two/dog/c.png", "two/emu/d.png")
    paths = [str(tmp_path / name) for name in ("one", "two")]
    assert listing(load(paths)) == {"a.png": "cat", "b.png": "dog", "c.png": "dog", "d.png": "emu"}
    assert list(listing(load(paths, limit=3, sample="first"))) == ["a.png", "b.png", "c.png"]


def test_bands_beyond_three_draw_a_warning(load, tmp_path):
    bands = np.broadcast_to(np.uint8([10, 20, 30, 0, 50, 60]), (2, 8, 8, 6))
    np.savez(tmp_path / "six.npz", images=bands)
    (tmp_path / "four").mkdir()
    Image.frombytes("RGBX", (8, 8), bands[0, ..., :4].tobytes()).save(tmp_path / "four" / "infrared.tif")
    for name in ("six.npz", "four"):
        splits = load(tmp_path / name)
        assert "more than three bands" in splits.summary["warnings"][0]
        assert images(splits)[0, 0, 0].tolist() == [10, 20, 30]


def test_without_labels_there_is_no_knn_and_splits_are_not_classes(load, tmp_path):
    splits = load(save(tmp_path, "train/cat/a.png", "train/dog/b.png", "val/dog/c.png"), eval_fraction=0.3)
    assert (splits.classes, len(splits.eval), len(splits.bank), len(splits.queries)) == ([], 1, 0, 0)
    assert "look like splits" in splits.summary["warnings"][0]
    apart = load(tmp_path / "train", eval_path=str(tmp_path / "val"))
    assert (listing(apart, "bank"), listing(apart, "queries")) == ({"a.png": "cat", "b.png": "dog"}, {"c.png": "dog"})


def test_a_restart_reads_the_index_until_a_folder_changes(load, tmp_path, monkeypatch):
    first = load(save(tmp_path, "cat/deep/a.png", "dog/b.png"))
    with monkeypatch.context() as patch:
        patch.delattr(folders, "_walk")
        assert load(tmp_path).fingerprint == first.fingerprint
    grown = load(save(tmp_path, "cat/deep/c.png"))
    assert (len(grown.train), grown.fingerprint == first.fingerprint) == (3, False)


def test_a_damaged_index_is_built_again(load, configure, tmp_path):
    first = load(save(tmp_path, "a.png"))
    for path in configure().cache_root().rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert load(tmp_path).fingerprint == first.fingerprint


def test_a_broken_image_is_named_or_skipped_and_counted(load, tmp_path, caplog):
    (save(tmp_path, "a.png", "c.png") / "b.png").write_text("broken")
    with pytest.raises(UserError, match=r"b\.png is not an image.*data\.skip_broken=true"):
        load(tmp_path)
    skipping = load(tmp_path, skip_broken=True)
    assert (list(listing(skipping)), skipping.summary["skipped"]) == (["a.png", "c.png"], 1)
    with pytest.raises(UserError, match=r"b\.png is not an image"):
        load(tmp_path, check_up_to=2).train[1].read(1)
    assert load(tmp_path, check_up_to=2, skip_broken=True).train[1].read(1) is None
    assert "b.png" in caplog.text
    assert len(load(save(tmp_path, "b.png")).train) == 3


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,label\nim/a.png,1\nim/é b.png,2\nim/c.png,\n", "utf-8"),
        ("File Name;Class\r\nim\\a.png;1\r\nim\\é b.png;2\r\n;\r\nim\\c.png;NA\r\n", "utf-8-sig"),
        ("My photos\n\nlabel\timage_path\n1.0\tim/a.png\n2.0\tim/é b.png\n\tim/c.png", "utf-16"),
        (',path,label\n0,"im/a.png", 1\n1,im/é b.png ,2\n2,im/c.png\n', "utf-8"),
    ],
)
def test_a_manifest_as_people_save_it(load, tmp_path, text, encoding):
    (save(tmp_path, "im/a.png", "im/é b.png", "im/c.png") / "list.CSV").write_bytes(text.encode(encoding))
    assert listing(load(tmp_path / "list.CSV")) == {"a.png": "1", "é b.png": "2", "c.png": None}


def test_a_manifest_may_spell_accents_otherwise_than_the_disk(load, tmp_path):
    (save(tmp_path, "\u00e9.png", "u\u0308.png") / "list.csv").write_text("path\ne\u0301.png\n\u00fc.png\n")
    assert len(listing(load(tmp_path / "list.csv"))) == 2


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (b"a.png,cat\n", {}, "line 1: .*data.fields.image"),
        (b"path,label\na.png,cat\n,dog\n", {}, "line 3: the row names no image"),
        (b"path,label\na.png,cat,dog\n", {}, "line 2: the row has more cells"),
        (b"path,label\na.png,caf\xe9\n", {}, "line 2: .*data.encoding"),
        (b"path,label\na.png,cat\n", {"fields": {"group": "patient"}}, "no column data.fields.group=patient"),
        (b"path\nb.png\n", {}, r"b\.png cannot be read \(No such file"),
        (b"path\n", {}, "holds no image"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_place(load, tmp_path, content, settings, message):
    (save(tmp_path, "a.png") / "list.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "list.csv", **settings)


def test_the_held_out_split_never_divides_a_group_or_a_repeated_file(load, tmp_path, monkeypatch):
    rows = [f"{n}.png,{f'p{n % 17}' if n < 150 else ''}" for n in [*range(200), *range(150, 200)]]
    (tmp_path / "list.csv").write_text("\n".join(["path,patient", *rows]))
    settings = {"fields": {"group": "patient"}, "eval_fraction": 0.3, "check_up_to": 0}
    splits = load(tmp_path / "list.csv", **settings)
    train, held = ({int(name[:-4]) for name in listing(splits, part)} for part in ("train", "eval"))
    assert 60 <= len(splits.eval) <= 75
    assert not train & held
    assert not {n % 17 for n in train if n < 150} & {n % 17 for n in held if n < 150}
    monkeypatch.delattr(manifest, "_ManifestReader")
    assert load(tmp_path / "list.csv", **settings).fingerprint == splits.fingerprint


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_files_find_their_labels(load, tmp_path, suffix, pack):
    (path := tmp_path / f"train-images-idx3-ubyte{suffix}").write_bytes(pack(idx(PIXELS)))
    (tmp_path / f"train-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS)))
    splits = load(path, channels=1, eval_path=str(path), sample="first", eval_max_examples=2, bank_max_examples=3)
    assert np.array_equal(images(splits), PIXELS)
    assert list(listing(splits).values()) == list(map(str, LABELS))
    assert (splits.queries.indices.tolist(), splits.bank.indices.tolist()) == ([0, 1], [0, 1, 2])


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS},
        {"X": PIXELS[:, None] / 255, "y": LABELS.astype(float)},
        {"train_images": np.stack([PIXELS] * 3, axis=3), "train_labels": LABELS[:, None], "val_images": PIXELS[:1]},
        {"arr_0": PIXELS.astype(np.uint16) * 257, "arr_1": LABELS.astype("S")},
        {"x_train": PIXELS.astype(np.int64), "y_train": LABELS.astype(str)},
    ],
    ids="+".join,
)
def test_npz_files_as_people_save_them(load, tmp_path, arrays):
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    splits = load(tmp_path / "set.npz", channels=1)
    assert np.array_equal(images(splits), PIXELS)
    assert list(listing(splits).values()) == list(map(str, LABELS))


def test_one_npz_file_serves_both_splits(load, tmp_path):
    np.savez(path := tmp_path / "set.npz", x_train=PIXELS[:4], y_train=LABELS[:4], x_test=PIXELS[4:], y_test=[1, 3])
    assert np.array_equal(images(load(path, channels=1, eval_path=str(path)), "queries"), PIXELS[4:])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": np.array([PIXELS[0], None], object)}, "Python objects"),
        ({"images": PIXELS.reshape(6, -1)}, r"shape \(6, 35\), not images"),
        ({"images": PIXELS, "labels": LABELS[:5]}, "Give each image one"),
        ({"images": PIXELS / 127 - 1}, "data.window"),
        ({"a": PIXELS, "b": LABELS}, "holds the arrays a, b. Name one of them in data.fields.image"),
        (idx(PIXELS)[:-3], "ends after 207 of 210 bytes"),
        (struct.pack(">4B3I", 0, 0, 8, 3, 10**9, 28, 28), "more than the limit of 16 GiB"),
        (b'{"text": "words"}', "is not image data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_array_is_refused(load, tmp_path, content, message):
    path = tmp_path / ("set.npz" if isinstance(content, dict) else "set")
    np.savez(path, **content) if isinstance(content, dict) else path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(path)


def test_harness_data_describes_images(tmp_path, capsys):
    arguments = ["loss=ibot", f"data.path='{save(tmp_path, 'cat/a.png', 'cat/b.png', 'dog/c.png')}'"]
    show_data.main(["--json", *arguments])
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], found["examples"], found["classes"], found["skipped"]) == ("folder", 3, 2, 0)
    show_data.main(["loss=ibot"])
    assert "3,000, of which 3,000 have a label" in capsys.readouterr().out
