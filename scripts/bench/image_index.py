"""How long a first start and a restart take to list many images, and in how much memory. Linux only.

    scripts/setup && .venv/bin/python scripts/bench/image_index.py [--images 1000000]

The files are hard links to one small image per class, or to one shard, in a temporary folder.
"""

import argparse
import io
import multiprocessing
import os
import re
import tarfile
import tempfile
import time
from pathlib import Path

from PIL import Image

from harness.data.images.load import load_image_data
from harness.run.spec import load_config

PER_CLASS, PER_SHARD = 2000, 10_000


def make_images(root: Path, count: int) -> None:
    with (root / "list.csv").open("w") as manifest:
        manifest.write("path,label,group\n")
        for number in range(count):
            label = f"class{number // PER_CLASS:05}"
            name = f"images/{label}/{number:08}.jpg"
            if number % PER_CLASS == 0:
                (original := root / name).parent.mkdir(parents=True)
                Image.new("RGB", (8, 8)).save(original)
            else:
                os.link(original, f"{root}/{name}")
            manifest.write(f"{name},{label},{number // 10}\n")


def make_shards(root: Path, count: int) -> None:
    """As webdataset writes them, with a pax header for each file, and as `datasets` writes Parquet."""
    import pyarrow.parquet

    Image.new("RGB", (8, 8)).save(content := io.BytesIO(), "JPEG")
    names, image = [f"n{row % 1000:08}_{row:06}" for row in range(PER_SHARD)], content.getvalue()
    with tarfile.open(root / "shard.tar", "w") as archive:
        for row, name in enumerate(names):
            for field, data in (("cls", b"%d" % (row % 1000)), ("jpg", image)):
                member = tarfile.TarInfo(f"{name}.{field}")
                member.size, member.mtime = len(data), 0.5
                archive.addfile(member, io.BytesIO(data))
    rows = [{"image": {"bytes": image, "path": f"{name}.jpg"}, "label": row % 1000} for row, name in enumerate(names)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "shard.parquet", row_group_size=100)
    for kind in ("tar", "parquet"):
        (root / kind).mkdir()
        for number in range(count // PER_SHARD):
            os.link(root / f"shard.{kind}", root / kind / f"{number:05}.{kind}")


def start(root: str, source: str) -> str:
    data = load_config(["loss=ibot", f"data.path='{root}/{source}'", f"data.cache_dir='{root}/cache'"]).data
    started = time.perf_counter()
    splits = load_image_data(data, channels=3)
    assert splits.train[len(splits.train) - 1].read(8) is not None
    seconds = time.perf_counter() - started
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    return f"{splits.summary['examples']:,} images in {seconds:.1f} s; the process's peak is {peak:.0f} MB"


def main() -> None:
    sources = {"images": make_images, "list.csv": make_images, "tar": make_shards, "parquet": make_shards}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        for source, make in sources.items():
            if not Path(root, source).exists():
                make(Path(root), options.images)
            for name in ("first start", "restart"):
                with multiprocessing.get_context("spawn").Pool(1) as fresh:
                    print(f"{source}, {name}: {fresh.apply(start, (root, source))}", flush=True)


if __name__ == "__main__":
    main()
