"""The one kind of error that is shown without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right; the message says what and how."""


class Interrupted(UserError):
    """The user or a scheduler asked for the work to stop."""


class Withheld(UserError):
    """A check has kept a model from being published."""


class AlreadyLearned(UserError):
    """A model was to be evaluated on rows that it has learned."""


class Diverged(UserError):
    """Training's loss became huge or not a number."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(str(word).lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    listed = list(by_lower.values())
    return f"Choose from: {', '.join(listed[:30])}{', ...' if len(listed) > 30 else ''}."
