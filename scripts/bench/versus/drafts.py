"""A draft's forward and backward pass, from the target's features on, against SpecForge and speculators.

The peers load the draft from our exports. Memory is what a pass needs beyond weights and inputs, gradients included.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from harness.data.collators import SingleCollator
from harness.data.examples import Document, TextExample
from harness.distributed.device import choose_fast_paths
from harness.distributed.matmul import reset_onednn
from harness.distributed.tensors import autocast, move
from harness.distributed.world import World
from harness.engine.loss import Step
from harness.losses.draft.export import export_draft
from harness.losses.draft.files import load_draft, save_draft
from harness.losses.draft.loss import DraftLoss
from harness.losses.draft.target import Features, Target
from harness.models.language_model import LanguageModel
from harness.models.source import ModelSource
from harness.run.build import fast_paths
from harness.run.config import Config
from harness.run.spec import load_config
from versus.contest import BF16_TOLERANCE, NO_FAST_PATHS, Contest, Side
from versus.products import products_of
from versus.stopwatch import Stopwatch

NO_DEMO = "data.builtin=passages"  # naming the data gives the defaults of a real run
BLOCK, BASE_SHARE = 7, 0.5
HEADS = {
    "dspark": ["loss.markov_rank=256"],
    "domino": ["loss.emb_dim=256", "loss.gru_hidden_dim=1024", f"loss.lambda_base={BASE_SHARE}"],
    "dflash": [],
}
Pass = Callable[[], dict[str, Tensor]]  # forward and backward; returns what can be compared


@dataclass(frozen=True)
class Work:
    method: str
    tokens: int
    anchors: int
    dtype: torch.dtype = torch.float32  # bfloat16 is autocast, with a target in bfloat16

    def config(self, *overrides: str) -> Config:
        sizes = ["loss.num_layers=2", f"loss.block_size={BLOCK}", f"loss.num_anchors={self.anchors}"]
        return load_config([f"loss={self.method}", NO_DEMO, *sizes, *HEADS[self.method], *overrides])

    def target(self, device: torch.device) -> LanguageModel:
        return LanguageModel.load(ModelSource(self.config().model), self.dtype, device, packs=False)


def contest(method: str, *, tokens: int, anchors: int) -> Contest:
    work, is_dspark = Work(method, tokens, anchors), method == "dspark"
    sides = [
        Side("ours", _side(_ours, work)),
        Side("ours, without fast paths", _side(_ours, work, overrides=[NO_FAST_PATHS])),
        Side("SpecForge", _side(_specforge, work), 4.5 if is_dspark else 2.5, 0.5 if is_dspark else None),
        Side("SpecForge, no recomputation", _side(_specforge, work, objective_chunk_blocks=0), 3 * is_dspark or None),
    ]
    if method == "dflash":
        sides.append(Side("speculators, with its own loss", _side(_speculators, work), 1.5))
    if is_dspark:
        sides.append(Side("our matrix products alone", _side(_products, work), has_results=False))
    return _contest(work, sides)


def in_bf16(method: str, *, tokens: int, anchors: int) -> Contest:
    work = Work(method, tokens, anchors, torch.bfloat16)
    sides = [
        Side("ours", _side(_ours, work)),
        Side("SpecForge", _side(_specforge, work)),
        Side("SpecForge, no recomputation", _side(_specforge, work, objective_chunk_blocks=0)),
    ]
    return replace(_contest(work, sides), tolerance=BF16_TOLERANCE, needs_bf16=True)


def chunk_sizes(method: str, *, tokens: int, anchors: int) -> Contest:
    work = Work(method, tokens, anchors)
    sides = [
        Side(f"loss.chunk_size={size}", _side(_ours, work, overrides=[f"loss.chunk_size={size}"]))
        for size in ("null", 32, 64, 128, 1024)
    ]
    return _contest(work, sides)


def _contest(work: Work, sides: list[Side]) -> Contest:
    title = f"{work.method}: forward and backward in {work.dtype}, {work.tokens:,} tokens, {work.anchors} anchors"
    return Contest(title, sides, rounds=5 if work.tokens < 1000 else 2, weighs=True, prepare=partial(_prepare, work))


def _side(
    build: Callable[..., tuple[nn.Module, Pass]], work: Work, **options: Any
) -> Callable[[Stopwatch, Path], None]:
    return partial(time_pass, partial(build, work, **options))


def _prepare(work: Work, folder: Path) -> None:
    """A new draft, and the real target's features of real text."""
    torch.manual_seed(0)
    source, settings = ModelSource(work.config().model), work.config().loss
    shape = settings.architecture(source)
    (folder / "draft").mkdir()
    (draft := settings.new_draft(shape)).initialise()
    save_draft(folder / "draft", shape, draft.state_dict(), work.anchors, source.name)
    if work.method == "dflash":
        export_draft(folder / "draft", "speculators", source, work.anchors, folder / "speculators", "float32")
    ids = torch.tensor(source.tokenizer(topics["compound"][: 10 * work.tokens]).input_ids[: work.tokens])
    target = Target(work.target(torch.device("cpu")), shape.target_layer_ids, needs_last_state=True)
    taps, last = target.features(_batch(ids))
    anchors = torch.randperm(work.tokens - BLOCK)[: work.anchors].sort().values
    inputs = {"ids": ids, "taps": taps.contiguous(), "last": last.contiguous(), "anchors": anchors}
    save_file(inputs, folder / "inputs.safetensors")


