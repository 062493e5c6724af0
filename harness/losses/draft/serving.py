"""What each layout can hold, and the command that serves it."""

import json
from pathlib import Path

from harness.errors import UserError
from harness.losses.draft.architecture import Architecture, GruHeadSpec, MarkovHeadSpec

LAYOUTS = ("sglang", "deepspec", "speculators")


def check_layout(layout: str, shape: Architecture) -> None:
    if not (obstacle := _obstacle(layout, shape)):
        return
    others = " or ".join(f"--layout {other}" for other in LAYOUTS if not _obstacle(other, shape))
    cure = f"Use {others}." if others else "No layout can: train with loss.draft_vocab_size=null to serve this head."
    raise UserError(f"The {layout} layout cannot hold {obstacle}. {cure}")


def command(layout: str, shape: Architecture, target: str, revision: str | None, draft: Path) -> list[str]:
    method = "dspark" if isinstance(shape.head, MarkovHeadSpec) else "dflash"
    pinned = ["--revision", revision] if revision else []
    if layout == "deepspec":
        return ["python", "eval.py", "--target_name_or_path", target, "--draft_name_or_path", str(draft)]
    if layout == "speculators":
        options = {"method": method, "model": str(draft), "num_speculative_tokens": shape.proposals}
        return ["vllm", "serve", target, *pinned, "--speculative-config", json.dumps(options)]
    drafting = ["--speculative-algorithm", method.upper(), "--speculative-draft-model-path", str(draft)]
    return ["python", "-m", "sglang.launch_server", "--model-path", target, *pinned, *drafting]


def _obstacle(layout: str, shape: Architecture) -> str | None:
    head = shape.head
    if isinstance(head, GruHeadSpec) and layout != "sglang":
        return "Domino's GRU head"
    if head is None and layout == "deepspec":
        return "DFlash, whose labels DeepSpec would take to be one place further on"
    if isinstance(head, MarkovHeadSpec) and head.kind != "vanilla" and layout == "speculators":
        return f"the {head.kind} Markov head, as vLLM builds only the vanilla one"
    if shape.draft_vocab_size is not None and layout != "speculators":
        return f"a draft vocabulary (loss.draft_vocab_size={shape.draft_vocab_size})"
    return None
