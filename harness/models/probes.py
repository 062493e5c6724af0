"""Start-up checks of our forward pass against the model's own, so that an unknown family works or is refused."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from harness.data.batch import TextBatch
from harness.data.collators import PackedCollator, PaddedCollator
from harness.data.examples import Document, TextExample
from harness.distributed.tensors import move
from harness.errors import UserError
from harness.models.packing import Packing
from harness.models.routing import Routers, balance_sum, router_sums
from harness.models.structure import first_layer, layer_kinds

MODEL_ERRORS = (TypeError, ValueError, LookupError, AttributeError, RuntimeError, AssertionError, StrictDataclassError)
_LENGTH = 6


class CannotPackError(UserError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} cannot use collator=packed: {reason}. Use collator=padded.")
        self.name, self.reason = name, reason


class LogitRule(NamedTuple):
    """What a model does to the result of its output layer, before any cap."""

    scale: float = 1.0
    kept: int | None = None  # some models cut off the rows that pad their vocabulary


def probe_example(vocabulary: int, seed: int) -> TextExample:
    ids = np.random.default_rng(seed).integers(vocabulary // 4, vocabulary // 2, _LENGTH)  # no image or pad token
    return TextExample(seed, (Document(ids, np.ones(_LENGTH, np.bool_)),))


def probe_batch(vocabulary: int, device: torch.device) -> TextBatch:
    return move(PaddedCollator(_LENGTH)([probe_example(vocabulary, 0)]), device)


def measure_logit_rule(model: Any, ids: Tensor, cap: float | None) -> LogitRule | None:
    """Replaces the output layer's result with a ramp, since a cap is invisible while logits are small.

    None unless the model's logits are then that ramp, scaled and capped.
    """
    layer = model.get_output_embeddings()
    ramp = torch.linspace(1, 200, len(layer.weight), device=ids.device)
    ramp[1::2] *= -1
    with layer.register_forward_hook(lambda _layer, _inputs, output: ramp.expand(output.shape).clone()):
        logits = model(input_ids=ids, use_cache=False).logits[0, -1].float()
    first = logits[0].item()
    if cap and abs(first) >= cap:
        return None
    scale = cap * math.atanh(first / cap) if cap else first
    scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-5) else scale
    expected = scale * ramp[: len(logits)]
    expected = cap * torch.tanh(expected / cap) if cap else expected
    rule = LogitRule(scale, len(logits) if len(logits) < len(ramp) else None)
    return rule if logits.shape == expected.shape and torch.allclose(logits, expected, rtol=1e-2) else None


def is_causal(run: Callable[[TextBatch], Tensor], vocabulary: int, device: torch.device) -> bool:
    """Whether a token's state is the same whatever follows it. Padding on the right relies on that too."""
    example, kept = probe_example(vocabulary, 0), _LENGTH // 2
    one, other = (run(move(PaddedCollator(_LENGTH)([each]), device)) for each in (example, _same_start(example)))
    return close(one[:kept], other[:kept], 1e-4 if one.dtype == torch.float32 else None)


def find_leak(
    run: Callable[[TextBatch, Packing | None], Tensor],
    packing_of: Callable[[TextBatch], Packing],
    config: Any,
    device: torch.device,
) -> str | None:
    """Runs documents packed and separately. Returns why they cannot share a row, if so."""
    first, other_first, second = (probe_example(config.vocab_size, seed) for seed in range(3))
    pack = PackedCollator(max_tokens=64, fixed_length=False)
    rows = [move(pack([before, second]), device) for before in (first, other_first, _same_start(second))]
    packings = [packing_of(row) for row in rows]
    try:
        after_first, after_other, after_shared = (
            run(row, packing)[row.spans[1].where] for row, packing in zip(rows, packings, strict=True)
        )
    except MODEL_ERRORS as error:
        return first_line(error)
    apart = run(move(PaddedCollator(_LENGTH)([second]), device), None)
    if not (close(after_first, after_other, 1e-3) and close(after_first, apart) and close(after_shared, apart)):
        return "a document's output changes with the documents before it"
    has_window = "sliding_attention" in (layer_kinds(config) or ["sliding_attention"])
    window = getattr(first_layer(config), "sliding_window", None) if has_window else None
    if window and window not in packings[0].windows_seen:
        return "its local attention exists only as a mask over the whole row"
    return None


def has_our_balance_loss(model: Any, routers: Routers, ids: Tensor) -> bool:
    with routers.recording() as seen:
        theirs = model(input_ids=ids, use_cache=False, output_router_logits=True).aux_loss
    sums = router_sums(seen, torch.ones(ids.numel(), device=ids.device))
    ours = balance_sum(sums.probability, sums.top, seen[0].chosen.shape[1]) / ids.numel()
    return close(ours, theirs, _rounding(seen[0].logits))


def used_parameters(result: Tensor, first: Tensor) -> set[Tensor]:
    """The parameters that backward reaches. To save memory, it is run only for the `first` that the model uses."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    weights = {node.variable for node in seen if hasattr(node, "variable")}
    if first in weights:
        torch.autograd.grad(result.sum(), first)
    return weights


def close(ours: Tensor, theirs: Tensor, tolerance: float | None = None) -> bool:
    return bool((ours.float() - theirs.float()).norm() <= (tolerance or _rounding(ours)) * theirs.float().norm())


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _rounding(like: Tensor) -> float:
    return 1e-3 if like.dtype == torch.float32 else 0.1  # bfloat16 rounds by batch shape


def _same_start(example: TextExample) -> TextExample:
    """Sorts before `example`, so that in a packed row the shared tokens are run as part of it."""
    ids = example.documents[0].ids.copy()
    ids[_LENGTH // 2 :] = 0
    return TextExample(example.index + 1, (Document(ids, example.documents[0].targets),))
