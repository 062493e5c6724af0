"""A sweep in W&B: one more run in its group, with the ranking."""

import secrets

from harness.engine.observer import StepRecord
from harness.report.config import WandbConfig
from harness.report.ranking import SweepSummary
from harness.report.wandb_agent import Agent
from harness.report.wandb_parts import parts_of, unsynced
from harness.report.wandb_run import QUALITY, UPLOAD, Identity, WandbRun, choose_mode, group_name
from harness.terminal import command_line


def upload_summary(summary: SweepSummary, config: WandbConfig, agent: Agent | None = None) -> WandbRun | None:
    """A later summary replaces it. To a W&B agent it is the run, and the best setting's mean is its metric."""
    if (mode := choose_mode(config)) == "disabled" or not (started := summary.folder.jobs()):
        return None
    agent = agent or Agent(**summary.folder.read_job_list().get("agent") or {"run_id": None})
    own_id = f"{started[0].read_metadata().get('wandb_id') or secrets.token_hex(6)}s"
    group = group_name(config.group, summary.folder)
    identity = Identity(agent.run_id or own_id, "summary", group, "summary", dict(agent.parameters), agent.sweep_id)
    jobs = [{key: value for key, value in job.items() if key != "values"} for job in summary.jobs]
    record = StepRecord(tables={"sweep/ranking": summary.flat(), "sweep/jobs": jobs})
    if agent.run_id and len(summary.rankings) == 1:
        best = summary.rankings[0]["rows"][0]
        record.numbers = dict.fromkeys([summary.job(best["jobs"][0])["metric"], QUALITY], best["mean"])
    with WandbRun(config, mode, summary.folder.path, identity, record_command=False) as run:
        run.on_step(record)
    return run


def next_steps(summary: SweepSummary, run: WandbRun | None) -> dict[str, str]:
    """One command for whatever the jobs and the summary have recorded offline."""
    if run is None:
        return {}
    root = summary.folder.path
    offline = [job.path for job in summary.folder.jobs() if unsynced(parts_of(job.path))]
    depths = sorted({len(job.relative_to(root).parts) for job in offline} | ({0} if run.mode == "offline" else set()))
    if run.has_failed or not depths:
        return run.next_steps
    patterns = (f"{command_line(root)}{'/*' * depth}/wandb/offline-run-*" for depth in reversed(depths))
    return {UPLOAD: f"wandb sync {' '.join(patterns)}"}
