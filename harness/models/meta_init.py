"""Builds a model on the meta device, and gives each rank the initial values of only its own shard."""

import copy
import os
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from harness.distributed.tensors import WeightShard
from harness.models.saving import INDEX, SINGLE_FILE
from harness.models.source import ModelSource
from harness.models.vocabulary import NewRows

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


def meta_causal_lm(source: ModelSource) -> Any:
    """Parameters on the meta device. Buffers, such as rotary frequencies, are computed and real."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(source.config), dtype=torch.float32, trust_remote_code=source.settings.trust_remote_code
        )
    if generation := source.optional_json("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(generation)
    return model


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class WeightFiles:
    def __init__(self, files: dict[str, tuple[Path, str]], resized: dict[str, NewRows]) -> None:
        self._resized = resized  # the embedding and the output matrix, if there are new tokens
        self._files = files  # by the model's name of a parameter: its file, and its name there

    @classmethod
    def of(cls, source: ModelSource, model: Any) -> "WeightFiles | None":
        """None unless every parameter is stored unchanged. transformers rearranges some, such as fused experts."""
        if model.state_dict().keys() & dict(model.named_buffers()).keys():  # only parameters are read here
            return None
        stored: dict[str, tuple[Path, list[int]]] = {}
        for path in _safetensors(source):
            with safe_open(path, "pt") as file:
                stored |= {name: (path, file.get_slice(name).get_shape()) for name in file.offset_keys()}
        aliases: dict[int, list[str]] = {}  # a tied weight is stored under any one of its names
        for name, parameter in model.named_parameters(remove_duplicate=False):
            aliases.setdefault(id(parameter), []).extend([name, name.removeprefix(f"{model.base_model_prefix}.")])
        files, resized = {}, {}
        by_token = {id(layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
        for name, parameter in model.named_parameters():
            found = next((alias for alias in aliases[id(parameter)] if alias in stored), None)
            if source.new_rows and id(parameter) in by_token:
                resized[name] = source.new_rows
            fixed = slice(name in resized, None)
            if found is None or stored[found][1][fixed] != list(parameter.shape)[fixed]:
                return None
            files[name] = stored[found][0], found
        return cls(files, resized)

    def rows(self, name: str, rows: slice) -> Tensor:
        path, stored_name = self._files[name]
        with safe_open(path, "pt") as file:  # opened for each, so that no mapped page stays resident
            weight = file.get_tensor(stored_name)
            if new_rows := self._resized.get(name):
                return new_rows.applied(weight, rows, torch.float32)
            return weight[rows].to(torch.float32, copy=True)


def _safetensors(source: ModelSource) -> list[Path]:
    if source.settings.is_builtin:
        return []
    names = sorted(set(source.optional_json(INDEX).get("weight_map", {}).values())) or [SINGLE_FILE]
    if not (folder := Path(source.name).expanduser()).is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(source.name, revision=source.revision, allow_patterns=names))
    return [folder / name for name in names if (folder / name).is_file()]
