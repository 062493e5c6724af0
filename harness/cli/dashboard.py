"""Build a W&B workspace: training, each loss's own evaluation, throughput, ranks and environment."""

import importlib.util
import os

from harness.cli import options as shared
from harness.errors import UserError
from harness.losses.config import discover_losses
from harness.report.dashboard import sections, workspace
from harness.terminal import show


def main(arguments: list[str]) -> None:
    parser = shared.parser("dashboard", __doc__)
    add = parser.add_argument
    add("--project", default=os.environ.get("WANDB_PROJECT") or "lockstep", help="default: WANDB_PROJECT, or lockstep")
    add("--entity", default=os.environ.get("WANDB_ENTITY"), help="a user or a team (default: your W&B default)")
    add("--loss", action="append", choices=discover_losses(), help="only this loss's evaluation; may be repeated")
    add("--dry-run", action="store_true", help="list the panels, with no account and no network")
    options = parser.parse_args(arguments)
    losses = options.loss or list(discover_losses())
    if options.dry_run:
        for name, panels in sections(losses).items():
            show(name, *(f"  {panel.title}: {panel.metric}" for panel in panels))
        return
    if importlib.util.find_spec("wandb_workspaces") is None:
        raise UserError("The dashboard needs an extra package: pip install wandb-workspaces")

    import wandb

    from harness.report.wandb_run import has_credentials

    if not has_credentials(wandb.setup().settings):
        raise UserError(
            "A workspace is saved in your W&B account. Run `wandb login`; with no account, use `wandb leet`."
        )
    try:
        saved = workspace(options.entity or str(wandb.Api().default_entity), options.project, losses).save()
    except Exception as error:  # wandb and wandb-workspaces share no base class
        raise UserError(
            f"W&B did not save the workspace: {error}. Check --entity, and that a run has created the project "
            f"{options.project}."
        ) from error
    show(f"Open the workspace at {saved.url}")
