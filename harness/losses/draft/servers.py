"""Which drafts the servers can load."""

import logging

from harness.losses.draft.architecture import (
    Architecture,
    CustomSpec,
    DFlash2Spec,
    Eagle3Spec,
    GruHeadSpec,
    MarkovHeadSpec,
)
from harness.losses.draft.layouts import LAYOUTS, method_name
from harness.models.source import ModelSource

log = logging.getLogger(__name__)


def warn_if_unservable(shape: Architecture, source: ModelSource) -> None:
    reasons = [unsupported_part(layout, shape) for layout in LAYOUTS]
    if all(reasons) and not isinstance(shape.head, CustomSpec):
        log.warning("No server can load this draft for %s: no layout holds %s.", source.name, reasons[0])


def unsupported_part(layout: str, shape: Architecture) -> str | None:
    head, method = shape.head, method_name(shape)
    if isinstance(head, GruHeadSpec) and layout != "sglang":
        return "Domino's GRU head"
    if layout == "deepspec" and method != "dspark":
        return "DFlash, whose labels DeepSpec would shift by one position" if head is None else f"loss={method}"
    if layout == "deepspec" and (shape.sliding_layers or shape.causal_layers):
        return "sliding windows or causal blocks"
    if layout == "speculators":
        if isinstance(head, MarkovHeadSpec) and head.kind != "vanilla":
            return f"the {head.kind} Markov head, as vLLM builds only the vanilla one"
        if shape.causal_layers and len(shape.sliding_layers) < shape.num_layers:
            return "causal blocks beside full attention, which speculators and vLLM read differently"
    holds_subset = isinstance(head, Eagle3Spec) or (layout == "speculators" and not isinstance(head, DFlash2Spec))
    if shape.draft_vocab_size is not None and not holds_subset:
        return f"a draft vocabulary (loss.draft_vocab_size={shape.draft_vocab_size})"
    return None
