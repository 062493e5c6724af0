"""Computes with bfloat16 copies of float32 weights, as FSDP's mixed precision does, so that all layouts round alike.

Autocast alone would leave in float32 whatever it has no rule for: embeddings, norms, and grouped matrix products.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

_Place = tuple[nn.Module, str]  # a module and the name of one of its own parameters


def own_parameters(unit: nn.Module, units: Sequence[nn.Module]) -> Iterator[_Place]:
    """Those of `unit` that are in no other of `units` inside it."""
    yield from ((unit, name) for name, _ in unit.named_parameters(recurse=False, remove_duplicate=False))
    for child in unit.children():
        if child not in units:
            yield from own_parameters(child, units)


class Bf16Weights:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._places = {module: list(own_parameters(module, modules)) for module in modules}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A module's weights are cast when it is first called, so that backward casts each gradient back at once.

        They stay cast to the end, since activation checkpointing reads them again in backward.
        """
        copies: dict[Tensor, Tensor] = {}  # a tied weight gets one
        wants_gradient = torch.is_grad_enabled()

        def cast(places: list[_Place], *_: object) -> None:
            with torch.set_grad_enabled(wants_gradient):
                for owner, name in places:
                    if isinstance(weight := getattr(owner, name), nn.Parameter) and weight.dtype == torch.float32:
                        if weight not in copies:
                            copies[weight] = weight.bfloat16()
                        owner._parameters[name] = copies[weight]  # type: ignore[assignment]
                        undo.callback(owner._parameters.__setitem__, name, weight)

        with ExitStack() as undo:
            for module, places in self._places.items():
                undo.enter_context(module.register_forward_pre_hook(partial(cast, places), prepend=True))
            undo.callback(copies.clear)
            yield
