"""Logs a run to Weights & Biases from rank 0, on a background thread so that an outage cannot block training."""

import json
import logging
import os
import queue
import re
import shlex
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple, Self

from harness.engine.observer import Observer, StepRecord
from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.report.config import WandbConfig
from harness.report.console import shown_path

log = logging.getLogger(__name__)

_MAX_ALERT_TITLE = 64
_BURST_SECONDS = 5.0  # rows are sent in batches; sending one alone costs about 50% more
_EXIT_SECONDS = 5.0  # added to W&B's own upload timeout
_ARTIFACT_TIMEOUT_FACTOR = 60  # times wandb.timeout, for the upload of a model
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


class WandbRun(Observer):
    def __init__(
        self,
        config: WandbConfig,
        mode: str,
        folder: Path,
        identity: Identity,
        *,
        resumes: bool = False,
        record_command: bool = True,
    ) -> None:
        self._config, self._mode, self._folder, self._identity = config, mode, folder, identity
        self._resumes, self._record_command = resumes, record_command
        self._upload_seconds = config.timeout * (_ARTIFACT_TIMEOUT_FACTOR if config.artifact else 1)
        self._unsent: deque[tuple[StepRecord, float]] = deque()  # with each record's wall-clock time
        self._calls: queue.SimpleQueue[bool | None] = queue.SimpleQueue()  # None: send now; else `failed`
        self._next_burst = 0.0
        self._sender = threading.Thread(target=self._send_all, name="wandb", daemon=True)
        self._seen: set[str] = set()
        self._run: Any = None
        self.best: dict[str, str] = {}  # "min" or "max" summary, for metrics that `_BEST` does not match
        self.next_steps: dict[str, str] = {}

    def __enter__(self) -> Self:
        import wandb

        # Keeps the first wandb.Table from importing pandas (0.5 s); W&B then detects data frames by type name.
        wandb.util.pd_available = False
        earlier_parts = sorted(self._folder.glob("wandb/*run-*-*"), key=lambda part: part.name.partition("run-")[2])
        try:
            self._start()
        except wandb.errors.Error as error:
            if self._mode != "online":
                raise
            log.warning("W&B could not start online, so this run is recorded offline: %s", error)
            wandb.teardown()  # or its service would reject the run's id as already in use
            self._mode = "offline"
            self._start()
        self.next_steps = self._next_steps(has_parts=bool(earlier_parts))
        # Our own axis, because W&B drops rows whose `step=` lies below its counter.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        self._last_sent = self._last_logged_step(earlier_parts) if self._resumes else -1
        for row in RunFolder(self._folder).read_metrics() if self._resumes else ():
            step, _ = row.pop("step"), row.pop("version")
            self._enqueue(StepRecord(row, step=step))  # rows that were not sent before a kill
        self._sender.start()
        return self

    def on_step(self, record: StepRecord) -> None:
        if not self._sender.is_alive():
            return
        self._enqueue(record)
        if record.alerts or record.pages or time.monotonic() >= self._next_burst:
            self._next_burst = time.monotonic() + _BURST_SECONDS
            self._calls.put(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.finish(failed=error is not None)

    def finish(self, *, failed: bool) -> None:
        """Safe to call from any thread."""
        self._calls.put(failed)
        if self._sender.is_alive():
            self._sender.join(self._upload_seconds + _EXIT_SECONDS)

    def _enqueue(self, record: StepRecord) -> None:
        if record.step > self._last_sent:  # a resume trains some steps a second time
            self._unsent.append((record, time.time()))

    def _send_all(self) -> None:
        try:
            failed = None
            while failed is None:
                failed = self._calls.get()
                while self._unsent:
                    self._send(*self._unsent.popleft())
            if self._config.artifact and not failed and (export := RunFolder(self._folder).export).is_dir():
                self._run.log_artifact(str(export), name=f"model-{self._identity.id}", type="model")
            self._run.finish(exit_code=int(failed))
        except Exception as error:  # a timeout, or its service has died; training goes on either way
            cause, files = str(error).partition("\n")[0], shlex.quote(shown_path(self._files))
            log.warning("W&B did not receive all of this run (%s). Later, try: wandb sync %s", cause, files)

    def _send(self, record: StepRecord, made_at: float) -> None:
        import wandb

        for name in record.numbers.keys() - self._seen:
            self._seen.add(name)
            if best := self.best.get(name) or next((kind for kind in _BEST if _BEST[kind].match(name)), None):
                self._run.define_metric(name, step_metric="step", summary=best)
        media: dict[str, Any] = {
            name: wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
            for name, rows in record.tables.items()
            if rows
        }
        media |= {name: wandb.Html(str(page), inject=False) for name, page in record.pages.items()}
        if self._config.pictures:
            media |= {name: wandb.Image(pixels) for name, pixels in record.pictures.items()}
        if record.numbers or media:
            self._run.log({"step": record.step, "_timestamp": made_at, **record.numbers, **media})
        for alert in record.alerts:
            self._run.alert(title=alert.partition("\n")[0][:_MAX_ALERT_TITLE], text=alert, level="WARN")

    def _last_logged_step(self, parts: list[Path]) -> int:
        """The last step that the server has, or that is in offline files waiting for `wandb sync`."""
        is_online = self._mode == "online"
        unsent = (part for part in reversed(parts) if not is_online or part.name.startswith("offline"))
        in_files = next((step for step in map(_last_step_in, unsent) if step >= 0), -1)
        return max(in_files, self._run.summary.get("step", -1) if is_online else -1)

    def _next_steps(self, *, has_parts: bool) -> dict[str, str]:
        if self._mode == "online":
            return {"Dashboard": self._run.url}
        files = shlex.quote(shown_path(self._files))
        parts = f"{shlex.quote(shown_path(self._files.parent))}/offline-run-*" if has_parts else files
        return {"See the curves": f"wandb leet {files}", "Upload to W&B": f"wandb sync {parts}"}

    def _start(self) -> None:
        import wandb

        is_online = self._mode == "online"
        options: dict[str, Any] = {"mode": self._mode, "resume": "allow" if is_online and self._resumes else None}
        self._run = wandb.init(
            dir=self._folder,
            project=self._config.project or os.environ.get("WANDB_PROJECT") or "lockstep",
            entity=self._config.entity,
            tags=self._config.tags or None,
            reinit="create_new",  # after an outage, the previous job's run may still be open
            settings=wandb.Settings(
                silent=True,
                console="off",
                x_disable_meta=not self._record_command,
                init_timeout=self._config.timeout,
                finish_timeout=self._upload_seconds,
                finish_timeout_raises=True,
                x_transaction_log_flush_interval=1,  # seconds; a killed run would otherwise lose the last 15
            ),
            **options,
            **self._identity._asdict(),
        )
        self._files = Path(self._run.dir).parent


def _last_step_in(part: Path) -> int:
    """The last step in one launch's W&B folder. On a truncated file, the reader fails after the complete rows."""
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(part)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as reader:
        records = (json.loads(line) for line in reader.stdout or () if '"history"' in line)
        return max((record.get("history", {}).get("item", {}).get("step", -1) for record in records), default=-1)


def choose_mode(config: WandbConfig) -> str:
    """Decided without the network. `auto` also obeys WANDB_MODE and `wandb offline`."""
    if config.mode in ("offline", "disabled"):
        return config.mode
    import wandb

    settings = wandb.setup().settings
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
