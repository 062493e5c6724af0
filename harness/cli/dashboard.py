"""Build a W&B workspace: training, each loss's own evaluation, throughput, ranks, memory, environment and sweep."""

import importlib.util
import os
from pathlib import Path

from harness.cli import options as shared
from harness.config.compose import Composer
from harness.config.record import choice_keys, flattened
from harness.errors import UserError, nearest
from harness.io.run_folder import RunRecord
from harness.io.sweep_folder import SweepFolder
from harness.losses.config import LossConfig, discover_losses
from harness.report.dashboard import USUAL_COORDINATES, Coordinate, sections, workspace
from harness.report.page.sweep_charts import is_logarithmic
from harness.report.wandb_run import QUALITY, has_credentials
from harness.run.spec import load_config, load_recorded_job
from harness.terminal import show


def main(arguments: list[str]) -> None:
    parser = shared.parser("dashboard", __doc__)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", metavar="RUN_OR_SWEEP", help="fit it to these runs' losses and swept keys")
    add("--project", help="default: the run's, WANDB_PROJECT, or lockstep")
    add("--entity", help="a user or a team (default: the run's, WANDB_ENTITY, or your W&B default)")
    add("--loss", action="append", default=[], help="only this loss's evaluation; may be repeated")
    add("--config-dir", help="a further folder of config files, for a loss of your own")
    add("--dry-run", action="store_true", help="list the panels, with no account and no network")
    options = parser.parse_args(arguments)
    sweep = SweepFolder(options.folder.expanduser()) if options.folder else None
    paths = [job.path for job in sweep.jobs() if job.config.exists()] or [sweep.path] if sweep else []
    records = list(map(RunRecord.open, paths))
    losses = {name: _named_loss(name, Composer(config_dir=options.config_dir)) for name in options.loss}
    losses |= {name: _loss_of(each) for name, each in {each.settings["loss"]["name"]: each for each in records}.items()}
    layout = sections(losses or discover_losses(), [record.folder for record in records])
    coordinates = (_coordinates(sweep, records) if sweep else []) or list(USUAL_COORDINATES)
    recorded = records[0].settings["wandb"] if records else {}
    project = options.project or recorded.get("project") or os.environ.get("WANDB_PROJECT") or "lockstep"
    entity = options.entity or recorded.get("entity") or os.environ.get("WANDB_ENTITY")
    if options.dry_run:
        for name, panels in layout.items():
            show(name, *(f"  {panel.title}: {panel.metric}" for panel in panels))
        axes = ", ".join([*(each.key for each in coordinates), QUALITY])
        show("Sweep", f"  Parallel coordinates: {axes}", "  Ranking: sweep/ranking")
        return
    if importlib.util.find_spec("wandb_workspaces") is None:
        raise UserError("The dashboard needs an extra package: pip install wandb-workspaces")

    import wandb

    if not has_credentials(wandb.setup().settings):
        raise UserError(
            "A workspace is saved in your W&B account. Run `wandb login`; with no account, use `wandb leet`."
        )
    try:
        saved = workspace(entity or str(wandb.Api().default_entity), project, layout, coordinates).save()
    except Exception as error:  # wandb and wandb-workspaces share no base class
        raise UserError(
            f"W&B did not save the workspace: {error}. Check --entity, and that a run has created the project "
            f"{project}."
        ) from error
    show(f"Open the workspace at {saved.url}")


def _named_loss(name: str, composer: Composer) -> LossConfig | type[LossConfig]:
    if name in discover_losses():
        return discover_losses()[name]
    if name not in (choices := composer.choices("loss")):
        raise UserError(
            f"--loss {name} does not exist. Did you mean {nearest(name, choices)}? Yours needs --config-dir."
        )
    return load_config([f"loss={name}"], composer).loss


def _loss_of(record: RunRecord) -> LossConfig | type[LossConfig]:
    builtin = discover_losses().get(record.settings["loss"]["_target_"])
    return builtin or load_recorded_job(record, [], trains=False, checks_data=False).config.loss


def _coordinates(sweep: SweepFolder, records: list[RunRecord]) -> list[Coordinate]:
    configs, found = [flattened(record.settings) for record in records], []
    for swept in dict.fromkeys(key for entry in sweep.entries() for key in entry.values):
        for key in choice_keys(swept):
            if len(values := {str(config[key]) for config in configs if key in config}) > 1:
                found.append(Coordinate(key, is_logarithmic(values)))
                break
    return found
