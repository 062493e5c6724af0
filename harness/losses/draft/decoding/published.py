"""What a draft outside any run says about its target."""

import json
from pathlib import Path

from harness.errors import UserError


def model_settings(folder: Path, *, target_is_given: bool) -> dict[str, str]:
    """The keys under `model` for the draft in `folder`."""
    path, tokenizer = folder / "config.json", folder / "tokenizer"
    settings = {"tokenizer": str(tokenizer)} if tokenizer.is_dir() else {}  # an export of a run with its own template
    if target_is_given:
        return settings
    try:
        config = json.loads(path.read_bytes())
        verifier = config.get("speculators_config", {}).get("verifier", {})
        name = config.get("lockstep", {}).get("target") or verifier.get("name_or_path")
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{path} cannot be read ({error}). Name the folder of a draft or a run.") from error
    if not isinstance(name, str) or not name:
        raise UserError(f"{path} does not name a draft's target. If it is a draft, add model.name=NAME.")
    return settings | {"name": name}
