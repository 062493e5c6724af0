"""Runs a model that is too large to load on a few tokens: on the host, in float32, with one layer in memory."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.errors import UserError
from harness.models import probes, structure
from harness.models.head import logit_cap
from harness.models.meta_init import meta_causal_lm
from harness.models.part_loader import PartLoader
from harness.models.source import ModelSource
from harness.trace import progress


class LayerTrace(NamedTuple):
    states: Tensor  # [tokens, layers + 1, hidden]: the residual stream before each layer, and after the last
    final_norm: str | None  # the module that turns the last of those into the output layer's input, if one does
    logit_rule: probes.LogitRule


@torch.no_grad()
def trace_layers(source: ModelSource, ids: list[int], hint: str) -> LayerTrace:
    """Reads every weight once. `hint` ends the error for a model whose hidden states cannot be identified."""
    model = meta_causal_lm(source).eval()
    loader, layers, output = PartLoader(source, model), structure.decoder_layers(model), model.get_output_embeddings()
    separable, decoder = structure.separable_layers(model), structure.text_decoder(model)
    in_layers = {part for layer in separable for part in layer.modules()}
    others = [part for part in dict.fromkeys([*decoder.modules(), output]) if part not in in_layers]
    calls: dict[nn.Module, tuple[Tensor | None, Tensor | None]] = {}

    def load(layer: nn.Module, _arguments: Any) -> None:
        progress(f"Running {source.name} layer by layer", separable.index(layer), len(separable))
        loader.load(layer.modules())

    def keep(module: nn.Module, arguments: Any, options: dict[str, Any], result: Any) -> None:
        results = result if isinstance(result, tuple | list) else [result]
        calls[module] = _first_tensor([*arguments, options.get("hidden_states")]), _first_tensor(results)

    def refusal(reason: str) -> UserError:
        return UserError(f"{source.setting} is a {model.config.model_type} model: {reason}. {hint}")

    loader.load(others)
    with ExitStack() as hooks:
        for module in dict.fromkeys([*layers, *others]):
            if module is output:  # its result is as large as the logits
                hooks.enter_context(module.register_forward_pre_hook(partial(keep, options={}, result=None)))
            else:
                hooks.enter_context(module.register_forward_hook(keep, with_kwargs=True))
        for layer in separable:
            hooks.enter_context(layer.register_forward_pre_hook(load))
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: loader.free(layer)))
        try:
            rule = probes.measure_logit_rule(model, torch.tensor([ids]), logit_cap(source.config))
        except probes.MODEL_ERRORS as error:
            raise refusal(f"it cannot be run one layer at a time ({probes.first_line(error)})") from error
    progress(f"Running {source.name} layer by layer", len(separable), len(separable))

    if rule is None or output not in calls:
        raise refusal("its logits are not its output layer's, scaled or capped")
    ends = [calls.get(layer, (None, None)) for layer in layers]
    shape = (1, len(ids), source.config.hidden_size)
    states = [each for each in (ends[0][0], *(end for _, end in ends)) if each is not None and each.shape == shape]
    if len(states) != source.config.num_hidden_layers + 1:
        raise refusal("its layers do not each pass on one state for each token")
    norms = (
        name
        for name, module in model.named_modules()
        if module in others and all(map(_is_same, calls.get(module, (None, None)), (states[-1], calls[output][0])))
    )
    return LayerTrace(torch.cat(states).transpose(0, 1), next(norms, None), rule)


def _first_tensor(values: Iterable[Any]) -> Tensor | None:
    """A copy, since a later layer may change it in place."""
    return next((value.clone() for value in values if isinstance(value, Tensor)), None)


def _is_same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is not None and other is not None and torch.equal(one, other)
