"""How long a first start and a restart take to list many images, from a folder and from a manifest.

    scripts/setup && .venv/bin/python scripts/bench/image_index.py [--images 2000000]

The files are hard links to one small image per class, in a temporary folder.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from PIL import Image

from harness.data.images.load import load_image_data
from harness.run.spec import load_config

PER_CLASS = 2000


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, default=2_000_000)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as root:
        make_images(Path(root), count)
        for source in ("images", "list.csv"):
            data = load_config(["loss=ibot", f"data.path='{root}/{source}'", f"data.cache_dir='{root}/cache'"]).data
            for start in ("first start", "restart"):
                wall, cpu = time.perf_counter(), time.process_time()
                splits = load_image_data(data, channels=3)
                assert splits.train[len(splits.train) - 1].read(8) is not None
                wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
                found = "{format}, {examples:,} images".format_map(splits.summary)
                print(f"{found}, {start}: {wall:.1f} s ({cpu:.1f} s of CPU)", flush=True)


if __name__ == "__main__":
    main()
