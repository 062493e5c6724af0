"""A Hugging Face causal language model, as the text losses use it: hidden states and an output layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from harness.data.batch import TextBatch
from harness.distributed.device import is_cpu, is_simulated
from harness.errors import UserError
from harness.models import probes, structure
from harness.models.head import OutputHead, logit_cap
from harness.models.packing import IMPLEMENTATION, Packing, varlen_path
from harness.models.routing import Routers
from harness.models.source import ModelSource
from harness.models.structure import head_size


class _OutputLayerReachedError(Exception):
    """Stops the model's own forward pass before it computes logits for every position."""


class LanguageModel(nn.Module):
    """Dropout is always off: it would use a per-rank random stream, so results would depend on the layout."""

    def __init__(self, model: Any, name: str, *, packs: bool = True) -> None:
        super().__init__()
        output = model.get_output_embeddings()
        if not isinstance(output, nn.Linear) or dict(output.named_parameters()).keys() - {"weight", "bias"}:
            raise _unsupported(name, model, "its output layer is not a plain linear one")
        self.model = model.eval()
        self.name = name
        self.routers = Routers.of(model)
        self.cap = logit_cap(self.config)
        self.logit_rule = probes.LogitRule()
        self._own_attention = self.config._attn_implementation
        self._may_pack = is_simulated()  # the checks need the weights' values
        heads, key_heads = structure.attention_heads(self.config), structure.key_heads(self.config)
        self.varlen = varlen_path(heads, key_heads, head_size(self.config)) if packs else None
        if type(embedding := model.get_input_embeddings()) is nn.Embedding:
            embedding.forward = MethodType(_embed, embedding)  # type: ignore[method-assign]
        self._weights_per_token = sum(map(self._active_weights, self.layers))

    @classmethod
    def load(cls, source: ModelSource, dtype: torch.dtype, device: torch.device, *, packs: bool) -> Self:
        model = cls(source.causal_lm(dtype).to(device), source.name, packs=packs)
        model.check(packs=packs)
        model.freeze_unused()
        return model

    @property
    def config(self) -> Any:
        return structure.text_config(self.model.config)

    @cached_property
    def layers(self) -> list[nn.Module]:
        return structure.decoder_layers(self.model)

    @property
    def head(self) -> OutputHead:
        layer, (scale, kept) = self.model.get_output_embeddings(), self.logit_rule
        weight, bias = layer.weight, layer.bias if layer.bias is None or scale == 1 else scale * layer.bias
        if kept:
            weight, bias = weight[:kept], None if bias is None else bias[:kept]
        return OutputHead(weight, bias, self.cap)

    @property
    def output_weight(self) -> Tensor:
        """[vocabulary, hidden], of a model whose logits are hidden @ output_weight.T."""
        if (head := self.head).bias is not None or head.cap:
            raise UserError(
                f"{self.name} caps or biases its logits, so they are no product with `output_weight`. "
                "In the loss, use `model.logits(hidden)`."
            )
        return head.weight

    @property
    def device(self) -> torch.device:
        return self.model.get_output_embeddings().weight.device

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, batch: TextBatch) -> Tensor:
        """The input of the output layer, flattened to [rows x width, hidden]."""
        if batch.packed and not self._may_pack:
            raise UserError("A collator made a packed batch without saying so. Set `packs = True` on its class.")
        return self._run(batch, self._packing(batch) if batch.packed else None)

    def logits(self, hidden: Tensor) -> Tensor:
        """With the model's own scale, bias and cap."""
        return self.head.logits(hidden)

    def hidden_states(self, **inputs: Any) -> Tensor:
        """The input of the output layer, times any logit scale, for these arguments of the transformers model."""
        reached: list[Tensor] = []

        def stop(_layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            reached.append(arguments[0])
            raise _OutputLayerReachedError

        try:
            with self.model.get_output_embeddings().register_forward_pre_hook(stop), self._attention_for(inputs):
                self.model(**inputs)
        except _OutputLayerReachedError:
            return reached.pop() if (scale := self.logit_rule.scale) == 1 else scale * reached.pop()
        raise _unsupported(self.name, self.model, "it computes logits without calling its output layer")

    def shard_units(self) -> list[nn.Module]:
        return structure.separable_layers(self.model)

    def wrap_layers(self, *, checkpointed: bool = False, compiled: bool = False) -> None:
        """transformers' own checkpointing works only in training mode, which would bring dropout back."""

        def rerunnable(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            with self._attention_for(options):
                return forward(*arguments, **options)

        for layer in self.layers:
            forward = MethodType(type(layer).forward, layer)
            inner = torch.compile(forward) if compiled else forward  # inside, or the compiler would skip it all
            layer.forward = partial(checkpoint, rerunnable, inner, use_reentrant=False) if checkpointed else inner

    def forward_flops(self, batch: TextBatch, *, with_padding: bool = False) -> float:
        """Of the decoder layers, without halving attention for causality. Of a recurrent layer, only its matrices."""
        lengths = batch.segments if with_padding else [span.length for span in batch.spans]
        config, longest = self.config, max(lengths)
        window = getattr(structure.first_layer(config), "sliding_window", None) or longest
        kinds = structure.layer_kinds(config) or ["sliding"] * len(self.layers)
        reaches = [
            window if "sliding" in kind else longest for kind in kinds if kind not in ("linear_attention", "conv")
        ]
        pairs = sum(reaches.count(reach) * sum(n * min(n, reach) for n in lengths) for reach in set(reaches))
        attention = 4 * pairs * structure.attention_heads(config) * (head_size(config) + 1)
        return 2 * self._weights_per_token * (sum(lengths) - batch.repeats) + attention

    @torch.no_grad()
    def check(self, *, packs: bool) -> None:
        """Measures what the model does to its logits, and refuses it unless our forward pass gives its own."""
        if is_simulated():
            return
        try:
            with torch.compiler.set_stance("force_eager"):
                problem = self._problem()
        except probes.MODEL_ERRORS as error:
            problem = f"its forward pass on plain text fails ({probes.first_line(error)})"
        if problem:
            raise _unsupported(self.name, self.model, problem)
        if packs:
            self.check_packing()

    def check_plain_head(self) -> None:
        """Refuses a model whose logits are not hidden @ output_weight.T. Kept for losses written for version 0.1."""
        self.check(packs=False)
        _ = self.output_weight

    @torch.no_grad()
    def check_packing(self) -> None:
        with torch.compiler.set_stance("force_eager"):
            reason = structure.packing_problem(self.config) or probes.find_leak(
                self._run, self._packing, self.config, self.device
            )
        if reason:
            raise probes.CannotPackError(self.name, reason)
        self._may_pack = True

    @torch.no_grad()
    def check_balance_loss(self) -> None:
        if is_simulated() or self.routers is None:
            return
        with torch.compiler.set_stance("force_eager"):
            ids = probes.probe_batch(self.config.vocab_size, self.device).input_ids
            if not probes.has_our_balance_loss(self.model, self.routers, ids):
                raise UserError(
                    f"{self.name} is a {self.model.config.model_type} model, whose balance loss is not that of Switch "
                    "Transformers. Set loss.balance_weight: to 0 for none, or higher for that one."
                )

    def freeze_unused(self) -> None:
        """DDP would wait for the gradient of a weight that text never reaches, such as one of cross-attention."""
        if is_simulated():
            return
        try:
            with torch.enable_grad():
                hidden = self(probes.probe_batch(self.config.vocab_size, self.device))
                used = probes.used_parameters(hidden, self.model.get_input_embeddings().weight)
        except probes.MODEL_ERRORS as error:
            raise _unsupported(
                self.name, self.model, f"its backward pass fails ({probes.first_line(error)})"
            ) from error
        used |= set(self.model.get_output_embeddings().parameters())
        for weight in set(self.parameters()) - used:
            weight.requires_grad_(False)

    def _problem(self) -> str | None:
        batch = probes.probe_batch(self.config.vocab_size, self.device)
        self.logit_rule = (rule := probes.measure_logit_rule(self.model, batch.input_ids, self.cap)) or self.logit_rule
        ours = self.logits(self(batch))
        theirs = self.model(input_ids=batch.input_ids, use_cache=False).logits[0]
        if rule is None or not probes.close(ours, theirs, 1e-3 if ours.dtype == torch.float32 else 3e-2):
            return "its logits are not its output layer's, scaled or capped"
        if not probes.is_causal(self, self.config.vocab_size, self.device):
            return "a token's state depends on the tokens after it"
        return None

    def _active_weights(self, layer: nn.Module) -> float:
        """Of the experts' matrices, a token uses only those that it is routed to."""
        share = self.routers.share_of_experts if self.routers else lambda _: 1.0
        return sum(weight.numel() * share(weight) for weight in layer.parameters() if weight.ndim > 1)

    def _packing(self, batch: TextBatch) -> Packing:
        one_call = self.varlen is not None and self.varlen.enabled
        return Packing.of(batch.segments, batch.shared, batch.input_ids.device, one_call=one_call)

    def _run(self, batch: TextBatch, packing: Packing | None) -> Tensor:
        computed = batch.shared.distinct if batch.shared else slice(None)
        options = {"position_ids": batch.position_ids[:, computed], "packing": packing} if packing else {}
        hidden = self.hidden_states(input_ids=batch.input_ids[:, computed], use_cache=False, **options)
        return batch.expand_shared(hidden.flatten(0, 1))

    @contextmanager
    def _attention_for(self, options: dict[str, Any]) -> Iterator[None]:
        """Between our calls the model has its own attention, so that `generate()` and the like work on it."""
        before = self.config._attn_implementation
        self.config._attn_implementation = IMPLEMENTATION if "packing" in options else self._own_attention
        try:
            yield
        finally:
            self.config._attn_implementation = before


def _embed(embedding: nn.Embedding, ids: Tensor) -> Tensor:
    """A CPU would sum a token's gradients in bfloat16. CUDA's kernel sums in float32 by itself."""
    weight = embedding.weight
    if weight.dtype == torch.bfloat16 and weight.requires_grad and torch.is_grad_enabled() and is_cpu(weight.device):
        return nn.functional.embedding(ids, weight.float(), embedding.padding_idx).to(weight.dtype)
    return nn.Embedding.forward(embedding, ids)


def _unsupported(name: str, model: Any, reason: str) -> UserError:
    return UserError(
        f"{name} is a {model.config.model_type} model, which Lockstep cannot use: {reason}. "
        "docs/families.md lists the families that work."
    )
