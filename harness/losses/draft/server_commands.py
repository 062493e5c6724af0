"""The commands that serve an exported draft."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from harness.losses.draft.architecture import Architecture
from harness.losses.draft.layouts import method_name
from harness.losses.draft.servers import LLAMA_CPP, SERVERS, SGLANG, VLLM, Server, Support, refusal
from harness.models.meta_init import meta_causal_lm
from harness.models.model_files import dtype_name
from harness.models.source import ModelSource
from harness.terminal import command_line

Command = list[str]

_GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class Export:
    folder: Path
    layout: str
    dtype: str
    shape: Architecture
    source: ModelSource
    target: str  # a hub id, or an absolute path
    revision: str | None  # on the hub

    @property
    def method(self) -> str:
        return method_name(self.shape)

    @property
    def tokenizer(self) -> Path:
        """It exists if the run did not use the target's own. A server must then build its prompts with it."""
        return self.folder / "tokenizer"


def instructions(export: Export) -> str:
    """For each server, its commands or why it cannot serve this export."""
    support, served, refused = Support(export.shape, export.source), [], []
    if export.layout == "deepspec":
        command = ["python", "eval.py", "--target_name_or_path", export.target]
        ignored = " and ".join(export.source.settings.text_keys)
        notes = [f"It uses the target's own tokeniser and template, not {ignored}."] if ignored else []
        served.append(
            _section("DeepSpec, in its repository", [[*command, "--draft_name_or_path", str(export.folder)]], notes)
        )
    for server in SERVERS:
        layouts = support.layouts(server)
        if export.layout in layouts:
            title = server.name + ", whose repository has the converter" * (server is LLAMA_CPP)
            served.append(_section(title, commands(server, export), list(_notes(server, export))))
        elif layouts:
            refused.append(f"{server.name} needs --layout {layouts[0]}.")
        else:
            refused.append(refusal(server, support.obstacles(server)))
    return "\n\n".join([*served, "\n".join(refused)]).strip()


def commands(server: Server, export: Export) -> list[Command]:
    """The last one starts the server."""
    return {SGLANG.name: _sglang, VLLM.name: _vllm, LLAMA_CPP.name: _llama_cpp}[server.name](export)


def _section(title: str, steps: list[Command], notes: list[str]) -> str:
    return "\n".join([f"{title}:", *(f"  {command_line(*step)}" for step in steps), *notes])


def _sglang(export: Export) -> list[Command]:
    shape, algorithm = export.shape, export.method if export.method in ("dspark", "eagle3") else "dflash"
    options: dict[str, object] = {"algorithm": algorithm.upper(), "draft-model-path": export.folder}
    if export.method == "eagle3":  # a chain, as `harness decode` runs it
        options |= {"num-steps": shape.proposals, "eagle-topk": 1, "num-draft-tokens": shape.proposals + 1}
        if shape.sliding_window:  # it ignores the config's, and does not count the query's own position
            options["draft-window-size"] = max(1, shape.sliding_window - 1)
    if export.method == "domino":  # by default the head scores only the backbone's best 2,048 tokens
        options["domino-candidate-pool-size"] = 0
    drafting = [word for name, value in options.items() for word in (f"--speculative-{name}", str(value))]
    launch = ["python", "-m", "sglang.launch_server", "--model-path", export.target]
    return [[*launch, *drafting, *_target_options(export, "--tokenizer-path")]]


def _vllm(export: Export) -> list[Command]:
    method = "dflash" if export.method == "dflash2" else export.method
    options = {"method": method, "model": str(export.folder), "num_speculative_tokens": export.shape.proposals}
    drafting = ["--speculative-config", json.dumps(options)]
    return [["vllm", "serve", export.target, *drafting, *_target_options(export, "--tokenizer")]]


def _target_options(export: Export, tokenizer_flag: str) -> Command:
    """A server must run both models in one dtype. Left to itself, SGLang runs float32 weights in float16."""
    options = ["--revision", export.revision] if export.revision else []
    if export.dtype == "float32" or export.dtype != dtype_name(export.source.stored_dtype):
        options += ["--dtype", "bfloat16" if export.dtype == "float32" else export.dtype]
    return options + [tokenizer_flag, str(export.tokenizer)] * export.tokenizer.is_dir()


def _llama_cpp(export: Export) -> list[Command]:
    steps, target = [], export.target
    if export.revision:  # the converter reads folders, and the hub's cache may lack the weights
        files = [word for name in ("*.safetensors", "*.json", "tokenizer*") for word in ("--include", name)]
        steps.append(["hf", "download", target, "--revision", export.revision, *files])
        target = str(export.source.file("config.json").parent)
    target_file, draft_file = (str(export.folder / f"{name}.gguf") for name in ("target", "draft"))
    convert, output = ["python", "convert_hf_to_gguf.py"], ["--outtype", _GGUF_TYPES[export.dtype], "--outfile"]
    drafting = ["--spec-type", f"draft-{export.method}", "--spec-draft-n-max", str(export.shape.proposals)]
    serve = ["llama-server", "-m", target_file, "-md", draft_file, *drafting, "--spec-draft-p-min", "0", "--metrics"]
    template = export.tokenizer / "chat_template.jinja"
    return [
        *steps,
        [*convert, target, *output, target_file],
        [*convert, str(export.folder), "--target-model-dir", target, *output, draft_file],
        serve + ["--chat-template-file", str(template)] * template.is_file(),
    ]


def _notes(server: Server, export: Export) -> Iterator[str]:
    shape = export.shape
    if export.method == "domino":
        fewer = f", and proposes {shape.block_size - 1} of the {shape.proposals} tokens" if shape.shift else ""
        yield f"It applies Domino's head only on CUDA{fewer}."
    if shape.window_from_anchor:
        yield "It moves the window with each slot, though the draft was trained with loss.window_from_anchor."
    if server is SGLANG and export.method == "dspark" and _scales_embedding(export.source):
        yield (
            "It may give DSpark this target's scaled embeddings, though it was trained on the plain rows. "
            "Check its accepted length with `harness decode --server`."
        )


def _scales_embedding(source: ModelSource) -> bool:
    """Whether the target's embedding module does more than look up rows, as Gemma's does."""
    return type(meta_causal_lm(source).get_input_embeddings()).forward is not nn.Embedding.forward
