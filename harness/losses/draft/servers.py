"""Which drafts each layout can hold and each server can load: SGLang 1.0.1, vLLM 0.35.0 and llama.cpp f5e6915c2."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from harness.losses.draft import server_families as families
from harness.losses.draft.architecture import Architecture, CustomSpec, Eagle3Spec, GruHeadSpec, MarkovHeadSpec
from harness.losses.draft.layouts import method_name
from harness.models.config import TINY
from harness.models.meta_init import meta_causal_lm
from harness.models.source import ModelSource

log = logging.getLogger(__name__)


class Requirement(NamedTuple):
    """Something that a draft needs and not every reader supports. The tables below list them by `name`."""

    name: str
    what: str
    fix: str  # what to train with instead


@dataclass(frozen=True)
class Server:
    name: str
    targets: Mapping[str, frozenset[str]]  # by the methods that it serves
    lacks: tuple[str, ...]
    layouts: Mapping[str, tuple[str, ...]]  # those that it reads, each with what it lacks only in that one


_BLOCK_VOCABULARIES = ("dflash_vocabulary", "dspark_vocabulary", "domino_vocabulary", "dflash2_vocabulary")
_COMMON_METHODS = ("dflash", "dflash2", "dspark", "eagle3")
_EAGLE3_EXTRAS = ("eagle3_window", "eagle3_taps", "fc_norm", "norm_output")
_NOT_IN_LLAMA_CPP = ("markov_head", "dflash2_vocabulary", "partly_causal", *_EAGLE3_EXTRAS)

_NOT_IN_LAYOUT = {
    "sglang": _BLOCK_VOCABULARIES,
    "deepspec": ("dflash", "dflash2", "domino", "eagle3", "custom", "window", "causal", *_BLOCK_VOCABULARIES),
    "speculators": ("domino", "custom", "markov_head", "dflash2_vocabulary", "causal_and_full", "other_tensor_names"),
    "llama.cpp": ("domino", "custom", *_NOT_IN_LLAMA_CPP),
}

SGLANG = Server(
    "SGLang",
    dict.fromkeys(("dflash", "dflash2", "domino"), families.SGLANG_DFLASH)
    | {"dspark": families.SGLANG_DSPARK, "eagle3": families.SGLANG_EAGLE3},
    lacks=("domino_prefix", "norm_before_residual", *_BLOCK_VOCABULARIES),
    layouts={"sglang": ()},
)
VLLM = Server(
    "vLLM",
    dict.fromkeys(_COMMON_METHODS, families.VLLM),
    lacks=("markov_head", "dflash2_vocabulary"),
    layouts={"speculators": ("eagle3_taps",), "sglang": ()},
)
LLAMA_CPP = Server(
    "llama.cpp",
    dict.fromkeys(_COMMON_METHODS, families.LLAMA_CPP),
    lacks=(*_NOT_IN_LLAMA_CPP, "tiny_tokenizer"),
    layouts={
        "llama.cpp": (),
        "sglang": ("gemma_embedding",),
        "speculators": ("dflash", "dflash2", "eagle3", "causal", "gemma_embedding"),
    },
)
SERVERS = (SGLANG, VLLM, LLAMA_CPP)


class Support:
    """Looks one draft and its target up in the tables."""

    def __init__(self, shape: Architecture, source: ModelSource) -> None:
        self._method, self._source = method_name(shape), source
        self._requirements = [
            *_head_requirements(shape),
            *_backbone_requirements(shape),
            *_target_requirements(shape, source),
        ]

    def unsupported_by(self, layout: str) -> list[Requirement]:
        return self._among(_NOT_IN_LAYOUT[layout])

    def layouts(self, server: Server) -> list[str]:
        """Those in which it can serve the draft, the best first."""
        return (
            []
            if self.obstacles(server)
            else [each for each in server.layouts if not self._unsupported_in(server, each)]
        )

    def obstacles(self, server: Server) -> list[Requirement]:
        """What keeps it from serving the draft in any layout."""
        if self._method not in server.targets:
            return self._requirements[:1]
        requirements, config = self._among(server.lacks), self._source.own_config
        is_own_code = not type(config).__module__.startswith("transformers.")  # which the tables do not list
        if config.model_type not in server.targets[self._method] and not is_own_code:
            what = f"a {config.model_type} target for {self._method}"
            others = [f"loss={name}" for name, known in server.targets.items() if config.model_type in known]
            requirements.append(Requirement("target", what, " or ".join([*others, "another model.name"])))
        return requirements or min((self._unsupported_in(server, layout) for layout in server.layouts), key=len)

    def _unsupported_in(self, server: Server, layout: str) -> list[Requirement]:
        return self.unsupported_by(layout) + self._among(server.layouts[layout])

    def _among(self, names: tuple[str, ...]) -> list[Requirement]:
        return [each for each in self._requirements if each.name in names]


def warn_if_unservable(shape: Architecture, source: ModelSource) -> None:
    """The author of a method knows that no server has it, and nobody serves the tiny model."""
    if source.name == TINY or isinstance(shape.head, CustomSpec):
        return
    support = Support(shape, source)
    if all(map(support.obstacles, SERVERS)):
        reasons = "".join(f"\n  {refusal(server, support.obstacles(server))}" for server in SERVERS)
        log.warning("No server can load this draft for %s, though `harness decode` can.%s", source.name, reasons)


def refusal(server: Server, obstacles: list[Requirement]) -> str:
    what = " or ".join(each.what for each in obstacles)
    fix = " and ".join(dict.fromkeys(each.fix for each in obstacles))
    return f"{server.name} does not support {what}; it needs {fix}."


def _head_requirements(shape: Architecture) -> Iterator[Requirement]:
    """The method comes first."""
    head, method = shape.head, method_name(shape)
    yield Requirement(
        "custom" if isinstance(head, CustomSpec) else method, f"loss={method}", "another loss, such as dspark"
    )
    if shape.draft_vocab_size is not None:
        yield Requirement(f"{method}_vocabulary", f"a draft vocabulary for {method}", "loss.draft_vocab_size=null")
    if isinstance(head, MarkovHeadSpec) and head.kind != "vanilla":
        yield Requirement("markov_head", f"the {head.kind} Markov head", "loss.markov_head_type=vanilla")
    if isinstance(head, GruHeadSpec) and head.pure_prefix != 1:
        yield Requirement("domino_prefix", f"a pure prefix of {head.pure_prefix}", "loss.pure_draft_prefix_len=1")
    if isinstance(head, Eagle3Spec):
        for switch in ("norm_before_residual", "fc_norm", "norm_output"):
            if getattr(head, switch):
                yield Requirement(switch, switch, f"loss.{switch}=false")
        if (taps := len(shape.target_layer_ids)) != 3:
            yield Requirement("eagle3_taps", f"EAGLE-3 on {taps} target layers", "three loss.target_layer_ids")


def _backbone_requirements(shape: Architecture) -> Iterator[Requirement]:
    if shape.sliding_layers:
        name = "eagle3_window" if isinstance(shape.head, Eagle3Spec) else "window"
        yield Requirement(name, "a sliding window", "loss.sliding_window=null")
    if shape.causal_layers:
        fix = "loss.causal_blocks=false"
        yield Requirement("causal", "causal blocks", fix)
        if len(shape.causal_layers) < shape.num_layers:
            yield Requirement("partly_causal", "causal blocks in only some layers", fix)
        if len(shape.sliding_layers) < shape.num_layers:  # speculators and vLLM read these differently
            yield Requirement("causal_and_full", "causal blocks beside full attention", fix)


def _target_requirements(shape: Architecture, source: ModelSource) -> Iterator[Requirement]:
    fix = "another model.name"
    if source.name == TINY:
        yield Requirement("tiny_tokenizer", "the tokeniser of model=tiny", fix)
    if not any("embed_tokens." in name for name in meta_causal_lm(source).state_dict()):
        yield Requirement("other_tensor_names", "a draft for a target without Llama's tensor names", fix)
    if source.own_config.model_type.startswith("gemma") and not isinstance(shape.head, Eagle3Spec):
        yield Requirement("gemma_embedding", "a draft that reads Gemma's embeddings unscaled", fix)
