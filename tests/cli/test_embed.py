"""From shards to features on two ranks: Gram anchoring across a resume and `init_from`, then `harness embed`."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from harness.cli.main import main
from harness.data.images.arrays import patterns
from tests.support.launch import TRAIN, read_lines, run_ranks
from tests.support.vision import encoded, write_tar

RUN = ["loss=ibot", "model.vit={width:16,depth:2,heads:2,rope:true,registers:1}", "data.path='s-{0..1}.tar'"]
RUN += ["loader.batch_size=5", "train.steps=6", "collator.local_crops=1", "loss.probe.steps=0", "wandb.mode=disabled"]
GRAM = ["loss.gram={weight:2,start:2,snapshot:1,refresh_every:2}", "collator.frozen_size=48", "optim.lr=1e-2"]
PHOTOS = [Image.fromarray(pixels) for pixels in patterns().pixels[:14]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embed")
    files = [
        each for n, photo in enumerate(PHOTOS) for each in ((f"{n}.png", encoded(photo)), (f"{n}.cls", b"%d" % (n % 2)))
    ]
    write_tar(folder / "s-0.tar", files[:10])
    write_tar(folder / "s-1.tar", files[10:])
    run_ranks(2, TRAIN, *RUN, *GRAM, "parallel=fsdp", "checkpoint.every=3", "hydra.run.dir=run", cwd=folder)
    return folder


def column(run, name):
    return [row.get(name) for row in read_lines(run / "metrics.jsonl")[1:]]


def embed(run, output, *arguments):
    main(["embed", str(run), "--output", str(output), *arguments])
    return dict(np.load(output))


def test_the_features_are_those_of_the_export_for_every_image(folder, tmp_path):
    export = folder / "run/export"
    with torch.no_grad():
        pixels = AutoImageProcessor.from_pretrained(export)(PHOTOS, return_tensors="pt")
        tokens = AutoModel.from_pretrained(export)(**pixels).last_hidden_state.numpy()
    wanted = {"cls": tokens[:, 0], "mean": tokens[:, 2:].mean(1), "patches": tokens[:, 2:].reshape(14, 4, 4, 16)}
    for kind, features in wanted.items():
        found = embed(folder / "run", tmp_path / f"{kind}.npz", "--tokens", kind, "--batch-size", "4")
        np.testing.assert_allclose(found["features"], features, atol=1e-5)
    assert found["names"].tolist() == [f"{folder}/s-{int(n > 4)}.tar:{n}.png" for n in range(14)]
    assert found["labels"].tolist() == ["0", "1"] * 7
    earlier = embed(folder / "run/checkpoints/step-000003", tmp_path / "earlier.npz")["features"]
    assert 0 < np.abs(earlier - wanted["cls"]).mean() < 0.5


def test_other_images_of_which_one_is_broken(folder, tmp_path, capsys):
    for name in ("é.png", "b.png"):
        PHOTOS[0].save(tmp_path / name)
    (tmp_path / "c.png").write_text("no image")
    other = [f"data.path='{tmp_path}'", "data.check_up_to=0", "--batch-size", "1"]
    with pytest.raises(SystemExit):
        embed(folder / "run", tmp_path / "a.npz", *other)
    assert "c.png is not an image" in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 3
    found = embed(folder / "run", tmp_path / "a.npz", *other, "data.skip_broken=true", "collator.global_size=48")
    assert (found["features"].shape, found["labels"].tolist()) == ((2, 16), ["", ""])
    assert found["names"].tolist() == [f"{tmp_path}/{name}" for name in ("b.png", "é.png")]
    assert "Skipped 1 broken" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "override", "words"),
    [
        ("s-0.tar", "train.device=cpu", "exists"),
        ("a.csv", "train.device=cpu", ".npz"),
        ("a.npz", "data.limit=3", "does not apply"),
    ],
)
def test_refusals(folder, capsys, output, override, words):
    with pytest.raises(SystemExit):
        embed(folder / "run", folder / output, override)
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_the_gram_teacher_survives_a_resume_on_another_layout(folder):
    run_ranks(1, TRAIN, *RUN, *GRAM, "train.stop_after=3", "hydra.run.dir=cut", cwd=folder)
    run_ranks(2, TRAIN, "resume=cut", "parallel=fsdp", cwd=folder)
    whole = column(folder / "run", "train/gram")
    assert [value is None for value in whole] == [True] * 2 + [False] * 4
    assert column(folder / "cut", "train/gram")[2:] == pytest.approx(whole[2:], rel=1e-3)


@pytest.mark.slow
def test_gram_anchoring_can_be_dropped_and_added_by_init_from(folder):
    run_ranks(1, TRAIN, *RUN, "init_from=run", "hydra.run.dir=without", cwd=folder)
    still = ["optim.lr=0", "collator.masks.share=0", "loss.rope.rescale=1", "loss.gram.weight=1"]
    run_ranks(2, TRAIN, *RUN, *still, "init_from=without", "loss.gram.model=run", "hydra.run.dir=with", cwd=folder)
    assert all(value > 0 for value in column(folder / "with", "train/gram"))
