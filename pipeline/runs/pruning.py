"""`xfm prune`: the only code that deletes a finished checkpoint, set of records or export."""

from contextlib import suppress
from typing import NamedTuple

from pipeline.config.training import UpdateConfig
from pipeline.errors import UserError
from pipeline.runs import pointer
from pipeline.runs.layout import EXPORT_MARKER, RECORDS_MARKER, TRAINING_MARKER
from pipeline.runs.ledger import Entry
from pipeline.runs.run import Run
from pipeline.runs.server_files import read_models_config
from pipeline.runtime import files


class Pruned(NamedTuple):
    versions: list[int]
    freed: int  # bytes
    expired: list[Entry]  # the served model's trainings whose records were deleted


def prune(run: Run, keep: int, update: UpdateConfig) -> Pruned:
    """Keep the newest `keep` versions, the served and the labelled ones, and later trainings.

    The records that their updates would replay are kept too. So are all ledger entries, because
    they record which files were learned. The caller holds the run folder's lock.
    """
    folder = run.folder
    with run.changing_versions() as versions:
        served, present = run.version().number, run.exported()
        published = [n for n in present if run.version(n).published]
        newest = published[max(len(published) - keep, 0) :] or [served]
        kept = {served, *newest, *read_models_config(folder).labels.values()}
        for version in versions.versions:
            version.pruned = version.pruned or version.number not in kept
    pointer.refresh(run)  # unlist them in models.config before deleting them

    exported = {version.entry for version in versions.versions}
    needed = {version.entry for version in versions.versions if not version.pruned}
    since = str(run.version(newest[0]).published)
    gone = [version.number for version in versions.versions if version.pruned]
    freed = sum(_delete(folder.export(number), EXPORT_MARKER) for number in gone)
    released = set()
    stored = [
        e for e in run.lineage(run.served_entry) if folder.workdir.has_records(str(e.records))
    ]
    for entry in run.entries():
        if entry.id not in needed and (entry.id in exported or entry.started < since):
            freed += _delete(folder.training(entry.id), TRAINING_MARKER)
            freed += _delete(folder.tensorboard(entry.id), "")
            released.add(entry.records)
        else:
            needed.add(entry.id)
    in_use = {each.records for id_ in needed for each in run.window(run.entry(id_), update)}
    freed += _prune_records(run, in_use, released, since)
    expired = [each for each in stored if not folder.workdir.has_records(str(each.records))]
    return Pruned(sorted(set(present) - kept), freed, expired)


def _prune_records(run: Run, in_use: set[str | None], released: set[str | None], since: str) -> int:
    """Delete records that only pruned trainings used, and this run's old unused ones."""
    workdir, freed = run.folder.workdir, 0
    others = [Run(folder) for folder in workdir.runs() if folder != run.folder]
    with files.locked(workdir.path, wait=True):
        workdir.unlink_latest_copy()
        for other in others:
            for entry in (e for e in other.entries() if files.exists(other.folder.training(e.id))):
                window = other.window(entry, UpdateConfig(**entry.asked.get("update", {})))
                in_use = in_use | {each.records for each in window}
        for key in set(workdir.record_keys()) - in_use:
            source = files.read_json(f"{workdir.records(key)}/source.json")
            if key in released or (source["run"] == run.folder.name and source["made"] < since):
                # Records that another command is reading are left for the next time.
                with suppress(UserError), files.locked(workdir.records(key)):
                    freed += _delete(workdir.records(key), RECORDS_MARKER)
        if files.is_link(workdir.latest_records) and not files.exists(workdir.latest_records):
            files.link(workdir.latest_records, None)
    return freed


def _delete(folder: str, marker: str) -> int:
    size = files.size_of(folder)
    files.discard(folder, marker)
    return size
