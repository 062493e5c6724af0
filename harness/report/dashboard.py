"""The W&B workspace: which panels it has, and the metrics that each shows."""

from typing import Any, Literal, NamedTuple


class Panel(NamedTuple):
    title: str
    metric: str
    kind: Literal["line", "lines", "table", "page"] = "line"  # for `lines`, `metric` is a regular expression


_DRAFT = [
    Panel("Accepted length, by real decoding", "eval/accepted_length"),
    Panel("Accepted length, as training estimates it", "eval/tau_greedy"),
    Panel("Accuracy by position in the block", r"eval/accuracy_position_\d+", "lines"),
    Panel("Acceptance by position", "eval/acceptance", "table"),
]
EVALUATION = {
    **dict.fromkeys(("dspark", "domino", "dflash", "dpace"), ("drafts", _DRAFT)),
    "ibot": (
        "iBOT",
        [
            Panel("k-NN accuracy", "eval/knn_accuracy"),
            Panel("Linear probe", "eval/linear_accuracy"),
            Panel("Effective rank", "eval/effective_rank"),
            Panel("Entropy of the targets", r"eval/(cls|patch)_entropy", "lines"),
        ],
    ),
    "sft": ("SFT", [Panel("Token accuracy", "eval/accuracy")]),
    "dpo": (
        "DPO",
        [
            Panel("Reward accuracy", "eval/reward_accuracy"),
            Panel("Reward margin", "eval/reward_margin"),
            Panel("Rewards", r"eval/reward_(chosen|rejected)", "lines"),
        ],
    ),
}
_ENVIRONMENT = ("autoload.effective", "autoload.torch_npu_loaded", "run.world_size", "run.backend", "run.precision")


def sections(losses: list[str]) -> dict[str, list[Panel]]:
    return {
        "Training": [
            Panel("Loss", "train/loss"),
            Panel("Held-out loss", "eval/loss"),
            Panel("Gradient norm", "train/grad_norm"),
            Panel("Learning rate", "train/lr"),
            Panel("Steps skipped as not finite", "train/skipped_steps"),
        ],
        **{f"Evaluation: {EVALUATION[loss][0]}": EVALUATION[loss][1] for loss in losses},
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
