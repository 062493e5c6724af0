"""`deps.txt`: the graph for a terminal, grep or diff."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from harness.diag.deps.analysis import FORMAT_VERSION, Graph
from harness.errors import listed

CAVEAT = (
    "Durations are host times under tracing: an asynchronous collective or kernel shows only its launch. "
    "Tensors are identified by storage, so disjoint slices of one buffer appear to depend on each other."
)
_MAX_SHAPES = 4
_MAX_NAMES = 5


def gradient_message(graph: Graph) -> str:
    names = graph.document["parameters_without_gradient"]
    if names is None:
        return "The step ended before its gradients were complete."
    if not names:
        return "Every trainable parameter has a gradient path."
    return f"No gradient reaches {listed(names, _MAX_NAMES)}."


def signature(task: dict[str, Any], tensors: list[dict[str, Any]]) -> str:
    """Such as `float32[8, 64], head.weight float32[64, 2] -> float32[8, 2]`."""

    def arguments(direction: str) -> str:
        args = [arg for arg in task["args"] if direction in arg["direction"]]
        labels = [f"{tensors[arg['tensor_id']]['name'] or ''} {arg['dtype']}{arg['shape']}".strip() for arg in args]
        more = [f"{len(labels) - _MAX_SHAPES} more"] if len(labels) > _MAX_SHAPES else []
        return ", ".join(labels[:_MAX_SHAPES] + more) or "()"

    return f"{arguments('in')} -> {arguments('out')}"


def as_text(graph: Graph) -> str:
    return "".join(f"{line}\n" for line in _lines(graph))


def _lines(graph: Graph) -> Iterator[str]:
    document, tasks = graph.document, graph.tasks
    incomplete = "" if document["complete"] else ", cut short by a failure"
    phases = ", ".join(f"{phase} {count}" for phase, count in Counter(task["phase"] for task in tasks).items())
    yield f"dep-gen version={FORMAT_VERSION}: step {document['step']} on rank {document['rank']}{incomplete}"
    yield f"{len(tasks)} tasks ({phases}), {len(document['tensors'])} tensors"
    yield f"{len(graph.kinds)} edges, {len(graph.reduced)} once reduced"
    yield from (gradient_message(graph), graph.agreement.message, CAVEAT)
    yield from (f"  no gradient: {name}" for name in document["parameters_without_gradient"] or ())

    yield "\nCOLLECTIVES"
    yield from (f"{collective['task_id']:>7}  {collective['call']}" for collective in document["collectives"])

    times = f"{graph.milliseconds(graph.critical_path):.2f} of {graph.milliseconds(range(len(tasks))):.2f} ms"
    yield f"\nCRITICAL PATH: {len(graph.critical_path)} tasks, {times}"
    for task in map(tasks.__getitem__, graph.critical_path):
        yield f"{task['task_id']:>7}  {task['dur_ns'] / 1e6:9.3f} ms  {_title(task)}"

    yield "\nTASKS, with their neighbours. One in brackets is implied by a longer path, and is not a reduced edge."
    before: list[list[str]] = [[] for _ in tasks]
    after: list[list[str]] = [[] for _ in tasks]
    for pred, succ in sorted(graph.kinds):
        template = "{}" if (pred, succ) in graph.reduced else "[{}]"
        before[succ].append(template.format(pred))
        after[pred].append(template.format(succ))
    for task, preds, succs in zip(tasks, before, after, strict=True):
        yield f"{task['task_id']:>7}  {_title(task)}  in={len(preds)} out={len(succs)}"
        yield f"         {signature(task, document['tensors'])}"
        yield f"         needs {' '.join(preds) or '-'}; feeds {' '.join(succs) or '-'}"


def _title(task: dict[str, Any]) -> str:
    return f"{task['op']}  {task['phase']}  {task['module'] or '-'}"
