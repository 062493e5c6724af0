"""Logs a run to Weights & Biases from rank 0, on a background thread so that nothing W&B does can hold up training."""

import logging
import os
import queue
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from harness.config.record import Settings
from harness.diag.action_log import describe, read_actions
from harness.diag.config import IS_A_DRILL
from harness.engine.observer import Observer, StepRecord
from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.io.sweep_folder import SweepFolder
from harness.redaction import redact
from harness.report import wandb_service
from harness.report.config import MAX_NAME_LENGTH, WandbConfig
from harness.report.wandb_agent import hide_agent_from_wandb
from harness.report.wandb_parts import ends_with_exit, last_step_in, parts_of, repair, unsynced, upload
from harness.report.wandb_rows import RowAverager, Timed, media_of
from harness.terminal import command_line

log = logging.getLogger(__name__)

QUALITY = "quality"  # the loss's own metric again, under one name for all losses
UPLOAD = "Upload to W&B"
_MAX_ALERT_TITLE = 64
_RECORDS_IN_CONFIG = 64  # the table autoload/ranks has every rank's
_BURST_SECONDS = 5.0  # rows are sent in batches; sending one alone costs about 50% more
_GRACE_SECONDS = 5.0  # added to W&B's own timeouts
_ROWS_PER_CALL = 100
_ARTIFACT_TIMEOUT_FACTOR = 60  # times wandb.timeout, for the upload of a model
_AUTOLOAD_COLUMNS = ("rank", "setting", "effective", "torch_imported", "torch_npu_loaded")
_BEST = {
    "max": re.compile(r"eval/.*(accuracy|accepted_length|tau|margin)"),
    "min": re.compile(r"train/loss$|eval/(loss|ce|l1|preference)$"),
}


class Identity(NamedTuple):
    id: str
    name: str
    group: str | None
    job_type: str
    config: dict[str, Any]
    sweep_id: str | None = None  # of a W&B agent
    autoload: Sequence[Mapping[str, Any]] = ()  # each rank's record

    @property
    def has_drill(self) -> bool:
        return bool(self.config.get("diag", {}).get("fault", {}).get("kind"))

    @classmethod
    def of(cls, folder: Path, metadata: Mapping[str, Any], settings: Settings) -> "Identity":
        """From a run's `run.json` and config."""
        sweep, records = metadata["sweep"], metadata.get("autoload", [])
        filterable = {key: each[key] for each in records[:1] for key in ("setting", "effective", "torch_npu_loaded")}
        run_keys = ("world_size", "backend", "precision", "commit", "versions", "model")
        config = {
            **settings,
            "autoload": {"requested": settings["autoload"], **filterable, "records": records[:_RECORDS_IN_CONFIG]},
            "run": {key: metadata[key] for key in run_keys if key in metadata},
        }
        agent = metadata.get("wandb_agent", {})
        for key, value in agent.get("parameters", {}).items():  # the sweep's page finds them by their own names
            if not isinstance(value, dict):
                config |= {f"{key}_settings": config[key]} if isinstance(config.get(key), dict) else {}
                config[key] = value
        own = sweep["name"] if sweep else os.environ.get("WANDB_NAME") or folder.resolve().name
        name = str(settings["wandb"].get("name") or own)[:MAX_NAME_LENGTH]
        group = group_name(settings["wandb"].get("group"), SweepFolder.containing(folder) if sweep else None)
        return cls(metadata["wandb_id"], name, group, settings["loss"]["name"], config, agent.get("sweep_id"), records)


