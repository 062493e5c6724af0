"""Loads a model and its tokeniser from the Hugging Face hub, a local folder, or a built-in definition."""

import copy
import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from harness.errors import UserError
from harness.models.config import ADAPTER_CONFIG, NEW_VIT, TINY, ModelConfig, check_model_name
from harness.models.safetensors_files import HEADS_FILE, INDEX, SINGLE_FILE, StoredTensor, list_tensors
from harness.models.structure import keep_only_text, text_config
from harness.models.vocabulary import NewRows, add_tokens, read_template, tokens_of_template

_DEQUANTISABLE = ("mxfp4", "fp8")  # as gpt-oss and DeepSeek are published
# A file that the repository must have, by the key that names it.
_KNOWN_FILE = {
    "model.tokenizer": "tokenizer_config.json",
    "model.chat_template": "tokenizer_config.json",
    "adapter.warm_start": ADAPTER_CONFIG,
}


class ModelSource:
    """Loads each part on first use, so that data can be checked before any weight is read."""

    def __init__(self, settings: ModelConfig, key: str = "model.name") -> None:
        """`key` is the setting that names it, for messages."""
        self.name, self._key, self.setting = settings.name, key, f"{key}={settings.name}"
        self.settings = settings
        self._folder = Path(settings.name).expanduser()
        self.companions: dict[str, ModelSource] = {}
        self.pinned: dict[str, dict[str, str]] = {}  # the `companion_records` of the run that is continued

    @cached_property
    def revision(self) -> str:
        """What identifies the weights: the hub's commit, or a hash of a folder's files."""
        if self.settings.is_builtin:
            return self.name
        if not self._folder.is_dir():
            return self._commit
        digest = hashlib.sha256()
        weights = [*self._folder.glob("*.safetensors"), *self._folder.glob(HEADS_FILE)]
        for path in sorted([self._folder / _KNOWN_FILE.get(self._key, "config.json"), *weights]):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"sha256:{digest.hexdigest()}"

    @cached_property
    def tokenizer(self) -> Any:
        """The model's own, or `model.tokenizer`; with `model.chat_template` and any added tokens."""
        settings = self.settings
        tokenizer = self._other("tokenizer")._required_tokenizer() if settings.tokenizer else self._required_tokenizer()
        if not settings.text_keys:
            return tokenizer
        tokenizer, tokens = copy.deepcopy(tokenizer), settings.added_tokens
        if settings.chat_template:
            tokenizer.chat_template, needed = self._chat_template(settings.chat_template)
            tokens = [*needed, *tokens]
        add_tokens(tokenizer, tokens)
        return tokenizer

    @cached_property
    def new_rows(self) -> NewRows | None:
        """None if the model knows every token of `tokenizer`."""
        if not self.settings.text_keys or (
            not self.settings.tokenizer and len(self.tokenizer) == len(self._own_tokenizer)
        ):
            return None
        rows = NewRows.between(self._own_tokenizer, self.tokenizer, text_config(self.own_config).vocab_size)
        return rows if rows.pieces else None

    def require_own_vocabulary(self, why: str = "here it is not trained") -> None:
        if self.new_rows:
            token = self.tokenizer.convert_ids_to_tokens(min(self.new_rows.pieces))
            raise UserError(
                f"{' and '.join(self.settings.text_keys)} would give {self.name} tokens that it does not know, such as "
                f"{token!r}, and {why}. Teach it those with loss=sft first, and use that export."
            )

    @cached_property
    def whole_config(self) -> Any:
        """With any vision and audio parts, and with room for new tokens."""
        config = copy.deepcopy(self.own_config)
        vars(config).pop("quantization_config", None)  # the weights are dequantised as they are read
        if self.new_rows:
            text_config(config).vocab_size = self.new_rows.size
        return config

    @property
    def config(self) -> Any:
        """Of the language model alone."""
        return text_config(self.whole_config)

    @property
    def vocab_sizes(self) -> set[int]:
        """Before and after new tokens are added."""
        return {text_config(self.own_config).vocab_size, self.config.vocab_size}

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """The dtype that the model came in."""
        config = self.optional_json("config.json")
        if stated := config.get("dtype") or config.get("torch_dtype"):
            return getattr(torch, stated)
        by_size = sorted(self.stored_tensors.values(), key=lambda tensor: -math.prod(tensor.shape))
        return next((tensor.dtype for tensor in by_size if tensor.dtype), torch.float32)

    @cached_property
    def stored_tensors(self) -> dict[str, StoredTensor]:
        """By their names in the files, which this downloads."""
        if self.settings.is_builtin:
            return {}
        from transformers.utils.hub import cached_files

        names = sorted(set(self.optional_json(INDEX).get("weight_map", {}).values())) or [SINGLE_FILE]
        location, revision = self.location
        with self.reporting_load_errors():
            paths = cached_files(location, names, revision=revision) or []
            return {name: tensor for path in paths for name, tensor in list_tensors(Path(path)).items()}

    def optional_file(self, filename: str) -> Path | None:
        """One that a model may or may not come with, downloaded if need be."""
        from transformers.utils import cached_file

        if self.settings.is_builtin:
            return None
        name, revision = self.location
        with self.reporting_load_errors():
            path = cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def file(self, filename: str) -> Path:
        if not (path := self.optional_file(filename)):
            raise UserError(f"{self.setting} has no {filename}. Check the name.")
        return path

    @property
    def model_class(self) -> Any:
        """A model of text and images is loaded whole, so that its weights keep their names."""
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

        config = self.own_config
        is_nested = (
            text_config(config) is not config and config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        )
        return AutoModelForImageTextToText if is_nested else AutoModelForCausalLM

    def companion(self, name: str, key: str | None) -> "ModelSource":
        """Another model or an adapter that the run reads, named by the setting `key`. The run records its revision."""
        earlier = self.pinned.get(key or name, {})
        is_same = earlier.get("name") == name and not Path(name).expanduser().is_dir() and name != TINY
        trusted = self.settings.trust_remote_code and name != TINY
        settings = ModelConfig(name, earlier["revision"] if is_same else None, trusted)
        other = self.companions.get(key or name)
        if other is None or other.settings != settings:  # so that the checks and the build read the same commit
            other = self.companions[key or name] = ModelSource(settings, key or "name")
        return other

    def companion_records(self) -> dict[str, dict[str, str]]:
        return {key: {"name": each.name, "revision": each.revision} for key, each in self.companions.items()}

    def second_model(self, name: str, key: str | None) -> "ModelSource":
        """One that will be given this model's token ids."""
        check_model_name(key or "name", name)
        other = self.companion(name, key)
        known = other._own_tokenizer.get_vocab() if other._own_tokenizer else self.tokenizer.get_vocab()
        for token, id_ in sorted(self.tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
            if known.get(token) != id_ or other.config.vocab_size <= id_ < self.config.vocab_size:
                raise UserError(
                    f"{other.setting} does not have {token!r} as token {id_}, as {self.name} does. "
                    "Choose a model with the same tokeniser."
                )
        return other

    def _chat_template(self, name: str) -> tuple[Any, list[str]]:
        """Also the tokens that it needs, if it comes from a model."""
        if (path := Path(name).expanduser()).is_file():
            return read_template(path), []
        other = self._other("chat_template")._required_tokenizer()
        if not other.chat_template:
            raise UserError(f"model.chat_template={name} has no chat template. Name a chat model, or a Jinja file.")
        return other.chat_template, tokens_of_template(other)

    def _other(self, key: str) -> "ModelSource":
        name = getattr(self.settings, key)
        if (path := Path(name).expanduser()).is_file():  # such as its tokenizer.json
            name = str(path.parent)
        return ModelSource(ModelConfig(name, None, self.settings.trust_remote_code and name != TINY), f"model.{key}")

    def _required_tokenizer(self) -> Any:
        if self._own_tokenizer is None:
            raise UserError(f"{self.setting} has no tokeniser. Save one there, or set model.tokenizer.")
        return self._own_tokenizer

    @cached_property
    def _own_tokenizer(self) -> Any:
        if self.name == TINY:
            from harness.models.tiny import tiny_tokenizer

            return tiny_tokenizer()
        from transformers import AutoTokenizer

        if self._folder.is_dir() and not any(any(self._folder.glob(name)) for name in ("*token*", "vocab*", "*.model")):
            return None
        tokenizer = self.from_pretrained(AutoTokenizer)
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None  # as when its files are missing

    @cached_property
    def own_config(self) -> Any:
        if self.name == TINY:
            from harness.models.tiny import tiny_config

            return tiny_config()
        from transformers import AutoConfig
        from transformers.models.auto import modeling_auto as auto

        config = self.from_pretrained(AutoConfig)
        known = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        is_known = config.model_type in known or self.settings.trust_remote_code
        has_sizes = all(hasattr(text_config(config), key) for key in ("vocab_size", "hidden_size"))
        if not (is_known and has_sizes) or getattr(config, "is_encoder_decoder", False):
            raise UserError(
                f"{self.setting} is a {config.model_type} model, not a plain decoder of text. "
                "docs/families.md lists the families that work."
            )
        method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
        if method not in (None, *_DEQUANTISABLE):
            raise UserError(f"{self.setting} is quantised with {method}. Name the model that it was made from.")
        return config

    def dequantising_config(self) -> Any:
        """A copy of `own_config`, with which transformers dequantises the weights as it reads them."""
        config = copy.deepcopy(self.own_config)
        if hasattr(config, "quantization_config"):
            config.quantization_config["dequantize"] = True
        return config

    def causal_lm(self, dtype: torch.dtype, *, whole: bool = False) -> Any:
        """Without its vision and audio encoders, unless `whole`."""
        if self.name == TINY:
            from harness.models.tiny import tiny_model

            model = tiny_model().to(dtype)
        else:
            model = self.weights(self.model_class, dtype, "a causal language model", config=self.dequantising_config())
        if self.new_rows:
            self.new_rows.apply_to(model)
        if not whole:
            keep_only_text(model)
        return model

    def weights(self, kind: Any, dtype: torch.dtype, described: str, **options: Any) -> Any:
        """A pretrained model of this transformers class, with no weight left random."""
        from huggingface_hub.utils import enable_progress_bars
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # "Loading weights", once per rank
        enable_progress_bars()  # downloads
        model, report = self.from_pretrained(
            kind, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{self.setting} has no weights for {', '.join(missing[:3])}, which would stay random. "
                f"Choose a checkpoint of {described}."
            )
        return model

    def optional_json(self, filename: str) -> dict[str, Any]:
        path = self.optional_file(filename)
        with self.reporting_load_errors():
            return json.loads(path.read_bytes()) if path else {}

    @cached_property
    def _commit(self) -> str:
        """Resolved once, so that tokeniser, config and weights cannot come from different commits."""
        from huggingface_hub import hf_hub_download

        with self.reporting_load_errors():
            file = _KNOWN_FILE.get(self._key, "config.json")
            return Path(hf_hub_download(self.name, file, revision=self.settings.revision)).parent.name

    def from_pretrained(self, kind: Any, **options: Any) -> Any:
        name, revision = self.location
        with self.reporting_load_errors():
            return kind.from_pretrained(
                name, revision=revision, trust_remote_code=self.settings.trust_remote_code, **options
            )

    @property
    def location(self) -> tuple[str, str | None]:
        if self.name == NEW_VIT:
            raise UserError(f"model.name={NEW_VIT} reads images, not text. Use loss=ibot, or another model.")
        if self.name == TINY:
            return self.name, None
        return (str(self._folder.absolute()), None) if self._folder.is_dir() else (self.name, self._commit)

    @contextmanager
    def reporting_load_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub, its HTTP client and transformers share no base class
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if "trust_remote_code" in str(error):
                hint = "It needs its own code: if you trust that, set model.trust_remote_code=true."
            elif self._folder.is_dir():
                hint = "The folder must hold config.json, weights in safetensors format and, for text, a tokeniser."
            else:
                hint = "Check the name, the network and `hf auth login`, or try model=tiny, which needs no download."
            raise UserError(f"Could not load {self.setting}: {cause}\n{hint}") from error
