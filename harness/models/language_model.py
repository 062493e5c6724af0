"""A Hugging Face causal language model, as the text losses use it: hidden states and an output matrix."""

from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from harness.data.batch import TextBatch
from harness.data.collators import PackedCollator, SingleCollator
from harness.data.examples import Document, TextExample
from harness.distributed.device import is_cpu, is_simulated
from harness.distributed.tensors import move
from harness.errors import UserError
from harness.models.packing import IMPLEMENTATION, Packing, varlen_path
from harness.models.source import ModelSource


class LanguageModel(nn.Module):
    """Dropout is always off: it would use a per-rank random stream, so results would depend on the layout."""

    def __init__(self, model: Any, name: str) -> None:
        super().__init__()
        self.model = model.eval()
        self.name = name
        self._own_attention = model.config._attn_implementation
        self._may_pack = is_simulated()  # the checks need the weights' values
        heads = model.config.num_attention_heads
        self.varlen = varlen_path(
            heads, getattr(model.config, "num_key_value_heads", None) or heads, head_size(model.config)
        )
        if type(embedding := model.get_input_embeddings()) is nn.Embedding:
            embedding.forward = MethodType(_embed, embedding)  # type: ignore[method-assign]
        self._layer_weights = sum(p.numel() for layer in self.layers for p in layer.parameters() if p.ndim > 1)

    @classmethod
    def load(cls, source: ModelSource, dtype: torch.dtype, device: torch.device, *, packs: bool) -> "LanguageModel":
        model = cls(source.causal_lm(dtype).to(device), source.name)
        model.check(packs=packs)
        return model

    def check(self, *, packs: bool) -> None:
        if is_simulated():
            return
        self.check_plain_head()
        if packs:
            self.check_packing()

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def layers(self) -> list[nn.Module]:
        for module in self.model.base_model.modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers:
                return list(module)
        raise UserError(f"model.name={self.name} has no plain list of decoder layers. Choose another model.")

    @property
    def output_weight(self) -> Tensor:
        """[vocabulary, hidden]"""
        return self.model.get_output_embeddings().weight

    def train(self, mode: bool = True) -> "LanguageModel":
        return super().train(False)

    def forward(self, batch: TextBatch) -> Tensor:
        """The last hidden state, after the final norm, flattened to [rows x width, hidden]."""
        if batch.packed and not self._may_pack:
            raise UserError("A collator made a packed batch without saying so. Set `packs = True` on its class.")
        return self._run(batch, self._packing(batch) if batch.packed else None)

    def wrap_layers(self, *, checkpointed: bool = False, compiled: bool = False) -> None:
        """transformers' own checkpointing works only in training mode, which would bring dropout back."""
        for layer in self.layers:
            forward = MethodType(type(layer).forward, layer)
            inner = torch.compile(forward) if compiled else forward  # inside, or the compiler would skip it all
            layer.forward = partial(checkpoint, inner, use_reentrant=False) if checkpointed else inner

    def forward_flops(self, batch: TextBatch, *, with_padding: bool = False) -> float:
        """The FLOPs of the decoder layers, without halving attention for causality."""
        lengths = batch.segments if with_padding else [span.length for span in batch.spans]
        config = self.config
        window = getattr(config, "sliding_window", None) or max(lengths)
        pairs = sum(length * min(length, window) for length in lengths)
        attention = 4 * pairs * config.num_attention_heads * (head_size(config) + 1) * config.num_hidden_layers
        return 2 * self._layer_weights * (sum(lengths) - batch.repeats) + attention

    @torch.no_grad()
    def check_plain_head(self) -> None:
        """The chunked heads compute logits as hidden @ output_weight.T. Refuse a model that does anything else."""
        batch = move(SingleCollator()([_probe_example(self.config.vocab_size, 0)]), self.output_weight.device)
        ours = self(batch) @ self.output_weight.T  # first, since it selects the model's own attention
        logits = self.model(input_ids=batch.input_ids, use_cache=False).logits[0]
        capped = getattr(self.config, "final_logit_softcapping", None)  # invisible while logits are small
        biased = self.model.get_output_embeddings().bias is not None
        if capped or biased or not _close(ours, logits, tolerance=1e-2):
            raise UserError(
                f"model.name={self.name} scales, caps or biases its logits, which the chunked vocabulary head "
                "cannot represent. Choose a model with a plain output layer, such as Llama, Qwen, Mistral or GPT-2."
            )

    @torch.no_grad()
    def check_packing(self) -> None:
        """Run documents packed and separately, and refuse a model in which one document affects another."""
        first, other_first, second = (_probe_example(self.config.vocab_size, seed) for seed in range(3))
        device, pack = self.output_weight.device, PackedCollator(max_tokens=64, fixed_length=False)
        rows = [
            move(pack([before, second]), device) for before in (first, other_first, _probe_with_shared_prefix(second))
        ]
        packings = [self._packing(row) for row in rows]
        try:
            after_first, after_other, after_shared = (
                self._run(row, packing)[row.spans[1].where] for row, packing in zip(rows, packings, strict=True)
            )
        except (TypeError, ValueError, KeyError, AttributeError, RuntimeError) as error:
            raise self._cannot_pack(str(error)) from error
        apart = self._run(move(SingleCollator()([second]), device), None)
        same = _close(after_first, after_other, tolerance=1e-3) and _close(after_first, apart)
        if not (same and _close(after_shared, apart)):
            raise self._cannot_pack("a document's output changes with the documents before it")

        kinds = set(getattr(self.config, "layer_types", None) or ["sliding_attention"])
        window = getattr(self.config, "sliding_window", None) if "sliding_attention" in kinds else None
        if "chunked_attention" in kinds or (window and window not in packings[0].windows_seen):
            raise self._cannot_pack("its local attention exists only as a mask over the whole row")
        self._may_pack = True

    def _packing(self, batch: TextBatch) -> Packing:
        return Packing.of(batch.segments, batch.shared, batch.input_ids.device, one_call=self.varlen.enabled)

    def _run(self, batch: TextBatch, packing: Packing | None) -> Tensor:
        # Left set after the call, because activation checkpointing runs the layers again in backward.
        self.config._attn_implementation = IMPLEMENTATION if packing else self._own_attention
        computed = batch.shared.distinct if batch.shared else slice(None)
        options = {"position_ids": batch.position_ids[:, computed], "packing": packing} if packing else {}
        output = self.model.base_model(input_ids=batch.input_ids[:, computed], use_cache=False, **options)
        return batch.expand_shared(output.last_hidden_state.flatten(0, 1))

    def _cannot_pack(self, reason: str) -> UserError:
        return UserError(f"model.name={self.name} cannot use collator=packed: {reason}. Use collator=padded.")


