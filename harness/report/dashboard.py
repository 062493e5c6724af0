"""The W&B workspace: which panels it has, and the metrics that each shows."""

from typing import Any

from harness.losses.config import Panel, discover_losses

_ENVIRONMENT = ("autoload.effective", "autoload.torch_npu_loaded", "run.world_size", "run.backend", "run.precision")


def sections(losses: list[str]) -> dict[str, list[Panel]]:
    chosen = [(name, discover_losses()[name]) for name in losses]
    return {
        "Training": [
            Panel("Loss", "train/loss"),
            Panel("Held-out loss", "eval/loss"),
            Panel("Gradient norm", "train/grad_norm"),
            Panel("Learning rate", "train/lr"),
            Panel("Steps skipped as not finite", "train/skipped_steps"),
        ],
        **{f"Evaluation: {each.dashboard_title or name}": list(each.panels) for name, each in chosen if each.panels},
        "Throughput": [
            Panel("Seconds per step", "time/step"),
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
            Panel("Share of the time", r"bottleneck/.*", "lines"),
            Panel("Memory in use, bytes", r"memory/used_bytes/.*", "lines"),
            Panel("Heaviest rank over the mean", "data/rank_imbalance"),
            Panel("Straggler history", "stragglers/history", "table"),
        ],
        "Environment": [
            Panel("Ranks and hosts", "stragglers/ranks", "table"),
            Panel("Operator graph", "diag/dep_gen", "page"),
            Panel("Time and memory by scope", "diag/scope_stats", "page"),
        ],
    }


def workspace(entity: str, project: str, losses: list[str]) -> Any:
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

    layout = {name: list(map(built, section)) for name, section in sections(losses).items()}
    layout["Environment"].insert(0, panels.RunComparer(diff_only=True))
    return views.Workspace(
        entity=entity,
        project=project,
        name="Lockstep",
        sections=[views.Section(name=name, panels=section, is_open=True) for name, section in layout.items()],
        settings=views.WorkspaceSettings(x_axis="step"),
        runset_settings=views.RunsetSettings(pinned_columns=[f"config:{key}" for key in _ENVIRONMENT]),
    )
