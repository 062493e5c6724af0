"""The error that is shown to the user as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can mend. The message names the file, line or key, and the cure."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that looks most like `word`, however far off it is."""
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word.lower(), choice.lower()).ratio())