class WandbRun(Observer):
    """One launch's part of a W&B run. With `resumes`, it first sends the rows of `metrics.jsonl` that W&B lacks."""

    def __init__(
        self,
        config: WandbConfig,
        mode: str,
        folder: Path,
        identity: Identity,
        *,
        resumes: bool = False,
        quality: tuple[str, bool] | None = None,  # the loss's own metric, and whether higher is better
        record_command: bool = True,
        every: int = 1,
    ) -> None:
        self._config, self.mode, self._folder, self._identity = config, mode, folder, identity
        self._resumes, self._record_command = resumes, record_command and redact(sys.argv) == sys.argv
        self._upload_seconds = config.timeout * (_ARTIFACT_TIMEOUT_FACTOR if config.artifact else 1)
        self._unsent: deque[Timed] = deque()
        self._averager, self._quality = RowAverager(every), quality[0] if quality else None
        self._tables_sent: dict[str, int] = {}  # how many rows each had
        self._calls: queue.SimpleQueue[bool | None] = queue.SimpleQueue()  # None: send now; else `failed`
        self._next_burst = 0.0
        self._sender = threading.Thread(target=self._send_all, name="wandb", daemon=True)
        self._seen: set[str] = set()
        self._last_sent = -1
        self._run: Any = None
        self.best = {quality[0]: "max" if quality[1] else "min"} if quality else {}  # summaries, beside `_BEST`
        self.next_steps: dict[str, str] = {}
        self.has_failed = False

    def __enter__(self) -> Self:
        import wandb

        # Keeps the first wandb.Table from importing pandas (0.5 s); W&B then detects data frames by type name.
        wandb.util.pd_available = False
        self._last_earlier_step = RunFolder(self._folder).last_metrics().get("step", -1) if self._resumes else -1
        self._sender.start()
        return self

    def on_step(self, record: StepRecord) -> None:
        if self.has_failed:
            return
        self._unsent.append((record, time.time()))
        if record.alerts or record.pages or time.monotonic() >= self._next_burst:
            self._next_burst = time.monotonic() + _BURST_SECONDS
            self._calls.put(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.finish(failed=error is not None)

    def finish(self, *, failed: bool) -> None:
        """Safe to call from any thread. It ends, since each of the sender's calls has a limit."""
        self._calls.put(failed)
        if self._sender.is_alive():
            self._sender.join()

    def _send_all(self) -> None:
        try:
            self._open()
            self._send_records(self._earlier_rows())
            failed = None
            while failed is None:
                failed = self._calls.get()
                self._send_records(self._unsent.popleft() for _ in range(len(self._unsent)))
            self._send_rows(self._averager.flush())
            wandb_service.call(lambda: self._close(failed=failed), self._upload_seconds + _GRACE_SECONDS)
        except Exception as error:  # training goes on, whatever W&B does
            self._give_up(error)
        wandb_service.shut_down(kill=self.has_failed)

    def _give_up(self, error: Exception) -> None:
        self.has_failed = True
        self._unsent.clear()
        log.info("W&B failed with this traceback:", exc_info=error)
        # After an outage the service's own file is complete, and has the tables too.
        is_outage = isinstance(error, TimeoutError) and self._run is not None
        words = ("wandb", "sync", Path(self._run.dir).parent) if is_outage else ("harness", "sync", self._folder)
        self.next_steps = {"Complete it in W&B": (command := command_line(*words))}
        cause = str(error).partition("\n")[0] or type(error).__name__
        log.warning("W&B did not receive all of this run (%s). Nothing is lost; later, run: %s", cause, command)

    def _open(self) -> None:
        repair(parts_of(self._folder))
        earlier = parts_of(self._folder) if self._resumes else []
        if self._identity.sweep_id and self.mode != "online":
            log.warning("This run is offline, so the W&B agent that started it will not see its metric.")
        if self.mode == "online" and (problem := self._try_online(unsynced(earlier))):
            log.warning("W&B could not start online, so this run is recorded offline: %s", problem)
            self.mode = "offline"
        if self.mode == "online":
            self._last_sent = wandb_service.call(lambda: self._run.summary.get("step", -1), self._config.timeout)
            self.next_steps = {"Dashboard": self._run.url}
            return
        self._last_sent = last_step_in(earlier)
        self._start()
        files = Path(self._run.dir).parent
        parts = f"{command_line(files.parent)}/offline-run-*" if earlier else command_line(files)
        self.next_steps = {
            "See the curves": command_line("wandb", "leet", files),
            UPLOAD: f"wandb sync {parts}",
        }

    def _try_online(self, offline_parts: list[Path]) -> str | None:
        """Returns the problem, if any. Offline parts go first, since W&B only appends to a run."""
        import wandb

        if offline_parts and not upload(offline_parts, self._config.timeout):
            return "its earlier offline part could not be uploaded."
        try:
            self._start()
        except (wandb.errors.Error, wandb_service.ServiceStalledError) as error:
            wandb_service.shut_down(kill=True)  # or it would reject the run's id as already in use
            return str(error)
        return None

    def _start(self) -> None:
        import wandb

        def start() -> Any:
            settings = wandb.Settings(
                silent=True,
                console="off",
                x_disable_meta=not self._record_command,
                sweep_id=self._identity.sweep_id,
                init_timeout=self._config.timeout,
                finish_timeout=self._upload_seconds,
                finish_timeout_raises=True,
                x_transaction_log_flush_interval=1,  # seconds; a killed run would otherwise lose the last 15
            )
            # An offline part records `resume` for `wandb sync`, which would otherwise replace the part before it.
            options: dict[str, Any] = {"mode": self.mode, "resume": "allow" if self._resumes else None}
            run = wandb.init(
                dir=self._folder,
                project=self._config.project or os.environ.get("WANDB_PROJECT") or "lockstep",
                entity=self._config.entity,
                tags=[*redact(self._config.tags), *["drill"] * self._identity.has_drill] or None,
                reinit="create_new",  # a user's observer may have a run of its own
                settings=settings,
                **options,
                **redact({key: getattr(self._identity, key) for key in ("id", "name", "group", "job_type", "config")}),
            )
            run.define_metric("step")
            run.define_metric("*", step_metric="step")
            return run

        self._run = wandb_service.call(start, self._config.timeout + _GRACE_SECONDS)

    def _earlier_rows(self) -> Iterator[Timed]:
        for row in RunFolder(self._folder).read_metrics() if self._last_sent < self._last_earlier_step else ():
            step, _ = row.pop("step"), row.pop("version")
            if step > self._last_earlier_step:
                return
            yield StepRecord(row, step=step), time.time()

    def _send_records(self, records: Iterator[Timed]) -> None:
        # A resume trains some steps a second time.
        self._send_rows(self._rows_and_alerts(each for each in records if each[0].step > self._last_sent))

    def _rows_and_alerts(self, records: Iterator[Timed]) -> Iterator[Timed]:
        """An alert does not wait for its row, which `log.every` may hold back."""
        for record, made_at in records:
            yield from self._averager.rows([(replace(record, alerts=[]), made_at)])
            if record.alerts:
                yield StepRecord(alerts=record.alerts), made_at

    def _send_rows(self, rows: Iterator[Timed]) -> None:
        while batch := list(islice(rows, _ROWS_PER_CALL)):
            wandb_service.call(partial(self._send_batch, batch), max(self._config.timeout, _GRACE_SECONDS))

    def _send_batch(self, rows: list[Timed]) -> None:
        for record, made_at in rows:
            self._send(record, made_at)
        self._run.status()  # `log` waits for no answer, so it would not notice a service that has stopped

    def _send(self, record: StepRecord, made_at: float) -> None:
        for name in record.numbers.keys() - self._seen:
            self._seen.add(name)
            best = self.best.get(name) or next((kind for kind in _BEST if _BEST[kind].match(name)), None)
            if best and not self._identity.sweep_id:  # the summary would be a mapping, where a sweep needs a number
                self._run.define_metric(name, step_metric="step", summary=best)
        if record.numbers and (record.notes or not self._tables_sent):
            record = replace(record, tables=record.tables | self._changed_tables(record.step))
        media = media_of(record, pictures=self._config.pictures)
        if record.numbers or media:
            quality = {QUALITY: record.numbers[self._quality]} if self._quality in record.numbers else {}
            row = {"step": record.step, "_timestamp": made_at, **quality, **record.numbers, **media}
            self._run.log(row, step=record.step, commit=True)  # so that W&B's own `_step` goes on after a resume
        send_alerts(self._run, record)

    def _changed_tables(self, step: int) -> dict[str, list[dict[str, Any]]]:
        """For the dashboard, of what the run's folder has in other files. Each action comes with a note."""
        actions = (line for line in read_actions(RunFolder(self._folder).diag) if line["step"] <= step)
        tables = {
            "autoload/ranks": [{key: each[key] for key in _AUTOLOAD_COLUMNS} for each in self._identity.autoload],
            "diag/actions": [
                {"step": each["step"], "action": each["action"], "what": describe(each)} for each in actions
            ],
        }
        changed = {name: rows for name, rows in tables.items() if len(rows) != self._tables_sent.get(name)}
        self._tables_sent = {name: len(rows) for name, rows in tables.items()}
        return changed

    def _close(self, *, failed: bool) -> None:
        if self._config.artifact and not failed and (export := RunFolder(self._folder).export).is_dir():
            self._run.log_artifact(str(export), name=f"model-{self._identity.id}", type="model")
        part = Path(self._run.dir).parent
        self._run.finish(exit_code=int(failed))
        # The service does not report a write that failed. After a failed run, the resume fills the gap.
        if self.mode == "offline" and not failed and not ends_with_exit(part):
            raise OSError("its file is cut short, as on a full disk")


def group_name(chosen: str | None, sweep: SweepFolder | None) -> str | None:
    name = chosen or os.environ.get("WANDB_RUN_GROUP") or (sweep.path.resolve().name if sweep else None)
    return name and name[:MAX_NAME_LENGTH]


def send_alerts(run: Any, record: StepRecord) -> None:
    for alert in redact(record.alerts):
        title = alert.partition("\n")[0]
        title = f"Drill: {title}" if title.endswith(IS_A_DRILL) else title  # since its end may be cut off
        run.alert(title=title[:_MAX_ALERT_TITLE], text=alert, level="WARN")


def choose_mode(config: WandbConfig) -> str:
    """Decided without the network. `auto` also obeys WANDB_MODE and `wandb offline`."""
    hide_agent_from_wandb()  # before the client first reads the environment
    if config.mode in ("offline", "disabled"):
        return config.mode
    from wandb.sdk.wandb_setup import singleton  # unlike `wandb.setup`, it starts no service

    settings = singleton().settings
    if config.mode == "auto" and settings.mode in ("offline", "dryrun", "disabled"):
        return "disabled" if settings.mode == "disabled" else "offline"
    if has_credentials(settings):
        return "online"
    if config.mode == "online":
        raise UserError("wandb.mode=online needs credentials. Run `wandb login`, or use wandb.mode=offline.")
    return "offline"


def has_credentials(settings: Any) -> bool:
    from wandb.errors import AuthenticationError
    from wandb.sdk.lib.wbauth import read_netrc_auth  # also finds logins saved under W&B's former host name

    try:
        return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))
    except AuthenticationError:
        log.warning("The W&B key in your netrc file is malformed. Run `wandb login --relogin`.")
        return False
