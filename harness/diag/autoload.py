"""Whether torch loaded device plug-ins such as torch_npu when it was imported. This module imports no torch.

The environment variable says what was requested, and `torch_npu_loaded` what happened. Importing torch_npu
initialises a device, which can skew one side of an A/B comparison.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from harness.errors import UserError, exit_with_error
from harness.imports import import_frozen

VARIABLE = "TORCH_DEVICE_BACKEND_AUTOLOAD"
FORMAT_VERSION = 1
_RAW_LIMIT = 64


@dataclass(frozen=True)
class AutoloadRequest:
    """The variable's value when torch was imported. It is saved because torch_npu overwrites it while loading."""

    raw: str | None
    too_late: bool = False  # the config asked for another value, but torch had been imported already


def request(autoload: bool | None) -> AutoloadRequest:
    """Set the variable from the config. Call before the first `import torch`. None leaves it unchanged."""
    if autoload is not None and "torch" not in sys.modules:
        os.environ[VARIABLE] = str(int(autoload))
    raw = os.environ.get(VARIABLE)
    requested = AutoloadRequest(raw, too_late=autoload not in (None, _enables(raw)))
    keep_transformers_from_loading(requested)
    return requested


def restore(requested: AutoloadRequest) -> None:
    """In a new process, whose parent's torch_npu may have overwritten the variable."""
    if "torch" not in sys.modules:
        os.environ.pop(VARIABLE, None)
        os.environ.update({} if requested.raw is None else {VARIABLE: requested.raw})
    keep_transformers_from_loading(requested)


@contextmanager
def reporting_load_failure() -> Iterator[None]:
    """Exit with one line if a plug-in fails to load, whichever module is the first to import torch."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not (isinstance(cause, RuntimeError) and "backend extension" in str(cause)):
            cause = cause.__cause__  # transformers and `_target_` wrap the errors of their imports
        if cause is None:
            raise
        problem = f"A torch device plug-in failed to load: {cause.__cause__!r}."
        exit_with_error(UserError(f"{problem} Fix it, or set autoload=false."))


def import_torch() -> None:
    """For callers whose errors would not reach the command's own `reporting_load_failure`, as under Hydra."""
    with reporting_load_failure():
        import_frozen("torch")


def keep_transformers_from_loading(requested: AutoloadRequest) -> None:
    """transformers imports torch_npu just to see whether it works, which would undo a request not to load it.

    It caches the result, so run its check once with the package hidden. That imports no torch, and an explicit
    import of torch_npu still works.
    """
    if _enables(requested.raw) or "torch_npu" in sys.modules or find_spec("torch_npu") is None:
        return
    with _torch_npu_hidden():
        from transformers.utils import is_torch_npu_available

        is_torch_npu_available()
    if _AccelerateFinder not in sys.meta_path:
        sys.meta_path.insert(0, _AccelerateFinder)


class _AccelerateFinder:
    """accelerate, which comes with peft, does the same as it is imported. Importing it now would import torch."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == "accelerate" else None
        if spec and "torch_npu" not in sys.modules:
            execute = spec.loader.exec_module

            def execute_without_npu(module: Any) -> None:
                with _torch_npu_hidden():
                    execute(module)
                    module.utils.is_npu_available()

            spec.loader.exec_module = execute_without_npu
        return spec


@contextmanager
def _torch_npu_hidden() -> Iterator[None]:
    sys.modules["torch_npu"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch_npu"]


def record(requested: AutoloadRequest, rank: int) -> dict[str, Any]:
    """Call after all set-up imports, since an explicit import loads a plug-in whatever the variable says."""
    raw = requested.raw
    return {
        "version": FORMAT_VERSION,
        "rank": rank,
        "setting": "unset" if raw is None else raw if raw in ("0", "1") else "invalid",
        "raw": None if raw is None else raw[:_RAW_LIMIT],
        "raw_truncated": raw is not None and len(raw) > _RAW_LIMIT,
        "effective": "enabled" if _enables(raw) else "disabled",
        "torch_imported": "torch" in sys.modules,
        "torch_npu_loaded": "torch_npu" in sys.modules,
        "backends": [
            {"name": point.name, "entry_point": point.value, "loaded": point.module in sys.modules}
            for point in entry_points(group="torch.backends")
        ],
    }


def as_line(entry: dict[str, Any]) -> str:
    keys = ("setting", "raw", "raw_truncated", "effective", "torch_imported", "torch_npu_loaded")
    values = {key: entry[key] if key in ("setting", "effective") else json.dumps(entry[key]) for key in keys}
    return "torch_backend_autoload " + " ".join(f"{key}={value}" for key, value in values.items())


def _enables(raw: str | None) -> bool:
    return raw in (None, "1")
