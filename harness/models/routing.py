"""The routers of a mixture of experts: which experts a batch's tokens go to, and with what probabilities."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.models.structure import text_config, text_decoder

_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")
_WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef")


class Routing(NamedTuple):
    """Of one layer."""

    logits: Tensor  # [tokens, experts]
    chosen: Tensor  # [tokens, top k]; a router with groups or a bias does not always take its largest logits


class RouterSums(NamedTuple):
    """Over tokens, each [layers, experts]."""

    probability: Tensor
    top: Tensor  # how often an expert has one of the k largest logits, which is what the balance loss counts
    load: Tensor  # how often it is chosen


class Routers:
    def __init__(self, model: Any, routers: list[tuple[nn.Module, int]]) -> None:
        config = text_config(model.config)
        settings = vars(config) | vars(getattr(config, "ffn_config", config))
        self._top_k = next((settings[key] for key in _TOP_K_KEYS if settings.get(key)), 1)
        # Some configs hold a weight that their model never uses.
        has_loss = hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")
        weights = [getattr(each, name, None) for each in (model, config) for name in _WEIGHT_KEYS]
        self.own_weight: float = next(filter(None, weights), 0.0) if has_loss else 0.0
        self._seen: list[Routing] | None = None
        for router, index in routers:
            # Outside any compiled graph, which would be specialised on whether anything is recorded.
            router.register_forward_hook(torch.compiler.disable(partial(self._record, index)))

    @classmethod
    def of(cls, model: Any) -> "Routers | None":
        routers = router_modules(model)
        return cls(model, routers) if routers else None

    def share_of_experts(self, weight: Tensor) -> float:
        """The part of a weight that one token uses. transformers stacks the experts' matrices along a first axis."""
        return min(1.0, self._top_k / len(weight)) if weight.ndim == 3 and weight.shape[1] > 1 else 1.0

    @contextmanager
    def recording(self) -> Iterator[list[Routing]]:
        """The list is filled by the forward passes inside."""
        self._seen = []
        try:
            yield self._seen
        finally:
            self._seen = None

    def _record(self, index: int, _router: nn.Module, _inputs: Any, output: Any) -> None:
        """Computes nothing that is saved for backward, since a checkpointed layer runs again without recording."""
        if self._seen is None:
            return
        parts = output if isinstance(output, tuple) else (output,)
        logits = parts[index if isinstance(output, tuple) else 0].flatten(0, -2)
        ids = (part.flatten(0, -2) for part in parts if _is_index(part))
        chosen = next((part for part in ids if len(part) == len(logits)), None)
        self._seen.append(Routing(logits, logits.detach().topk(self._top_k).indices if chosen is None else chosen))


def router_modules(model: Any) -> list[tuple[nn.Module, int]]:
    """Those that transformers records for `output_router_logits`, each with the place of the logits in its output."""
    decoder = text_decoder(model)
    recorders = (decoder._can_record_outputs or {}).get("router_logits", [])
    return [
        (module, each.index)
        for each in (recorders if isinstance(recorders, list) else [recorders])
        for name, module in decoder.named_modules()
        if isinstance(module, each.target_class) and (each.layer_name or "").strip(".") in name
    ]


def _is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int64 and value.ndim > 1


def router_sums(layers: list[Routing], uses: Tensor) -> RouterSums:
    """`uses` is [tokens]: 0 for padding, and above 1 in a prefix that several documents share."""

    def counted(ids: Tensor, experts: int) -> Tensor:
        return uses.new_zeros(experts).index_add_(0, ids.flatten(), uses[:, None].expand(ids.shape).flatten())

    sums = []
    for logits, chosen in layers:
        probability = (logits.float().softmax(dim=1) * uses[:, None]).sum(dim=0)
        top = logits.detach().topk(chosen.shape[1]).indices
        sums.append((probability, counted(top, len(probability)), counted(chosen, len(probability))))
    return RouterSums(*map(torch.stack, zip(*sums, strict=True)))


def balance_sum(probability: Tensor, top: Tensor, top_k: int) -> Tensor:
    """The balance loss of Switch Transformers, summed over tokens, with all layers pooled as transformers pools them.

    `top` is of a whole step. `probability` may be of any part of it, since the parts add up.
    """
    shares = top_k * top.sum(dim=0) / top.sum().clamp(min=1)
    return len(shares) * (shares * probability.mean(dim=0)).sum()
