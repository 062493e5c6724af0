"""`actions.jsonl`: what was done about a straggler, or on request. Imports no torch."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from harness.io.files import JsonLines, read_jsonl
from harness.io.run_folder import DiagDir

FORMAT_VERSION = 1
_RANKS_NAMED = 4
_REASONS = {
    "request": ", on request",
    "record": ", as in the run that this one repeats",
    "resume": ", after a resume",
    "no gain": ", since uneven ones made the step no faster",
}


def log_action(diag: DiagDir, step: int, action: str, **details: Any) -> str:
    """Returns it in words."""
    with closing(JsonLines(diag.actions, FORMAT_VERSION)) as lines:
        lines.write(line := {"step": step, "action": action, **details})
    return describe(line)


def read_actions(diag: DiagDir, action: str | None = None) -> Iterator[dict[str, Any]]:
    return (line for line in read_jsonl(diag.actions, FORMAT_VERSION) if action in (None, line["action"]))


def describe(line: dict[str, Any]) -> str:
    match line["action"]:
        case "rebalance":
            done = f"from step {line['from_step']} on, {_shares(line['shares'])}"
        case "trace":
            done = _comparison(line)
        case "stop" if "hosts" in line:
            done = f"saving and stopping, to go on without {', '.join(line['hosts'])}"
        case action:
            done = {"save": "saving", "stop": "saving and stopping", "evaluate": "evaluated"}[action]
    return f"Step {line['step']}: {done}{_REASONS.get(line['by'], '')}{' (a drill)' * line.get('drill', False)}."


def _shares(shares: list[float]) -> str:
    reduced = [(rank, share / max(shares)) for rank, share in enumerate(shares) if share < max(shares)]
    named = [f"rank {rank} is dealt {part:.0%} of a full share" for rank, part in reduced[:_RANKS_NAMED]]
    more = [f"{len(reduced) - _RANKS_NAMED} more are dealt less"] * (len(reduced) > _RANKS_NAMED)
    return ", ".join(named + more) or "all ranks have equal shares"


def _comparison(line: dict[str, Any]) -> str:
    rank, *peer = line["ranks"]
    lists = [
        f"{kind} {', '.join('{name} (+{excess_ms:.1f} ms)'.format_map(each) for each in line[kind][:3])}"
        for kind in ("scopes", "operators")
        if line[kind]
    ]
    if not peer:
        return f"profiled rank {rank}, which spent most in {', and in '.join(lists) or 'nothing that it could name'}"
    return f"in a profile, rank {rank} took longer than rank {peer[0]} in {', and in '.join(lists) or 'nothing'}"
