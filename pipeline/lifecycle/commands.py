"""Commands that need only the ledger, and so start without importing TensorFlow."""

from typing import Any

from pipeline.arguments import AnyConfig
from pipeline.errors import UserError
from pipeline.runs import pointer, pruning
from pipeline.runs.ledger import Entry
from pipeline.runs.run import Run
from pipeline.runs.status import status_of
from pipeline.runtime import files
from pipeline.runtime.console import say, size


def status(config: AnyConfig) -> dict[str, Any]:
    """Describe the run's versions: parent, data, metrics, state and disk use.

    Returns:
        What `xfm status --json` prints.

    Example:
        status(config)["served"]
    """
    return status_of(Run.of(config))


def rollback(config: AnyConfig, to: int | None = None) -> int:
    """Serve an earlier version. The next update builds on it.

    Args:
        to: the version number; by default the one that the served version replaced.

    Returns:
        The version number that is now served.

    Example:
        rollback(config, to=3)
    """
    run = Run.of(config)
    number = pointer.roll_back(run, to)
    say("rollback", f"version {number} is served, and the next update builds on it")
    return number


def route(config: AnyConfig, moves: dict[str, int]) -> None:
    """Point version labels, such as `stable` and `canary`, at versions. See `pointer.route`."""
    run = Run.of(config)
    labels = sorted(pointer.route(run, moves).items())
    described = [f"{label} is version {number}" for label, number in labels]
    say("route", ", ".join([*described, f"version {run.versions.served} is served"]))


def prune(config: AnyConfig, keep: int) -> list[int]:
    """Delete old versions, except those that are served or labelled.

    Args:
        keep: the number of recent versions to keep.

    Returns:
        The numbers of the deleted versions.

    Example:
        prune(config, keep=7)
    """
    if keep < 0:
        raise UserError(f"cannot keep {keep} versions: keep must be 0 or more")
    run = Run.of(config)
    run.check_published()
    with files.locked(run.folder.path):
        gone, freed, expired = pruning.prune(run, keep, config.update)
    deleted = f"deleted versions {', '.join(map(str, gone))}" if gone else "no version to delete"
    say("prune", f"{deleted}; {size(freed)} freed")
    window = run.window(run.model_entry(), config.update)
    if expired:
        say("prune", f"deleted the records of {_rows(expired)}, which are before update.window")
    say("prune", f"kept the records of {_rows(window)}, which the next update replays")
    return gone


def _rows(entries: list[Entry]) -> str:
    rows = sum(entry.data.rows for entry in entries if entry.data)
    return f"{len(entries):,} training{'s' * (len(entries) > 1)} ({rows:,} rows)"
