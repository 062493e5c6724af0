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
        gradients=text.gradient_words(graph),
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
        findings.alerts.append(f"dep-gen found unused parameters.\n{text.gradient_words(graph)}\nUse or freeze them.")
    if graph.agreement.same is False:
        cure = "Make every rank issue every collective, whatever its data."
        findings.alerts.append(f"dep-gen found ranks out of step.\n{graph.agreement.words}\n{cure}")
    return findings


def _compact(graph: analysis.Graph) -> dict[str, Any]:
    """Each distinct string once, since layers repeat them."""
    places: dict[str, int] = {}

    def word(string: str) -> int:
        return places.setdefault(string, len(places))

    tensors = graph.document["tensors"]
    tasks = [
        [word(task["op"]), word(text.signature(task, tensors)), task["dur_ns"] // 1000, [*map(word, task["scope"])]]
        for task in graph.tasks
    ]
    edges = [[*pair, int(pair in graph.reduced), word(", ".join(sorted(kinds)))] for pair, kinds in graph.kinds.items()]
    collectives = [collective["task_id"] for collective in graph.document["collectives"]]
    return {
        "words": [*places],
        "tasks": tasks,
        "edges": edges,
        "critical": graph.critical_path,
        "collectives": collectives,
    }
