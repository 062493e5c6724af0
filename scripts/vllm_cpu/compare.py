"""Compares `target=vllm` with a local target: states, logits, greedy answers, and the losses of a short run.

Usage: python -m scripts.vllm_cpu.compare URL [OVERRIDES]
"""

import sys
from types import SimpleNamespace
from typing import Any

import torch

from harness.distributed.world import World
from harness.generation.prompts import held_out_prompts
from harness.run.build import build_trainer, prepare_data
from harness.run.spec import load_config

SHORT = ["train.steps=2", "loader.batch_size=2", "data.eval_max_examples=2", "loss.decode_tokens=12"]


def measure(overrides: list[str]) -> dict[str, Any]:
    config, numbers = load_config([*SHORT, *overrides]), []
    context = prepare_data(config, World())
    trainer = build_trainer(config, context)
    target, (batch, *_) = trainer.loss.target, context.training.loader.collate([context.splits.train[0]])
    features, prompts = target.features(batch), list(held_out_prompts(context.splits.eval))
    answers = target.answerer(context, "")(prompts, [12] * len(prompts))
    trainer.fit([SimpleNamespace(on_step=lambda record: numbers.append(record.numbers))])
    losses = [each[key] for each in numbers for key in ("train/loss", "eval/loss") if key in each]
    found = {"taps": features.layer_states, "losses": torch.tensor(losses, dtype=torch.float64)[:, None]}
    if features.last.numel():
        found |= {"last state": features.last, "logits": target.head.logits(features.last)}
    return found | {"answers": answers}


if __name__ == "__main__":
    url, *overrides = sys.argv[1:]
    served, local = measure([*overrides, "target=vllm", f"target.url={url}"]), measure(overrides)
    print("same answers:", served.pop("answers") == local.pop("answers"))
    for name, expected in local.items():
        errors = (served[name] - expected).norm(dim=-1) / expected.norm(dim=-1)
        print(f"{name}: the largest relative difference of a row is {errors.max():.1e}")
