"""Mirrors a run to Weights & Biases, from rank 0. It never prompts, and falls back to offline."""

import logging
import os
import shlex
from pathlib import Path
from typing import Any

from harness.engine.observer import Observer, StepRecord
from harness.errors import UserError
from harness.report.config import WandbConfig
from harness.report.console import shown_path

log = logging.getLogger(__name__)
_LONGEST_ALERT_TITLE = 64


def choose_mode(config: WandbConfig) -> str:
    """Decided without the network. `auto` also obeys WANDB_MODE and `wandb offline`."""
    if config.mode in ("offline", "disabled"):
        return config.mode
    import wandb

    settings = wandb.setup().settings
    if config.mode == "auto" and settings.mode in ("offline", "dryrun", "disabled"):
        return "disabled" if settings.mode == "disabled" else "offline"
    if _has_credentials(settings):
        return "online"
    if config.mode == "online":
        raise UserError("wandb.mode=online needs credentials. Run `wandb login`, or use wandb.mode=offline.")
    return "offline"


def _has_credentials(settings: Any) -> bool:
    from wandb.errors import AuthenticationError
    from wandb.sdk.lib.wbauth import read_netrc_auth  # it knows the former host, under which older logins lie

    try:
        return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))
    except AuthenticationError:
        log.warning("The W&B key in your netrc file is malformed. Run `wandb login --relogin`.")
        return False


class WandbRun(Observer):
    def __init__(
        self,
        config: WandbConfig,
        mode: str,
        folder: Path,
        name: str,
        group: str | None,
        settings: dict[str, Any],
        *,
        record_command: bool = True,
    ) -> None:
        self._config, self._mode, self._folder = config, mode, folder
        self._identity = {"name": name, "group": group, "config": settings}
        self._record_command = record_command
        self._run: Any = None

    def __enter__(self) -> "WandbRun":
        from wandb.errors import Error

        try:
            self._start()
        except Error as error:
            if self._mode != "online":
                raise
            log.warning("W&B could not start online, so this run is recorded offline: %s", error)
            self._mode = "offline"
            self._start()
        self.next_steps = self._next_steps()
        # Our own axis, because W&B drops rows whose `step=` lies below its counter.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        self._run.define_metric("eval/loss", step_metric="step", summary="min,last")
        return self

    def on_step(self, record: StepRecord) -> None:
        import wandb

        media: dict[str, Any] = {
            name: wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
            for name, rows in record.tables.items()
            if rows
        }
        media |= {name: wandb.Html(str(page), inject=False) for name, page in record.pages.items()}
        if self._config.pictures:
            media |= {name: wandb.Image(pixels) for name, pixels in record.pictures.items()}
        if record.numbers or media:
            self._run.log({"step": record.step, **record.numbers, **media})
        for alert in record.alerts:
            self._run.alert(title=alert.partition("\n")[0][:_LONGEST_ALERT_TITLE], text=alert, level="WARN")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._run.finish(exit_code=int(error is not None))

    def _next_steps(self) -> dict[str, str]:
        if self._mode == "online":
            return {"Dashboard": self._run.url}
        files = shlex.quote(shown_path(Path(self._run.dir).parent))
        return {"See the curves": f"wandb leet {files}", "Upload to W&B": f"wandb sync {files}"}

    def _start(self) -> None:
        import wandb

        options: dict[str, Any] = {"mode": self._mode, **self._identity}
        self._run = wandb.init(
            dir=self._folder,
            project=self._config.project or os.environ.get("WANDB_PROJECT") or "lockstep",
            entity=self._config.entity,
            tags=self._config.tags or None,
            settings=wandb.Settings(
                silent=True,
                console="off",
                x_disable_meta=not self._record_command,
                init_timeout=self._config.timeout,
                x_transaction_log_flush_interval=1,  # seconds; a killed run would otherwise lose the last 15
            ),
            **options,
        )
