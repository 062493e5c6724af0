"""Loads a model and its tokeniser from the Hugging Face hub, a local folder, or a built-in definition."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from harness.errors import UserError
from harness.models.config import NEW_VIT, TINY, ModelConfig
from harness.models.vocabulary import NewRows, add_tokens, read_template, tokens_of_template


class ModelSource:
    """Loads each part on first use, so that data can be checked before any weight is read."""

    def __init__(self, settings: ModelConfig, key: str = "name") -> None:
        self.name, self._key = settings.name, key
        self.settings = settings
        self._folder = Path(settings.name).expanduser()

    @cached_property
    def revision(self) -> str:
        """What identifies the weights: the hub's commit, or a hash of a folder's files."""
        if self.settings.is_builtin:
            return self.name
        if not self._folder.is_dir():
            return self._commit
        digest = hashlib.sha256()
        for path in sorted([self._folder / "config.json", *self._folder.glob("*.safetensors")]):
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
        rows = NewRows.between(self._own_tokenizer, self.tokenizer, self._own_config.vocab_size)
        return rows if rows.pieces else None

    def require_own_vocabulary(self) -> None:
        """For a model that is not trained."""
        if self.new_rows:
            token = self.tokenizer.convert_ids_to_tokens(min(self.new_rows.pieces))
            raise UserError(
                f"{' and '.join(self.settings.text_keys)} would give {self.name} tokens that it does not know, such as "
                f"{token!r}, and here it is not trained. Teach it those with loss=sft first, and use that export."
            )

    @cached_property
    def config(self) -> Any:
        if not self.new_rows:
            return self._own_config
        config = copy.deepcopy(self._own_config)
        config.vocab_size = self.new_rows.size
        return config

    @property
    def vocab_sizes(self) -> set[int]:
        """Before and after new tokens are added."""
        return {self._own_config.vocab_size, self.config.vocab_size}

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
        return ModelSource(ModelConfig(name, None, self.settings.trust_remote_code and name != TINY), key)

    def _required_tokenizer(self) -> Any:
        if self._own_tokenizer is None:
            raise UserError(f"model.{self._key}={self.name} has no tokeniser. Save one there, or set model.tokenizer.")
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
    def _own_config(self) -> Any:
        if self.name == TINY:
            from harness.models.tiny import tiny_config

            return tiny_config()
        from transformers import AutoConfig
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        config = self.from_pretrained(AutoConfig)
        causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or self.settings.trust_remote_code
        if not causal or getattr(config, "is_encoder_decoder", False) or not hasattr(config, "num_attention_heads"):
            raise UserError(
                f"model.name={self.name} is a {config.model_type} model, not a plain decoder of text. "
                "Choose one such as Llama, Qwen, Mistral or GPT-2."
            )
        return config

    def causal_lm(self, dtype: torch.dtype) -> Any:
        if self.name == TINY:
            from harness.models.tiny import tiny_model

            model = tiny_model().to(dtype)
        else:
            from transformers import AutoModelForCausalLM

            model = self.weights(AutoModelForCausalLM, dtype, "a causal language model")
        if self.new_rows:
            self.new_rows.apply_to(model)
        return model

    def weights(self, kind: Any, dtype: torch.dtype, described: str) -> Any:
        """A pretrained model of this transformers class, with no weight left random."""
        from huggingface_hub.utils import enable_progress_bars
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # "Loading weights", once per rank
        enable_progress_bars()  # downloads
        model, report = self.from_pretrained(kind, dtype=dtype, use_safetensors=True, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"model.name={self.name} has no weights for {', '.join(missing[:3])}, which would stay random. "
                f"Choose a checkpoint of {described}."
            )
        return model

    def optional_json(self, filename: str) -> dict[str, Any]:
        """The content of a file that a model may or may not come with."""
        from transformers.utils import cached_file

        if self.settings.is_builtin:
            return {}
        name, revision = self._location()
        with self._reporting_load_errors():
            path = cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)
            return json.loads(Path(path).read_bytes()) if path else {}

    @cached_property
    def _commit(self) -> str:
        """Resolved once, so that tokeniser, config and weights cannot come from different commits."""
        from huggingface_hub import hf_hub_download

        with self._reporting_load_errors():
            file = "config.json" if self._key == "name" else "tokenizer_config.json"
            return Path(hf_hub_download(self.name, file, revision=self.settings.revision)).parent.name

    def from_pretrained(self, kind: Any, **options: Any) -> Any:
        name, revision = self._location()
        with self._reporting_load_errors():
            return kind.from_pretrained(
                name, revision=revision, trust_remote_code=self.settings.trust_remote_code, **options
            )

    def _location(self) -> tuple[str, str | None]:
        if self.name == NEW_VIT:
            raise UserError(f"model.name={NEW_VIT} reads images, not text. Use loss=ibot, or another model.")
        return (str(self._folder), None) if self._folder.is_dir() else (self.name, self._commit)

    @contextmanager
    def _reporting_load_errors(self) -> Iterator[None]:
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
            raise UserError(f"Could not load model.{self._key}={self.name}: {cause}\n{hint}") from error


def save_pretrained(model: Any, folder: Path, **options: Any) -> None:
    """Without transformers' progress bar."""
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    model.save_pretrained(folder, **options)
