"""A straggler report in words."""

from typing import Any

from harness.diag.config import IS_A_DRILL
from harness.diag.stragglers.bottleneck import bottleneck_message

_FINDINGS = {
    "device": "computes slowly for the work it has",
    "work": "is assigned more work",
    "data": "gets its data late",
    "gc": "pauses for garbage collection",
    "link": "has a slow link",
}
ADVICE = {
    "device": "Check its clocks, temperature and other processes, or leave the host out.",
    "work": "Raise the batch size so that ranks can be balanced, or lower data.max_length.",
    "data": "Check its storage and free cores, or raise loader.prefetch.",
    "gc": "Collect on all ranks at once with diag.gc.every=100, or keep fewer Python objects alive on it.",
    "link": "Check its network adapter, cable and switch port, or leave the host out.",
}


def verdict(report: dict[str, Any]) -> str:
    """The report as one line, with the compute, wait and data times."""
    if not report["ranks"]:
        return f"Step {report['step']}: still warming up, no timings yet."
    if report["suspects"]:
        finding = "; ".join(
            f"rank {suspect['rank']} {_FINDINGS[suspect['cause']]} "
            f"({'straggler' if suspect in report['stragglers'] else 'suspect'}, +{suspect['excess_ms']:.0f} ms"
            f"{', a drill' * suspect.get('drill', False)})"
            for suspect in report["suspects"][:3]
        )
    elif len(report["ranks"]) == 1:
        finding = "one rank, no peers to compare"
    else:
        finding = "no straggler" if report["judged"] else "too few steps to judge yet"
    times = ", ".join(f"{name} {_range_of(report['ranks'], f'{name}_ms')} ms" for name in ("compute", "wait", "data"))
    line = f"Step {report['step']}: {finding}. Per step: {times}."
    return f"{line} {bottleneck_message(report)}" if report.get("bottleneck") and not report["suspects"] else line


def alert(straggler: dict[str, Any], report: dict[str, Any]) -> str:
    """Three lines: the finding, the evidence, and what to do."""
    title = f"Straggler: rank {straggler['rank']} on {straggler['host']} {_FINDINGS[straggler['cause']]}."
    lost = "With a full share it would have lost" if straggler.get("rebalanced") else "It lost"
    where = f", mostly in {straggler['section']}" if straggler.get("section") else ""
    evidence = (
        f"{lost} {straggler['excess_ms']:.0f} ms a step to its peers ({straggler['share']:.0%} of a step, "
        f"{straggler['pattern']}{where}) in the {report['steps']} steps up to {report['step']}, "
        "and was slow in the previous window too."
    )
    lines = ([title, straggler.get("drill") and IS_A_DRILL], [evidence, straggler.get("gpu")], [straggler["action"]])
    return "\n".join(" ".join(filter(None, line)) for line in lines)


def _range_of(rows: list[dict[str, Any]], column: str) -> str:
    low, high = (f"{extreme(row[column] for row in rows):.0f}" for extreme in (min, max))
    return low if low == high else f"{low}-{high}"
