"""Errors that the user can fix, which are shown without a traceback."""

import difflib
from collections.abc import Iterable

MAX_LISTED_CHOICES = 30  # keeps the message readable when a file has hundreds of columns


class UserError(Exception):
    """A problem that the user can fix. The message gives the cause and the fix."""


class Interrupted(UserError):
    """The user or a scheduler asked for the work to stop."""


class Withheld(UserError):
    """A model was not published because it failed a validation check."""


class AlreadyLearned(UserError):
    """The evaluation data contains rows that the model was trained on."""


class Diverged(UserError):
    """The training loss exploded or became NaN."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices`, or else lists them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(str(word).lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    listed = list(by_lower.values())
    if len(listed) > MAX_LISTED_CHOICES:
        listed = [*listed[:MAX_LISTED_CHOICES], "..."]
    return f"Choose from: {', '.join(listed)}."
