"""Runs on two ranks: a transformers or TRL `Trainer`, or a plain loop, for each scenario named."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from harness.integrations.loop import LoopDiagnostics
from harness.integrations.transformers import LockstepCallback
from harness.models.tiny import tiny_config, tiny_tokenizer
from harness.trace import scope

DELAY, INTERVAL = 0.04, 10  # seconds, in each of a step's two micro-batches


def trainer_of(folder, fault, kind=Trainer, arguments=TrainingArguments, timeout=300, **options):
    is_slow, config = dist.get_rank() == 1, tiny_config()
    config.num_hidden_layers, config.layer_types = 1, config.layer_types[:1]
    model, calls = AutoModelForCausalLM.from_config(config), []

    def collate(examples):
        time.sleep(DELAY * (fault == "data" and is_slow))
        ids = torch.tensor([example["input_ids"] for example in examples])
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    def compute(*_):
        calls.append(None)
        time.sleep(DELAY * (fault == "device" and is_slow) + 1000 * (fault == "hang" and is_slow and len(calls) > 4))
        if fault == "raises" and len(calls) > 4:
            raise ZeroDivisionError

    model.model.norm.register_forward_hook(compute)
    settings = {"max_steps": 2 * INTERVAL, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"logging_steps": 3, "save_steps": 15, "eval_strategy": "steps", "eval_steps": 7, "disable_tqdm": True}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "wandb" if folder.name == "data" else "none"}
    examples = [{"input_ids": [5 + number] * 8} for number in range(56)]  # an epoch is 7 steps
    if kind is not Trainer:
        from datasets import Dataset

        examples = Dataset.from_list(examples)
    callback = LockstepCallback(folder, interval=INTERVAL, warmup=1, timeout=timeout)
    return kind(
        model,
        arguments(str(folder / "output"), **settings),
        data_collator=collate,
        train_dataset=examples,
        eval_dataset=examples.select(range(4)) if kind is not Trainer else examples[:4],
        callbacks=[callback],
        **options,
    )


def plain_loop(folder, *, sharded):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if sharded:
        for unit in (*model, model):
            fully_shard(unit)
    model = model if sharded else DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tracers = {"dep_gen_step": 3, "scope_stats_steps": [4]}
    # In its second step DDP rebuilds its buckets, and the wait for that cannot be told from computing.
    with LoopDiagnostics(folder, model, interval=INTERVAL + 3, warmup=2, **tracers) as diagnostics:
        for batch in diagnostics.steps([torch.ones(2, 4)] * (2 * INTERVAL + 6)):
            time.sleep(DELAY * dist.get_rank())
            with scope("forward"):
                loss = model(batch).square().sum()
            dist.all_reduce(loss.detach().clone())
            with scope("backward"):
                loss.backward()
            with scope("optimizer"):
                optimizer.step()
                optimizer.zero_grad()


def main(root, *names):
    dist.init_process_group("gloo")
    all_reduce = dist.all_reduce
    for name in names:
        match name.split("-"):
            case ["loop", layout]:
                plain_loop(root / name, sharded=layout == "fsdp")
            case ["trl", fault]:
                from trl import SFTConfig, SFTTrainer

                trainer_of(root / name, fault, SFTTrainer, SFTConfig, processing_class=tiny_tokenizer()).train()
            case ["resumed"]:
                trainer_of(root / name, None).train()
                dist.barrier()
                trainer_of(root / name, None).train(resume_from_checkpoint=str(root / name / "output/checkpoint-15"))
            case ["raises"]:
                try:
                    trainer_of(root / name, name, timeout=1).train()
                except ZeroDivisionError:
                    time.sleep(7)  # as in a notebook: the watchdog must not end the process
                    return
            case [fault]:
                trainer_of(root / name, fault, timeout=3 if fault == "hang" else 300).train()
        assert dist.all_reduce is all_reduce
        if wandb := sys.modules.get("wandb"):
            wandb.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
