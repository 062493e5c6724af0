"""`deps.txt` and `deps.html`, from `deps.json`."""

from typing import Any

from harness.diag.deps import analysis, text
from harness.engine.observer import Findings
from harness.io.files import write_atomic
from harness.io.run_folder import RankDir
from harness.report.page.render import write_page


def publish_graph(folder: RankDir) -> Findings:
    graph = analysis.load(folder)
    document, tasks = graph.document, graph.tasks
    write_atomic(folder.deps_text, text.as_text(graph))
    page = write_page(
        folder.deps_page,
        "deps.html",
        graph=graph,
        gradients=text.gradient_message(graph),
        caveat=text.CAVEAT,
        total_ms=graph.milliseconds(range(len(tasks))),
        data=_compact(graph),
    )
    findings = Findings(pages={"diag/dep_gen": page})
    findings.notes.append(
        f"dep-gen: step {document['step']} has {len(tasks):,} operators and {len(graph.reduced):,} reduced edges; "
        f"see {page}."
    )
    if document["parameters_without_gradient"]:
        findings.alerts.append(f"dep-gen found unused parameters.\n{text.gradient_message(graph)}\nUse or freeze them.")
    if graph.agreement.same is False:
        hint = "Make every rank issue every collective, whatever its data."
        findings.alerts.append(f"dep-gen found ranks with different collectives.\n{graph.agreement.message}\n{hint}")
    return findings


def _compact(graph: analysis.Graph) -> dict[str, Any]:
    """The graph as data for the page's script. Strings are indices into `words`, since layers repeat them."""
    indices: dict[str, int] = {}

    def ref(string: str) -> int:
        return indices.setdefault(string, len(indices))

    tensors = graph.document["tensors"]
    tasks = [
        [ref(task["op"]), ref(text.signature(task, tensors)), task["dur_ns"] // 1000, [*map(ref, task["scope"])]]
        for task in graph.tasks
    ]
    edges = [[*pair, int(pair in graph.reduced), ref(", ".join(sorted(kinds)))] for pair, kinds in graph.kinds.items()]
    collectives = [collective["task_id"] for collective in graph.document["collectives"]]
    return {
        "words": [*indices],
        "tasks": tasks,
        "edges": edges,
        "critical": graph.critical_path,
        "collectives": collectives,
    }
