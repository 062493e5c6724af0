"""LoRA, through peft: puts an adapter into a model, and writes it in peft's format."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from harness.distributed.device import is_simulated
from harness.errors import UserError
from harness.models.config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig
from harness.models.model_files import save_tokenizer
from harness.models.probes import first_line
from harness.models.routing import router_modules
from harness.models.source import ModelSource
from harness.models.structure import decoder_layers, text_config

_NAME, _PEFT_PREFIX = "default", "base_model.model."
# Fused kernels read Mamba's weight directly, and the others subclass nn.Linear without being plain linear layers.
_NOT_FOR_PEFT = re.compile(r"(mixer|mamba)\.out_proj|Router|GroupedLinear")


class Adapter:
    def __init__(self, model: Any, source: ModelSource, settings: AdapterConfig, seed: int) -> None:
        """Freezes `model`, and adds float32 adapter weights whose initial values are the same on any layout."""
        from peft import get_peft_model

        self._source, self._model = source, model
        start = settings.start
        self._setting = f"adapter.warm_start={start}" if start else "adapter.target_modules or .target_parameters"
        stored = source.companion(start, "adapter.warm_start") if start else None
        config = self._stored_config(stored) if stored else _new_config(settings, model)
        config.lora_dropout, config.inference_mode = 0.0, False
        base = {weight: name for name, weight in model.named_parameters()}
        choices = f"Its layers have {', '.join(_linear_layers(model))}."
        if not stored:
            self._check_targets_exist(settings, choices)
        try:
            with torch.random.fork_rng(devices=[]):
                self._peft = get_peft_model(model, config)
        except ValueError as error:
            raise UserError(f"{self._setting} does not fit {source.name}: {first_line(error)}. {choices}") from error
        # peft moves each adapted weight into a `base_layer`.
        self.base_names = {name: base[weight] for name, weight in model.named_parameters() if weight in base}
        inside = {weight for layer in decoder_layers(model) for weight in layer.parameters()}
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if others := [name for name, weight in trained.items() if weight not in inside or ".lora_" not in name]:
            raise UserError(
                f"{self._setting} would train {others[0]}, but only LoRA in decoder layers can be. {choices}"
            )
        if not is_simulated():
            self._initialise(stored, seed)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """The model is its base meanwhile. peft's own switch also changes `requires_grad`, which FSDP must own."""
        for layer in self._layers():
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in self._layers():
                layer._disable_adapters = False

    def export(self, weights: Mapping[str, Tensor], tokenizer: Any, folder: Path, dtype: torch.dtype | None) -> None:
        state = {name: weight.to(dtype).contiguous() for name, weight in self._in_peft_format(weights).items()}
        save_file(state, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        config = copy.deepcopy(self._peft.peft_config[_NAME])
        config.base_model_name_or_path, config.revision = self._source.location
        config.inference_mode = True
        for key in ("target_modules", "target_parameters"):  # peft would write a set, in any order
            if isinstance(targets := getattr(config, key), set):
                setattr(config, key, sorted(targets))
        config.save_pretrained(folder)
        self._model.generation_config.save_pretrained(folder)
        save_tokenizer(self._source, tokenizer, folder)

    def _layers(self) -> list[Any]:
        from peft.tuners.lora import LoraLayer

        return [module for module in self._model.modules() if isinstance(module, LoraLayer)]

    def _in_peft_format(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from peft import get_peft_model_state_dict

        prefixed = {_PEFT_PREFIX + name: weight for name, weight in weights.items()}
        return get_peft_model_state_dict(self._peft, prefixed, save_embedding_layers=False)

    def _check_targets_exist(self, settings: AdapterConfig, choices: str) -> None:
        """peft raises only if none of them matches."""
        lists = {
            "target_modules": (settings.target_modules, self._model.named_modules()),
            "target_parameters": (settings.target_parameters, self._model.named_parameters()),
        }
        for key, (targets, parts) in lists.items():
            names = [f".{name}" for name, _ in parts]
            if absent := [each for each in targets or () if not any(name.endswith(f".{each}") for name in names)]:
                raise UserError(f"adapter.{key} names {absent[0]}, which {self._source.name} does not have. {choices}")

    def _stored_config(self, stored: ModelSource) -> Any:
        from peft import LoraConfig

        path = stored.file(ADAPTER_CONFIG)
        with stored.reporting_load_errors():
            config = LoraConfig.from_pretrained(str(path.parent))
        # Initialisations such as PiSSA change the base's weights.
        if not isinstance(config, LoraConfig) or config.init_lora_weights not in (True, False, "gaussian"):
            raise UserError(f"{self._setting} is not plain LoRA on an unchanged model. Convert it with peft first.")
        return config

    def _initialise(self, stored: ModelSource | None, seed: int) -> None:
        """On the host, since a base on the meta device leaves the adapter there too."""
        from peft import set_peft_model_state_dict

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for layer in self._layers():
                for part in layer.adapter_layer_names:
                    getattr(layer, part).to_empty(device="cpu").float()
                layer.reset_lora_parameters(_NAME, True)
        if stored is None:
            own = {name: weight.detach() for name, weight in self._model.named_parameters() if weight.requires_grad}
            reloaded: Any = set_peft_model_state_dict(self._peft, self._in_peft_format(own))
            if lost := [name for name in reloaded.missing_keys if ".lora_" in name]:  # peft renames keys as it loads
                raise UserError(
                    f"peft could not load {lost[0].removeprefix(_PEFT_PREFIX)} from an adapter for "
                    f"{self._source.name}. Name other layers in adapter.target_modules, as in [q_proj,v_proj]."
                )
            return
        with stored.reporting_load_errors():
            weights = load_file(stored.file(ADAPTER_WEIGHTS))
        hint = "Set model.name to the model that it was trained on."
        try:
            report: Any = set_peft_model_state_dict(self._peft, weights)
        except RuntimeError as error:
            raise UserError(f"{self._setting} has other shapes than {self._source.name} needs. {hint}") from error
        if odd := report.unexpected_keys or [name for name in report.missing_keys if ".lora_" in name]:
            raise UserError(f"{self._setting} and {self._source.name} do not both have {odd[0]}. {hint}")


def _new_config(settings: AdapterConfig, model: Any) -> Any:
    from peft import LoraConfig
    from transformers.pytorch_utils import Conv1D

    outside_text = None
    if text_config(model.config) is not model.config:  # whoever loads the adapter has the image encoder too
        first = decoder_layers(model)[0]
        layers = next(name for name, module in model.named_modules() if module is first).removesuffix("0")
        outside_text = f"(?!{re.escape(layers)}).*"
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=_all_linear(model) if settings.target_modules is None else settings.target_modules,
        target_parameters=settings.target_parameters or None,
        exclude_modules=outside_text,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def _all_linear(model: Any) -> list[str]:
    """The shortest names that mean the decoder layers' linear layers and nothing else. Servers know those best."""
    layers, names = decoder_layers(model), {module: name for name, module in model.named_modules()}
    within = _linear_layers(model)
    full = {f"{names[layer]}.{name}" for layer in layers for name, _ in layer.named_modules() if name in within}
    leaves = {name.rpartition(".")[2] for name in within}
    for targets in [within] if router_modules(model) else [leaves, within]:  # peft takes `up_proj` to mean experts too
        if {name for name in names.values() if name.endswith(tuple(f".{each}" for each in targets))} <= full:
            return sorted(targets)
    return sorted(full)


def _linear_layers(model: Any) -> list[str]:
    """By their names within a decoder layer. Routers are left out."""
    from transformers.pytorch_utils import Conv1D

    routing = {part for router, _ in router_modules(model) for part in router.modules()}
    names = (
        name
        for layer in decoder_layers(model)
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module not in routing
        and not _NOT_FOR_PEFT.search(f"{name} {type(module).__name__}")
    )
    return list(dict.fromkeys(names))
