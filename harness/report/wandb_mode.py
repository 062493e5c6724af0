"""Whether W&B runs online, offline or not at all. It never prompts."""

import logging
from typing import Any

from harness.errors import UserError
from harness.report.config import WandbConfig

log = logging.getLogger(__name__)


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
    from wandb.sdk.lib.wbauth import read_netrc_auth  # it knows the former host, under which older logins lie

    try:
        return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))
    except AuthenticationError:
        log.warning("The W&B key in your netrc file is malformed. Run `wandb login --relogin`.")
        return False