def _embed(embedding: nn.Embedding, ids: Tensor) -> Tensor:
    """A CPU would sum a token's gradients in bfloat16. CUDA's kernel sums in float32 by itself."""
    weight = embedding.weight
    if weight.dtype == torch.bfloat16 and weight.requires_grad and torch.is_grad_enabled() and is_cpu(weight.device):
        return nn.functional.embedding(ids, weight.float(), embedding.padding_idx).to(weight.dtype)
    return nn.Embedding.forward(embedding, ids)


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _probe_example(vocabulary: int, seed: int) -> TextExample:
    ids = np.random.default_rng(seed).integers(vocabulary, size=6)
    return TextExample(seed, (Document(ids, np.ones(len(ids), np.bool_)),))


def _probe_with_shared_prefix(example: TextExample) -> TextExample:
    """Shares a prefix with `example` and sorts before it, so that the shared tokens are run as part of it."""
    ids = example.documents[0].ids.copy()
    ids[3:] = 0
    return TextExample(example.index + 1, (Document(ids, example.documents[0].targets),))


def _close(ours: Tensor, theirs: Tensor, tolerance: float | None = None) -> bool:
    if tolerance is None:
        tolerance = 1e-3 if ours.dtype == torch.float32 else 0.1  # bfloat16 rounds by batch shape
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())
