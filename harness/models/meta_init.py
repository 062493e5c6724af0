"""Builds a model on the meta device, and gives each rank the initial values of only its own shard."""

import copy
import os
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from harness.distributed.tensors import WeightShard
from harness.models.source import ModelSource
from harness.models.structure import keep_only_text

M = TypeVar("M", bound=nn.Module)

_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


def build_sharded(
    build: Callable[[], M], shard: WeightShard | None, whole_lengths: Container[int] = ()
) -> tuple[M, dict[str, Tensor]]:
    """The module with its parameters on the meta device, and `shard`'s rows of each. Without one, just `build()`.

    `build` runs as on a single rank, so it draws the same random numbers, but only one parameter is whole at a time.
    It may overwrite parameters, but read only those whose first axis is in `whole_lengths`, which stay whole meanwhile.
    """
    if shard is None:
        return build(), {}
    mode = _OneParameterAtATime(shard, whole_lengths)
    with _serial_loading(), register_module_parameter_registration_hook(mode.on_registration), mode:
        module = build()
    rows = {name: mode.own_rows(parameter) for name, parameter in module.named_parameters()}
    on_meta = {weight: nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in module.parameters()}
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(owner, name, on_meta[parameter])
    return module, rows


class _OneParameterAtATime(TorchFunctionMode):
    """Only the parameter that was last registered or written to has memory. Of the others, a shard's rows are kept."""

    def __init__(self, shard: WeightShard, whole_lengths: Container[int]) -> None:
        super().__init__()
        self._shard, self._whole_lengths = shard, whole_lengths
        self._resident: Tensor | None = None
        self._released: dict[Tensor, Tensor] = {}

    def on_registration(self, _module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if not (parameter.is_meta or parameter in self._released or len(parameter) in self._whole_lengths):
            self._make_resident(parameter)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")  # as `nn.init` passes it
        if isinstance(first, nn.Parameter) and first in self._released and _may_write(func):
            self._make_resident(first)
        return func(*args, **kwargs)

    def own_rows(self, parameter: Tensor) -> Tensor:
        if parameter in self._released:
            return self._released[parameter]
        return parameter.detach()[self._shard.rows(len(parameter))].clone()

    def _make_resident(self, parameter: Tensor) -> None:
        if (previous := self._resident) is not None and previous is not parameter:
            rows = self.own_rows(previous)
            previous.data = previous.new_zeros(()).expand(previous.shape)
            self._released[previous] = rows
        self._resident = parameter
        if parameter in self._released:
            whole = parameter.new_empty(parameter.shape)
            whole[self._shard.rows(len(whole))] = self._released.pop(parameter)
            parameter.data = whole


def _may_write(func: Any) -> bool:
    """An in-place operation, or one of the views through which initialisers write."""
    name = func.__name__
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in ("__getitem__", "__setitem__") or func == Tensor.data.__get__  # type: ignore[attr-defined]


@contextmanager
def _serial_loading() -> Iterator[None]:
    """transformers' threads would read ahead without a limit."""
    before = os.environ.get(_SERIAL_LOADING)
    os.environ[_SERIAL_LOADING] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SERIAL_LOADING]
        else:
            os.environ[_SERIAL_LOADING] = before


def meta_causal_lm(source: ModelSource, dtype: torch.dtype = torch.float32, *, whole: bool = False) -> Any:
    """Like `source.causal_lm`, with parameters on the meta device. Buffers, such as rotary frequencies, are real."""
    from transformers import GenerationConfig

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    config, trusted = copy.deepcopy(source.whole_config), source.settings.trust_remote_code
    with register_module_parameter_registration_hook(to_meta), source.reporting_load_errors():  # type: ignore[arg-type]
        model = source.model_class.from_config(config, dtype=dtype, trust_remote_code=trusted)
    if generation := source.optional_json("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(generation)
    if not whole:
        keep_only_text(model)
    return model
