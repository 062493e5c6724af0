"""SFT and DPO against TRL: whole optimiser steps on the same token ids, with equal losses and gradient norms."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from devices import synchronize
from transformers import TrainerCallback

from harness.config.compose import as_override
from harness.data.examples import TextExample
from harness.distributed.world import World
from harness.models.config import AdapterConfig
from harness.run.build import prepare_data
from harness.run.spec import load_config
from versus.contest import BF16_TOLERANCE, Contest, Side
from versus.engine import CONSTANT_RATE, ONLY_TRAINING, data_name, data_override, trainer_for
from versus.stopwatch import Stopwatch

EXAMPLES = 8  # a step, as TRL has it by default


def contest(loss: str, data: Path | None, *, lora: bool = False) -> Contest:
    job = _job(loss, data) + ["adapter=lora"] * lora
    in_one_pass = partial(Side, memory_target=1 if lora else None)  # smaller passes trade speed for memory
    sides = [
        Side("ours", partial(_ours, job)),
        in_one_pass("TRL, defaults", partial(_trl, job, {}), speed_target=1.3 if lora else 1.5),
        Side("TRL, one example a pass", partial(_trl, job, _in_passes_of(1)), speed_target=1.5),
    ]
    if loss == "sft":
        sides.append(in_one_pass("TRL, padding_free", partial(_trl, job, {"padding_free": True}), speed_target=1))
    else:
        sides.append(Side("TRL, two examples a pass", partial(_trl, job, _in_passes_of(2)), speed_target=1))
    if lora:
        sides.append(Side("ours, one example a pass", partial(_ours, [*job, "collator=single"])))
    return Contest(_title(loss.upper() + " with LoRA" * lora, data), sides, rounds=4, tolerance=2e-3, weighs=lora)


def in_bf16(data: Path | None) -> Contest:
    job = [*_job("sft", data), "train.precision=bf16"]
    sides = [
        Side("ours", partial(_ours, job)),
        Side("TRL, defaults", partial(_trl, job, {"bf16": True})),
        Side("TRL, one example a pass", partial(_trl, job, {"bf16": True, **_in_passes_of(1)})),
    ]
    return Contest(_title("SFT in bfloat16", data), sides, rounds=4, tolerance=BF16_TOLERANCE, needs_bf16=True)


def _title(method: str, data: Path | None) -> str:
    return f"A step of {method} on SmolLM2-135M with {EXAMPLES} examples of {data_name(data)}"


def _job(loss: str, data: Path | None) -> list[str]:
    steps = [f"loader.batch_size={EXAMPLES}", "optim.lr=1e-6", *CONSTANT_RATE, *ONLY_TRAINING]
    return [f"loss={loss}", *steps, *data_override(data)]


def _in_passes_of(examples: int) -> dict[str, int]:
    return {"per_device_train_batch_size": examples, "gradient_accumulation_steps": EXAMPLES // examples}


def _ours(job: list[str], watch: Stopwatch, folder: Path) -> None:
    job = [*job, f"train.steps={watch.laps}", as_override("data.cache_dir", str(folder / "cache"))]
    trainer = trainer_for(job, watch.device)
    reference_seconds = 0.0
    for cache in (folder / "cache").glob("reference-*"):  # DPO scores all its pairs before the first step
        shutil.rmtree(cache)
        synchronize(watch.device)
        began = time.perf_counter()
        with torch.no_grad():
            trainer.loss.start()
        synchronize(watch.device)
        reference_seconds = time.perf_counter() - began
    shares = trainer.training.loader.iterate(trainer.training.plan.steps(watch.laps))
    while watch.start():
        numbers = trainer.train_step(trainer.done + 1, shares).numbers
        watch.stop(reference_seconds / watch.laps, loss=numbers["train/loss"], grad_norm=numbers["train/grad_norm"])


def _trl(job: list[str], changes: dict[str, Any], watch: Stopwatch, folder: Path) -> None:
    import datasets
    import trl

    config = load_config(job)
    context, optim, is_dpo = prepare_data(config, World()), config.optim, config.loss.reads_pairs
    planned = context.training.plan.steps(watch.laps)
    examples = [context.splits.train[position] for step in planned for position in step.positions]
    settings = {
        "output_dir": str(folder / "trl"),
        "use_cpu": watch.device.type == "cpu",
        "bf16": False,
        "gradient_checkpointing": False,
        "learning_rate": optim.lr,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "model_init_kwargs": {"dtype": torch.float32},
        **({"max_length": None} if changes.get("padding_free") else {}),
        **changes,
    }

    class Tokenised(trl.DPOTrainer if is_dpo else trl.SFTTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    arguments = (trl.DPOConfig if is_dpo else trl.SFTConfig)(**settings)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would spread a larger batch over every visible GPU
    trainer = Tokenised(
        model=config.model.name,
        args=arguments,
        train_dataset=datasets.Dataset.from_list([(_as_pair if is_dpo else _as_row)(each) for each in examples]),
        callbacks=[_TrlLaps(watch)],
        peft_config=_lora_config(config.adapter),
    )
    if config.adapter.enabled:  # from our initial values
        ours = context.trainable_model().model.state_dict()
        trainer.model.base_model.model.load_state_dict(
            {name: ours[name] for name in ours if ".lora_" in name}, strict=False
        )
    trainer.train()


def _lora_config(adapter: AdapterConfig) -> Any:
    from peft import LoraConfig

    if not adapter.enabled:
        return None
    return LoraConfig(task_type="CAUSAL_LM", r=adapter.rank, lora_alpha=adapter.alpha, target_modules="all-linear")


def _as_row(example: TextExample) -> dict[str, list[int]]:
    (document,) = example.documents
    labels = [
        token if is_target else -100 for token, is_target in zip(document.ids.tolist(), document.targets, strict=True)
    ]
    return {"input_ids": document.ids.tolist(), "labels": labels}


def _as_pair(example: TextExample) -> dict[str, list[int]]:
    """TRL scores every token of a completion, so it is given only our targets."""
    chosen, rejected = (document.ids[document.targets].tolist() for document in example.documents)
    first = example.documents[0]
    return {"prompt_ids": first.ids[: first.targets.argmax()].tolist(), "chosen_ids": chosen, "rejected_ids": rejected}


class _TrlLaps(TrainerCallback):
    def __init__(self, watch: Stopwatch) -> None:
        self._watch = watch

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._watch.start()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self._watch.stop(loss=logs["loss"], grad_norm=logs["grad_norm"])
            self._watch.start()
