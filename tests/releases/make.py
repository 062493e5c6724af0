"""Makes a release's fixtures with that release's own code: python tests/releases/make.py COMMIT

The archive holds small runs as the release left them, their inputs, the release's examples/own, and `expected.json`:
what the release itself got by resuming, exporting, decoding and comparing copies of those runs.
"""

import csv
import hashlib
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
RECORDED_ROOT = Path("/tmp/lockstep-fixtures")  # the working directory that the runs record

COMMON = ["train.steps=6", "eval.every=3", "checkpoint.keep=1", "data.cache_dir=cache", "wandb.mode=disabled"]
TEXT = ["model.name=model", "loader.batch_size=3", "data.eval_fraction=0.2"]
CHATS = [*TEXT, "data.path=chats.jsonl"]
IMAGES = [
    *("data.path=images.npz", "loader.batch_size=4", "collator.local_crops=2", "loss.probe.steps=5"),
    *("model.vit.width=16", "model.vit.depth=1", "model.vit.heads=2", "model.vit.image_size=16"),
    *("loss.head.prototypes=16", "loss.head.hidden=16", "loss.head.bottleneck=8", "loss.monitor_images=8"),
]
STOPPED = {
    "draft": ["loss=dspark", "loss.markov_rank=4", *CHATS],
    "ibot": ["loss=ibot", *IMAGES],
    "dpo": ["loss=dpo", *TEXT, "data.path=pairs.jsonl", "optim.lr=1e-3"],
    "fsdp": ["loss=sft", "parallel=fsdp", "collator=padded", *CHATS],
    "own": ["--config-dir", "own-code/conf", "loss=focal", "collator=single", *CHATS],
}
# Their data holds what the release read wrongly: Alpaca's history, Python literals in cells, and a Zstandard file.
MISREAD = {
    "alpaca": ["loss=sft", *TEXT, "data.path=history.jsonl"],
    "cells": ["loss=dpo", *TEXT, "data.path=cells.csv"],
    "folder": ["loss=dflash", *TEXT, "data.path=shards"],
}
FINISHED = ["loss=domino", "loss.gru_hidden_dim=8", "loss.emb_dim=4", "diag.straggler.interval=6", *CHATS]
SWEEP = ["-m", "loss=sft", "seed=0,1,2", *CHATS, *COMMON, "hydra.sweep.dir=sweep"]
DECODE = ["--json", "--show", "--limit", "2", "--max-new-tokens", "8"]


def numbers(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key.startswith(("step", "train/", "eval/"))} for row in rows]


def tensor_digests(folder):
    from safetensors.numpy import load_file

    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    return {name: hashlib.sha256(tensor.tobytes()).hexdigest()[:16] for name, tensor in sorted(tensors.items())}


def public_api():
    """Each public name, with the attributes of a class and the parameters of whatever can be called."""
    from harness import api
    from harness.data.loader_config import CollatorConfig
    from harness.diag.watch import StragglerWatch
    from harness.losses.config import LossConfig
    from harness.losses.ibot.sinkhorn import sinkhorn

    things = {name: getattr(api, name) for name in api.__all__}
    things |= {thing.__name__: thing for thing in (CollatorConfig, LossConfig, StragglerWatch, sinkhorn)}
    for name, thing in list(things.items()):
        ours = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("harness.")]
        members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
        things |= {f"{name}.{each}": getattr(thing, each, None) for each in members if not each.startswith("_")}
    return {
        name: [each for each in inspect.signature(thing).parameters if not each.startswith("_")]
        if inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, Exception))
        else []
        for name, thing in sorted(things.items())
    }


