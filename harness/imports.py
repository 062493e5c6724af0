"""Imports large libraries without the garbage collector, which would take a third of their time."""

import gc
import sys
from importlib import import_module


def import_frozen(name: str) -> None:
    """All objects so far are then left out of later collections, so call it before a job builds anything."""
    if name in sys.modules:
        return
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        import_module(name)
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
