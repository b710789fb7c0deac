"""The exception for invalid input, and help with its messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An invalid file, setting or argument. The message names the cause and the fix."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or lists all `choices`."""
    choices = list(choices)
    matches = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from: {', '.join(choices)}."