def write_inputs():
    import numpy as np
    import torch
    from transformers import Qwen3Config, Qwen3ForCausalLM
    from xopen import xopen

    from harness.models.tiny import tiny_tokenizer

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "head_dim": 8, "vocab_size": 260}
    config = Qwen3Config(**sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3, eos_token_id=2)
    Qwen3ForCausalLM(config).save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    sums = [(f"{n} + {n}?", f"It is {2 * n}{'!' * (n % 5)}") for n in range(20)]
    for name, records in {
        "chats": [{"prompt": question, "completion": answer} for question, answer in sums],
        "pairs": [{"prompt": question, "chosen": answer, "rejected": "No idea."} for question, answer in sums],
    }.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    history = [{"instruction": question, "output": answer, "history": [["Hi", "Hello"]]} for question, answer in sums]
    Path("history.jsonl").write_text("".join(json.dumps(record) + "\n" for record in history))
    cells = [
        [question, *([{"role": "assistant", "content": text}] for text in (answer, "No"))] for question, answer in sums
    ]
    with Path("cells.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], *cells])
    Path("shards").mkdir()
    shutil.copy("chats.jsonl", "shards/a.jsonl")
    with xopen("shards/b.jsonl.zst", "w") as file:
        file.write(json.dumps({"prompt": "Hi", "completion": "Hello"}) + "\n")
    images = np.random.default_rng(0).integers(256, size=(24, 4, 4, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    np.savez_compressed("images.npz", images=images, labels=np.arange(24) % 2)


def train(ranks, *arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    return subprocess.Popen([sys.executable, *torchrun, "-m", "harness.train", *arguments])


def harness(*arguments):
    command = [sys.executable, "-c", "from harness.cli.main import main; main()", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def make_runs():
    for name, overrides in (STOPPED | MISREAD).items():
        assert train(2, *overrides, *COMMON, "train.stop_after=3", f"hydra.run.dir={name}").wait() == 0
    assert train(2, *FINISHED, *COMMON, "hydra.run.dir=finished").wait() == 0
    sweep = train(1, *SWEEP, "checkpoint.every=2", "diag.fault.kind=data", "diag.fault.size=1")
    while not Path("sweep/1/checkpoints/step-000002").exists():
        assert sweep.poll() is None
        time.sleep(0.1)
    sweep.send_signal(signal.SIGKILL)
    sweep.wait()


def expected_results():
    expected = {"api": public_api(), "exports": {}, "decoded": {}, "resumed": {}}
    for name in (*STOPPED, *MISREAD, "finished"):
        harness("export", name, "--output", f"{name}-export")
        expected["exports"][name] = tensor_digests(Path(f"{name}-export"))
    for name in ("draft", "finished"):
        expected["decoded"][name] = json.loads(harness("decode", name, *DECODE))
    expected["compared"] = json.loads(harness("compare", "--json", "--margin", "1000", "draft", "finished"))
    expected["data"] = json.loads(harness("data", "--json", "loss=sft", *CHATS, *COMMON))
    for name in STOPPED:
        assert train(2, f"resume={name}").wait() == 0
        expected["resumed"][name] = numbers(Path(name))
    assert train(1, *SWEEP).wait() == 0
    expected["sweep"] = [numbers(Path("sweep", str(job))) for job in range(3)]
    return expected


def main(commit):
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        release, kept = Path(folder, "release"), Path(folder, "fixtures")
        subprocess.run(["git", "clone", "--quiet", HERE.parents[1], release], check=True)
        subprocess.run(["git", "-C", release, "checkout", "--quiet", commit], check=True)
        os.environ |= {"PYTHONPATH": str(release), "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        sys.path.insert(0, str(release))
        RECORDED_ROOT.mkdir()
        os.chdir(RECORDED_ROOT)
        shutil.copytree(release / "examples" / "own", "own-code")
        write_inputs()
        make_runs()
        shutil.copytree(RECORDED_ROOT, kept)
        (kept / "expected.json").write_text(json.dumps(expected_results(), indent=1))
        with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as archive:
            archive.add(kept, ".")
    shutil.rmtree(RECORDED_ROOT)


if __name__ == "__main__":
    main(sys.argv[1])
