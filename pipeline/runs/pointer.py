"""Publishes, routes and rolls back. No other module changes which version is served."""

import time
from collections.abc import Mapping
from datetime import datetime

from pipeline.config.settings import Settings
from pipeline.errors import UserError
from pipeline.runs import server_files, server_status
from pipeline.runs.layout import EXPORT_MARKER
from pipeline.runs.ledger import Entry, Version, Versions, now
from pipeline.runs.run import Run
from pipeline.runs.server_files import read_models_config, write_server_files
from pipeline.runtime import files
from pipeline.runtime.console import say

REQUESTS = "assets.extra/requests"  # in an export
RESULTS = ("metrics.json", "report.html")
SEEN_AFTER_SECONDS = server_files.POLL_SECONDS + 2  # one poll of models.config, plus a margin


def publish(run: Run, entry: Entry, export: Settings, staging: str) -> int:
    """Make a checked SavedModel the next version, and serve it."""
    expected = run.versions.served

    def check_served_unchanged(versions: Versions) -> None:
        if versions.served != expected:
            raise UserError(
                f"nothing was published: the run was rolled back to version {versions.served} "
                "while this command ran. Run it again to build on that version"
            )

    with run.changing_versions() as versions:
        check_served_unchanged(versions)
        # TF Serving never retries a version that failed to load, so numbers are not reused.
        number = max([versions.last_number, *run.folder.export_numbers()]) + 1
        versions.last_number = number
        versions.versions.append(Version(number=number, entry=entry.id, export=export))
    files.publish(staging, files.absolute(run.folder.export(number)), EXPORT_MARKER)
    with run.changing_versions() as versions:
        check_served_unchanged(versions)
        version = versions.versions[-1]
        version.published = now()
        version.previous = expected
        versions.served = number
    refresh(run)
    return number


def roll_back(run: Run, to: int | None = None) -> int:
    """Serve the version that the served one replaced, or version `to`."""
    if to is None:
        served = run.check_published()
        if (to := served.previous) is None:
            raise UserError(f"version {served.number} is the first, so it cannot be rolled back")
    labels = read_models_config(run.folder).labels
    _serve(run, to, {label: to for label, number in labels.items() if number > to})
    return to


def route(run: Run, moves: Mapping[str, int]) -> dict[str, int]:
    """Point labels at versions, and serve the highest labelled one. Returns the labels.

    Moving one label forward is a promotion, and never takes the served version back.
    """
    served = run.check_published().number
    before = read_models_config(run.folder).labels
    labels = before | dict(moves)
    if not moves:
        return labels
    is_partial = bool(before.keys() - moves.keys())  # some label is not being moved
    if is_partial and labels == before and max(labels.values()) < served:
        raise UserError(
            f"the label is there already. To stop serving version {served}, use `xfm rollback`"
        )
    is_promotion = is_partial and all(n >= before.get(label, 0) for label, n in moves.items())
    highest = max(labels.values())
    _serve(run, max(highest, served) if is_promotion else highest, moves)
    return labels


def _serve(run: Run, number: int, moves: Mapping[str, int]) -> None:
    before = run.versions.served
    for wanted in {number, *moves.values()}:
        run.version(wanted)  # raises unless the version is usable
    _preload(run, {number, *moves.values()})
    with run.changing_versions() as versions:
        if versions.served != before:
            raise UserError(f"version {versions.served} was published meanwhile. Run this again")
        chosen = run.version(number)
        chosen.published = chosen.published or now()
        for version in versions.back_from(before):
            version.withdrawn = version.number > number
        for version in versions.back_from(number):
            version.withdrawn = False
        versions.served = number
    refresh(run, moves)


def _preload(run: Run, wanted: set[int]) -> None:
    """Add these versions to models.config, and wait until they are loaded.

    A server rejects a whole models.config that moves a label to a version it has not loaded. It
    also unloads old versions first, and answers with an even older one until the new one is ready.
    """
    with run.changing_versions() as versions:
        stored = read_models_config(run.folder)
        write_server_files(
            run.folder,
            versions.written,
            stored.versions | wanted,
            stored.labels,
            set(run.exported()),
        )
    address = server_status.status_address(run.folder, run.server, stored.name)
    if address and (run.server or server_status.states(address) is not None):
        return server_status.wait_until_loaded(address, wanted)
    # With no server to ask, wait long enough for any server to have polled the file.
    ages = (
        _age(run.version(n)) if n in stored.versions else 0
        for n in wanted - set(stored.labels.values())
    )
    wait = SEEN_AFTER_SECONDS - min(ages, default=SEEN_AFTER_SECONDS)
    if wait > 0:
        say("route", f"export.server is not set: waiting {wait:.0f} s for servers to poll")
        time.sleep(wait)
    return None


def _age(version: Version) -> float:
    """Return the seconds since the version was published."""
    published = datetime.fromisoformat(version.published or now()).timestamp()
    return max(time.time() - published, 0)


def _fallback_versions(run: Run, listed: set[int], name: str) -> set[int]:
    """Return the versions before the served one, back to one that is known to be loaded.

    That one answers requests while the others load, and a rollback by one version is immediate.
    """
    states = server_status.states(server_status.status_address(run.folder, run.server, name))
    earlier = set()
    for version in list(run.versions.back_from(run.versions.served))[1:]:
        if version.number not in listed:
            break
        earlier.add(version.number)
        is_loaded = (states or {}).get(version.number, {}).get("state") == "AVAILABLE"
        if is_loaded or (states is None and _age(version) >= SEEN_AFTER_SECONDS):
            break
    return earlier


def refresh(run: Run, moves: Mapping[str, int] | None = None) -> None:
    """Update the server's files, and the copies at the top of the run, to the served version.

    Every command that serves or publishes calls this, which repairs an interrupted change.
    """
    with run.changing_versions() as versions:
        if not (served := run.served):
            return
        usable = {number for number in run.exported() if number <= served.number}
        stored = read_models_config(run.folder)
        labels = stored.labels or {"stable": served.number, "canary": served.number}
        labels = {
            label: number if number in usable else served.number
            for label, number in (labels | dict(moves or {})).items()
        }
        listed = {served.number} | _fallback_versions(run, usable & stored.versions, stored.name)
        write_server_files(run.folder, versions.written, listed, labels, usable)
        requests = f"{run.folder.export(served.number)}/{REQUESTS}"
        if names := files.children(requests):
            for name in {*names, *files.children(f"{run.folder.serving}/requests")}:
                files.mirror(f"{requests}/{name}", f"{run.folder.serving}/requests/{name}")
        show_training(run, served.entry)


def show_training(run: Run, training: str, results_only: bool = False) -> None:
    """Copy a training's files to the top of the run folder. No command reads them there."""
    for name in RESULTS if results_only else (*RESULTS, "keys.arrow", "schema.json", "config.yaml"):
        files.mirror(f"{run.folder.training(training)}/{name}", run.folder.copy_of(name))
    path, pointer = run.folder.copy_of("model.json"), {"version": 1, "id": training}
    if not results_only and not (files.exists(path) and files.read_json(path) == pointer):
        files.write_json(path, pointer)
