"""The W&B workspace: which panels it has, and the metrics that each shows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from harness.io.run_folder import RunFolder
from harness.losses.config import LossConfig, Panel
from harness.report.wandb_run import QUALITY

Sections = dict[str, list[Panel]]

PINNED = ("autoload.effective", "autoload.torch_npu_loaded", "run.world_size", "run.backend", "run.precision")
_POSITION = re.compile(r"_\d+$")  # of an entry of a vector metric
_WITHOUT_A_PANEL = ("train/empty_steps", "eval/examples")
_TRAINING = [
    Panel("Quality: the loss's own metric", QUALITY),
    Panel("Loss", "train/loss"),
    Panel("Held-out loss", "eval/loss"),
    Panel("Gradient norm", "train/grad_norm"),
    Panel("Learning rate", "train/lr"),
    Panel("Steps skipped as not finite", "train/skipped_steps"),
]
_SYSTEM = {
    "Throughput": [
        Panel("Seconds per step", "time/step"),
        Panel("Seconds per phase", r"time/phase/.*", "lines"),
        Panel("Bottleneck: shares of the time", r"bottleneck/.*", "lines"),
        Panel("Examples per second", "throughput/examples_per_second"),
        Panel("Tokens per second", "throughput/tokens_per_second"),
        Panel("TFLOPS per device", "throughput/tflops_per_device"),
        Panel("Padding", "data/padding_share"),
    ],
    "Ranks": [
        Panel("Confirmed stragglers", "stragglers/confirmed"),
        Panel("Compute, ms per step", r"ranks/compute_ms/.*", "lines"),
        Panel("Waiting, ms per step", r"ranks/wait_ms/.*", "lines"),
        Panel("Data, ms per step", r"ranks/data_ms/.*", "lines"),
        Panel("Heaviest rank over the mean", "data/rank_imbalance"),
        Panel("Straggler history", "stragglers/history", "table"),
        Panel("Actions taken", "diag/actions", "table"),
    ],
    "Memory": [
        Panel("Peak, bytes", "memory/peak_bytes"),
        Panel("In use, bytes", r"memory/used_bytes/.*", "lines"),
        Panel("Scopes at the peak", "memory/peak_scopes", "table"),
    ],
    "Environment": [
        Panel("Autoload record of each rank", "autoload/ranks", "table"),
        Panel("Ranks and hosts", "stragglers/ranks", "table"),
        Panel("Operator graph", "diag/dep_gen", "page"),
        Panel("Time and memory by scope", "diag/scope_stats", "page"),
    ],
}


class Coordinate(NamedTuple):
    """One axis of the parallel coordinates."""

    key: str  # of the config
    is_log: bool = False


USUAL_COORDINATES = (
    *(Coordinate("loss.name"), Coordinate("optim.lr", is_log=True), Coordinate("optim.weight_decay")),
    *(Coordinate("loader.batch_size"), Coordinate("seed")),
)


def sections(losses: Mapping[str, LossConfig | type[LossConfig]], runs: Iterable[RunFolder] = ()) -> Sections:
    """Whatever else `runs` have logged of their training and evaluation gets a panel too."""
    layout = {"Training": _TRAINING}
    for name, loss in losses.items():
        declared = {panel.metric for panel in (*_TRAINING, *loss.panels)}
        own = [Panel(metric, metric) for metric in [loss.quality.metric] if metric not in declared] + list(loss.panels)
        layout |= {f"Evaluation: {loss.dashboard_title or name}": own} if own else {}
    shown = [panel for section in layout.values() for panel in section]
    others = [
        each for each in dict.fromkeys(panel for run in runs for panel in _logged_by(run)) if not _has(shown, each)
    ]
    return layout | ({"Other metrics": others} if others else {}) | _SYSTEM


def workspace(entity: str, project: str, layout: Sections, coordinates: Sequence[Coordinate]) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as views

    def built(panel: Panel) -> Any:
        match panel.kind:
            case "line":
                return panels.LinePlot(title=panel.title, x="step", y=[panel.metric])
            case "lines":
                return panels.LinePlot(title=panel.title, x="step", metric_regex=f"^{panel.metric}$")
            case "table":
                return panels.WeavePanelSummaryTable(table_name=panel.metric)
            case "page":
                return panels.MediaBrowser(title=panel.title, media_keys=[panel.metric])

    drawn = {name: list(map(built, section)) for name, section in layout.items()}
    drawn["Environment"].insert(0, panels.RunComparer(diff_only=True))
    column = panels.ParallelCoordinatesPlotColumn
    columns = [column(panels.Config(each.key), display_name=each.key, log=each.is_log) for each in coordinates]
    drawn["Sweep"] = [
        panels.ParallelCoordinatesPlot([*columns, column(panels.SummaryMetric(QUALITY))], title="Settings and quality"),
        panels.WeavePanelSummaryTable(table_name="sweep/ranking"),
    ]
    return views.Workspace(
        entity=entity,
        project=project,
        name="Lockstep",
        sections=[views.Section(name=name, panels=section, is_open=True) for name, section in drawn.items()],
        settings=views.WorkspaceSettings(x_axis="step"),
        runset_settings=views.RunsetSettings(pinned_columns=[f"config:{key}" for key in PINNED]),
    )


def _logged_by(run: RunFolder) -> Iterable[Panel]:
    for name in run.last_metrics():
        if name.startswith(("train/", "eval/")) and name not in _WITHOUT_A_PANEL:
            vector = _POSITION.sub("", name)
            yield Panel(name, name) if vector == name else Panel(vector, rf"{re.escape(vector)}_\d+", "lines")


def _has(shown: Sequence[Panel], other: Panel) -> bool:
    return any(
        panel.metric == other.metric or (panel.kind == "lines" and re.fullmatch(panel.metric, other.metric))
        for panel in shown
    )
