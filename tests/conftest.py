import gc
import os

import pytest
from hypothesis import settings

# Tiny models gain nothing from threads, and lose much when ranks outnumber cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _settled_heap():
    """Spares each later collection a walk through all that torch and transformers have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test may see the user's W&B account or caches, or reach anything but loopback and the model hub."""
    home = tmp_path_factory.mktemp("home")
    user_cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # noqa: PTH111
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("WANDB_", "XDG_")) or name in ("NETRC", "TORCH_DEVICE_BACKEND_AUTOLOAD"):
                patch.delenv(name)
        for name, value in {
            "HF_HOME": os.environ.get("HF_HOME", f"{user_cache}/huggingface"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HOME": str(home),
            "HARNESS_CACHE": str(home / "lockstep"),
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB__DISABLE_STATS": "true",
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9",
        }.items():
            patch.setenv(name, value)
        yield