def time_pass(
    build: Callable[[Path, dict[str, Tensor]], tuple[nn.Module, Pass]], watch: Stopwatch, folder: Path
) -> None:
    draft, forward_and_backward = build(folder, move(load_file(folder / "inputs.safetensors"), watch.device))
    while watch.start():
        watch.stop(**forward_and_backward())
        draft.zero_grad()


def choose_paths(loss: DraftLoss, config: Config, world: World, dtype: torch.dtype) -> None:
    """As a run would."""
    reset_onednn()
    choose_fast_paths(fast_paths(loss, world.device), config.train.fast_paths, world, dtype)


def _ours(work: Work, folder: Path, inputs: dict[str, Tensor], overrides: Sequence[str] = ()) -> tuple[nn.Module, Pass]:
    device, config = inputs["ids"].device, work.config(*overrides)
    saved, settings = load_draft(folder / "draft"), config.loss
    draft = settings.new_draft(saved.architecture).to(device)
    draft.load_state_dict(saved.state_dict())
    target = Target(work.target(device), draft.architecture.target_layer_ids, needs_last_state=True)
    loss = DraftLoss(draft, target, settings)
    batch, step = _batch(inputs["ids"].cpu()), Step(1, 100, 0, 0, training=True, world=World(device=device))
    choose_paths(loss, config, step.world, work.dtype)
    anchors, seen = inputs["anchors"].cpu().numpy(), {}
    draft.register_forward_hook(lambda _module, _inputs, hidden: seen.update(hidden=hidden.detach().flatten(0, 1)))

    def run() -> dict[str, Tensor]:
        prepared = move(loss.prepare_anchored(batch, [anchors], step), device)
        with autocast(device, work.dtype):
            terms = loss.objective(prepared.inputs, Features(inputs["taps"], inputs["last"])).terms
        value = sum(numerator / prepared.denominators[term] for term, numerator in terms.items())
        value.backward()
        return {"loss": value, **seen, **gradients_of(draft)}

    return draft, run


def _products(work: Work, folder: Path, inputs: dict[str, Tensor]) -> tuple[nn.Module, Pass]:
    draft, run = _ours(work, folder, inputs)
    return draft, products_of(run, inputs["ids"].device)


def _specforge(work: Work, folder: Path, inputs: dict[str, Tensor], **options: int) -> tuple[nn.Module, Pass]:
    from specforge.algorithms.common import dflash_family_model as objectives
    from specforge.modeling import draft as drafts

    name = {"dspark": "DSpark", "domino": "Domino", "dflash": "DFlash"}[work.method]
    draft = getattr(drafts, f"{name}DraftModel").from_pretrained(folder / "draft", attn_implementation="sdpa").train()
    draft.to(device := inputs["ids"].device)
    target = work.target(device).model.requires_grad_(False)
    objective = getattr(objectives, f"Online{name}Model")(
        draft,
        target.get_output_embeddings(),
        target.get_input_embeddings(),
        json.loads((folder / "draft/config.json").read_text())["dflash_config"]["mask_token_id"],
        block_size=BLOCK,
        num_anchors=work.anchors,
        loss_decay_gamma=work.config().loss.gamma,
        attention_backend="sdpa",
        **({"shift_label": True} if work.method == "domino" else {}),
        **options,
    ).to(device)
    ids, taps, last, anchors = (inputs[key][None] for key in ("ids", "taps", "last", "anchors"))
    objective._sample_anchor_positions = lambda *_: (anchors, torch.ones_like(anchors, dtype=torch.bool))
    extra = {"dspark": [last], "domino": [BASE_SHARE], "dflash": []}[work.method]

    def run() -> dict[str, Tensor]:
        with autocast(device, work.dtype):
            value = objective(ids, taps, torch.ones(ids.shape, device=device), *extra)[0]
        value.backward()
        return {"loss": value, **gradients_of(draft)}

    return draft, run


def _speculators(work: Work, folder: Path, inputs: dict[str, Tensor]) -> tuple[nn.Module, Pass]:
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import core

    config = SpeculatorModelConfig.from_pretrained(folder / "speculators")
    config.transformer_layer_config._attn_implementation = "sdpa"
    draft = SpeculatorModel.from_pretrained(folder / "speculators", config=config).float().train()
    draft.to(device := inputs["ids"].device)
    core.select_anchors = lambda *_: (inputs["anchors"], torch.ones_like(inputs["anchors"], dtype=torch.bool))
    seen: dict[str, Tensor] = {}
    draft.norm.register_forward_hook(lambda _module, _inputs, hidden: seen.update(hidden=hidden.detach()[0]))
    ids, taps, last = (inputs[key][None] for key in ("ids", "taps", "last"))
    options = {"max_anchors": work.anchors, "loss_config": resolve_loss_config("ce", "eager")}

    def run() -> dict[str, Tensor]:
        draft(taps, ids, torch.ones(ids.shape, device=device), last, torch.zeros_like(ids), **options)[1].backward()
        return seen

    return draft, run


def _batch(ids: Tensor) -> Any:
    return SingleCollator()([TextExample(0, (Document(ids.numpy(), np.ones(len(ids), np.bool_)),))])


def gradients_of(draft: nn.Module) -> dict[str, Tensor]:
    return {name: weight.grad for name, weight in draft.named_parameters() if weight.grad is not None}
