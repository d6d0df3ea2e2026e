"""The commands that work on the ledger alone, and so start at once."""

from typing import Any

from pipeline.arguments import AnyConfig
from pipeline.errors import UserError
from pipeline.runs import pointer, pruning
from pipeline.runs.run import Run
from pipeline.runs.status import status_of
from pipeline.runtime import files
from pipeline.runtime.console import say, size


def status(config: AnyConfig) -> dict[str, Any]:
    """The run's versions: parent, data, metrics, state and disk use.

    Returns:
        What `xfm status --json` prints.

    Example:
        status(config)["served"]
    """
    return status_of(Run.of(config))


def rollback(config: AnyConfig, to: int | None = None) -> int:
    """Serve an earlier version. The next update builds on it.

    Args:
        to: its number; by default the one that the served version replaced.

    Returns:
        The number that is now served.

    Example:
        rollback(config, to=3)
    """
    run = Run.of(config)
    number = pointer.roll_back(run, to)
    say("rollback", f"version {number} is served, and the next update builds on it")
    return number


def route(config: AnyConfig, moves: dict[str, int]) -> None:
    """Point the server's labels at versions, and serve the highest of them."""
    run = Run.of(config)
    labels = sorted(pointer.route(run, moves).items())
    described = [f"{label} is version {number}" for label, number in labels]
    say("route", ", ".join([*described, f"version {run.versions.served} is served"]))


def prune(config: AnyConfig, keep: int) -> list[int]:
    """Delete older versions, and never a served or labelled one.

    Args:
        keep: how many of the newest stay.

    Returns:
        The numbers of those that were deleted.

    Example:
        prune(config, keep=7)
    """
    if keep < 0:
        raise UserError(f"cannot keep {keep} versions")
    run = Run.of(config)
    run.check_published()
    with files.locked(run.folder.path):
        gone, freed = pruning.prune(run, keep)
    deleted = f"deleted versions {', '.join(map(str, gone))}" if gone else "no version to delete"
    say("prune", f"{deleted}; {size(freed)} freed")
    return gone
