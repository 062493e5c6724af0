"""EAGLE-3's training-time test, forward and backward from the target's features on, against SpecForge.

Both train the output matrix, as SpecForge does, and score the same rows. Memory is as in `drafts.py`.
"""

from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.data.batch import TextBatch
from harness.data.collators import SingleCollator
from harness.data.examples import Document, TextExample
from harness.distributed.tensors import move
from harness.distributed.world import World
from harness.engine.loss import Step
from harness.losses.draft.export import export_draft
from harness.losses.draft.files import load_draft, save_draft
from harness.losses.draft.loss import DraftLoss
from harness.losses.draft.target import Features, Target
from harness.models.language_model import LanguageModel
from harness.models.source import ModelSource
from harness.run.spec import load_config
from versus.contest import NO_FAST_PATHS, Contest, Side
from versus.drafts import NO_DEMO, Pass, choose_paths, gradients_of, time_pass
from versus.specforge_eagle3 import load_objective, shifted

DRAFT_TOKENS = 32_000
JOB = ["loss=eagle3", NO_DEMO, "loss.train_lm_head=true", f"loss.draft_vocab_size={DRAFT_TOKENS}"]


def contest(*, tokens: int, prompt: int) -> Contest:
    sides = [
        Side("ours", partial(time_pass, partial(_ours, JOB))),
        Side("ours, without fast paths", partial(time_pass, partial(_ours, [*JOB, NO_FAST_PATHS]))),
        Side("SpecForge", partial(time_pass, _specforge), 2, 0.5),
    ]
    title = f"eagle3: forward and backward, {tokens:,} tokens of which {prompt} are the prompt"
    return Contest(title, sides, rounds=3, weighs=True, prepare=partial(_prepare, tokens, prompt))


def _target(device: torch.device, layers: tuple[int, ...]) -> Target:
    model = LanguageModel.load(ModelSource(load_config(JOB).model), torch.float32, device, packs=False)
    return Target(model, layers, needs_last_state=True)


@torch.no_grad()
def _prepare(tokens: int, prompt: int, folder: Path) -> None:
    torch.manual_seed(0)
    settings, source = (config := load_config(JOB)).loss, ModelSource(config.model)
    draft = settings.new_draft(shape := settings.architecture(source))
    draft.initialise()  # its vocabulary is the first tokens
    (folder / "draft").mkdir()
    save_draft(folder / "draft", shape, draft.state_dict(), None, source.name)
    export_draft(folder / "draft", "sglang", source, None, folder / "sglang", "float32")

    ids = torch.tensor(source.tokenizer(topics["compound"][: 10 * tokens]).input_ids[:tokens])
    target = _target(torch.device("cpu"), shape.target_layer_ids)
    taps, last = target.features(_batch(ids, torch.ones(tokens, dtype=torch.bool)))
    logits = target.head.logits(last)
    mask = (torch.arange(tokens) >= prompt) & (logits.argmax(dim=1) < DRAFT_TOKENS).roll(1)  # as SpecForge counts
    entropy = torch.special.entr(logits[:, :DRAFT_TOKENS].softmax(dim=1)).sum(dim=1)[mask.roll(-1)].sum()
    inputs = {"ids": ids, "taps": taps.contiguous(), "last": last.contiguous(), "mask": mask, "entropy": entropy}
    save_file(inputs, folder / "inputs.safetensors")


def _ours(job: list[str], folder: Path, inputs: dict[str, Tensor]) -> tuple[nn.Module, Pass]:
    device, saved, settings = inputs["ids"].device, load_draft(folder / "draft"), load_config(JOB).loss
    draft = settings.new_draft(shape := saved.architecture).to(device)
    draft.load_state_dict(saved.state_dict())
    loss = DraftLoss(draft, _target(device, shape.target_layer_ids), settings)
    batch, step = _batch(inputs["ids"], inputs["mask"]), Step(1, 100, 0, 0, training=True, world=World(device=device))
    choose_paths(loss, load_config(job), step.world, torch.float32)
    anchors = np.arange(int(inputs["mask"].int().argmax()) - shape.block_size, len(inputs["ids"]) - 1)

    def run() -> dict[str, Tensor]:
        prepared = move(loss.prepare_anchored(batch, [anchors], step), device)
        value = loss.objective(prepared.inputs, Features(inputs["taps"], inputs["last"])).terms["tokens"]
        (value / len(inputs["ids"])).backward()
        return {"loss": value, **gradients_of(draft)}

    return draft, run


def _specforge(folder: Path, inputs: dict[str, Tensor]) -> tuple[nn.Module, Pass]:
    """With its compact teacher, which like ours starts from the last hidden state."""
    ids, settings = inputs["ids"], load_config(JOB).loss
    target = _target(ids.device, (0,))
    objective = load_objective(folder / "sglang", target.embedding_weight, settings.ttt_steps)
    counted, weights = (
        shifted(inputs["mask"].long(), 2),
        [settings.step_decay**step for step in range(settings.ttt_steps)],
    )
    teacher = {"target_hidden_for_compact": shifted(inputs["last"], 1), "target_head_weight": target.output_weight}

    def run() -> dict[str, Tensor]:
        rows = shifted(ids, 1), torch.ones_like(counted), None, counted[..., None], inputs["taps"][None]
        value = sum(weight * loss for weight, loss in zip(weights, objective(*rows, **teacher)[0], strict=True))
        value.backward()
        return {"loss": value * len(ids) - sum(weights) * inputs["entropy"], **gradients_of(objective.draft_model)}

    return objective.draft_model, run


def _batch(ids: Tensor, mask: Tensor) -> TextBatch:
    return SingleCollator()([TextExample(0, (Document(ids.cpu().numpy(), mask.cpu().numpy()),))])
