"""The error that is shown to the user as a message, without a traceback, and helpers for wording messages."""

import difflib
import os
import sys
import time
from collections.abc import Iterable
from typing import NoReturn

from harness.terminal import say

EXIT_BAD_INPUT = 2
_WAIT_FOR_MESSAGE_SECONDS = 30


class UserError(Exception):
    """Something the user can fix. The message names the file, line or key, and the fix."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that looks most like `word`, however far off it is."""
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word.lower(), choice.lower()).ratio())


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[str], most: int = 20) -> str:
    names = list(items)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def format_bytes(count: float) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if abs(count) >= pair[1]), ("B", 1))
    return f"{count / scale:,.{2 if unit == 'GB' else 0 if unit == 'B' else 1}f} {unit}"


def exit_with_error(error: UserError) -> NoReturn:
    """For a mistake that every rank finds. One rank per node prints it, and torchrun then ends the others."""
    if "0" not in (os.environ.get("LOCAL_RANK", "0"), os.environ.get("RANK")) and "TORCHELASTIC_RUN_ID" in os.environ:
        time.sleep(_WAIT_FOR_MESSAGE_SECONDS)
    say(f"Error: {error}")
    sys.exit(EXIT_BAD_INPUT)
