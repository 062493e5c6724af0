"""Tries one family as a user would, on a tiny random model, and compares each result with transformers' own."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from harness.distributed.world import World
from harness.engine.metrics import MetricAccumulator
from harness.engine.trainer import Trainer
from harness.errors import UserError
from harness.models.language_model import LanguageModel
from harness.models.probes import first_line
from harness.models.tiny import tiny_tokenizer
from harness.run.build import build_trainer, prepare_data
from harness.run.spec import load_config
from scripts.families.decoding import check_lossless
from scripts.families.shrink import WINDOW, tiny_model

TOLERANCE = 1e-4  # relative to the norm of the whole result
_LENGTHS = [5 * WINDOW, 3 * WINDOW + 1, WINDOW + 3, 5]


class MismatchError(AssertionError):
    """Lockstep gave a result, and it is not the model's own."""


@dataclass
class Result:
    family: str
    outcomes: dict[str, str] = field(default_factory=dict)  # by check: ok, refused, wrong, crashed or not built
    reasons: dict[str, str] = field(default_factory=dict)
    collator: str = ""  # the one that Lockstep uses when asked to pack

    def attempt(self, check: str, run: Callable[[], None]) -> bool:
        try:
            run()
            self.outcomes[check] = "ok"
        except Exception as error:  # any of them is a finding
            outcome = "refused" if isinstance(error, UserError) else "crashed"
            self.outcomes[check] = "wrong" if isinstance(error, AssertionError) else outcome
            self.reasons[check] = first_line(error)
        return self.outcomes[check] == "ok"


class Trial:
    def __init__(self, family: str, folder: Path) -> None:
        self.result, self._folder = Result(family), folder

    def run(self) -> Result:
        result = self.result
        if not result.attempt("training", self._save_model):
            result.outcomes["training"] = "not built"
        elif result.attempt("training", self._training):
            result.attempt("export", self._export)
            result.attempt("lora", self._lora)
            result.attempt("decoding", self._decoding)
        return result

    def _save_model(self) -> None:
        model = tiny_model(self.result.family)
        model.save_pretrained(self._folder / "model")
        tiny_tokenizer().save_pretrained(self._folder / "model")
        self._own = type(model).from_pretrained(self._folder / "model")
        letters = random.Random(0).choices
        texts = ["abc" + "".join(letters("abcdefghijklmnopqrstuvwxyz", k=length)) for length in _LENGTHS]
        (self._folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def _trainer(self, *overrides: str) -> Trainer:
        paths = {
            "model.name": "model",
            "data.path": "text.jsonl",
            "data.eval_path": "text.jsonl",
            "data.cache_dir": "c",
        }
        common = [f"{key}='{self._folder / name}'" for key, name in paths.items()]
        config = load_config(
            ["loss=sft", "loss.samples=0", *common, "data.max_length=64", "loader.batch_size=4", *overrides]
        )
        return build_trainer(config, prepare_data(config, World()))

    def _training(self) -> None:
        """The loss and the gradient, with packed rows if Lockstep chooses them, and with padded ones."""
        expected = None
        for overrides in (["loader.micro_batch_size=3"], ["collator=padded", "loss.activation_checkpointing=true"]):
            self._sft = trainer = self._trainer(*overrides)
            kind = type(trainer.training.loader.collator).__name__.removesuffix("Collator").lower()
            self.result.collator = self.result.collator or kind
            expected = expected or self._own_step(trainer)
            loss = _one_step(trainer)
            ours = dict(trainer.loss.model.model.named_parameters())
            gradient = [_gradient(ours.get(name), weight) for name, weight in self._own.named_parameters()]
            _compare("loss", loss, expected[0])
            _compare("gradient", torch.cat(gradient), expected[1])

    def _own_step(self, trainer: Trainer) -> tuple[Tensor, Tensor]:
        """Each document alone, and the balance loss of them all."""
        data, model = trainer.training.loader.dataset, self._own
        self._rows = rows = [torch.tensor(data[n].documents[0].ids, dtype=torch.int64) for n in range(len(data))]
        sums = [cross_entropy(_logits(model, ids)[:-1], ids[1:], reduction="sum") for ids in rows]
        loss = sum(sums) / sum(len(ids) - 1 for ids in rows)
        if trainer.loss.balance:
            ids, mask = (pad_sequence(each, batch_first=True) for each in (rows, list(map(torch.ones_like, rows))))
            inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids, "use_cache": False}
            loss = (
                loss
                + model(**inputs, output_router_logits=True).loss
                - model(**inputs, output_router_logits=False).loss
            )
        loss.backward()
        return loss.detach(), torch.cat([_gradient(weight, weight) for weight in model.parameters()])

    def _export(self) -> None:
        loss, folder = self._sft.loss, self._folder / "export"
        folder.mkdir()
        loss.export(loss.state_dict(), folder)
        loaded, report = type(self._own).from_pretrained(folder, output_loading_info=True)
        if report["missing_keys"] or report["unexpected_keys"]:
            raise MismatchError(f"the export does not load whole: {report}")
        _compare(
            "exported weights", *(torch.cat([*map(torch.flatten, each.parameters())]) for each in (loaded, self._own))
        )
        _compare("export's logits", _logits(loaded, self._rows[0]), _logits(self._own, self._rows[0]))

    def _lora(self) -> None:
        from peft import PeftModel

        trainer, folder = self._trainer("adapter=lora", "optim.lr=1e-2", "optim.warmup=0"), self._folder / "adapter"
        _one_step(trainer, update=True)
        folder.mkdir()
        trainer.loss.export(trainer.loss.state_dict(), folder)
        loaded = PeftModel.from_pretrained(type(self._own).from_pretrained(self._folder / "model"), folder)
        ours = _logits(trainer.loss.model.model, self._rows[0])
        if torch.allclose(ours, _logits(self._own, self._rows[0])):
            raise MismatchError("the adapter changes nothing")
        _compare("adapter's logits", _logits(loaded.base_model.model, self._rows[0]), ours)

    def _decoding(self) -> None:
        cpu = torch.device("cpu")
        check_lossless(LanguageModel.load(self._sft.loss.model.source, torch.float32, cpu, packs=False))


def _one_step(trainer: Trainer, *, update: bool = False) -> Tensor:
    (share,), metrics = trainer.training.loader.iterate(trainer.training.plan.steps(1)), MetricAccumulator()
    trainer.accumulate(step := trainer.step_at(1, share), share, metrics)
    if update:
        trainer.update(step)
    return torch.tensor(metrics.means(trainer.world).as_numbers()["loss"])


def _logits(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids[None], use_cache=False).logits[0]


def _gradient(weight: Tensor | None, like: Tensor) -> Tensor:
    return (torch.zeros_like(like) if weight is None or weight.grad is None else weight.grad).flatten()


def _compare(what: str, ours: Tensor, theirs: Tensor) -> None:
    if not (error := ((ours - theirs).norm() / theirs.norm()).item()) <= TOLERANCE:
        raise MismatchError(f"the {what} differs by {error:.2g}")
