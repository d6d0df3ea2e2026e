"""Decides what each parsed row is: new, a repeat, a correction, or too young to learn.

Only new rows that are old enough go on to the records. Corrections of rows in earlier records are
stored for the replay, and young rows wait in `waiting-N.arrow` for a later update.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError
from pipeline.features.records import INTAKE, Intake
from pipeline.preprocess import duplicates, identities, overlaps, spill
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.overlaps import Identities
from pipeline.preprocess.parse import ParsedBlock
from pipeline.preprocess.rejects import RowCounts
from pipeline.reading.dictionaries import plain_table
from pipeline.reading.times import day_numbers, unix_seconds
from pipeline.runtime import files

WAITING = "waiting-"
NO_FILE = -1  # the `_file` of rows that an earlier update received
MIN_JUDGED_CORRECTIONS = 30  # fewer cannot show that a file is broken, or do much harm
MAX_FILE_GROUPS = 16  # more files are matched in groups, since the work grows with their square
TREND_ROWS = 1 << 20  # sampled to see whether the labels fall off with time
NEWEST_QUANTILE = 0.999  # of the log's times stands for now, since a few clocks are always wrong


def receive(parsed: list[list[ParsedBlock]], job: PreprocessJob) -> list[list[ParsedBlock]]:
    """Return the blocks with only the rows that this training is to learn."""
    blocks = list(chain.from_iterable(parsed))
    log = [block for block in blocks if job.inputs[block.file].split == "train"]
    others = [block for block in blocks if job.inputs[block.file].split != "train"]
    if not any(block.rows for block in log):
        return parsed
    # A file of positives alone may be the late labels of any other file, so it comes last.
    with_negatives = {block.file for block in log if block.row_counts.by_class[0, 0]}
    late = [b for b in log if job.event_key and job.targets.binary and b.file not in with_negatives]
    receiver = _Receiver(job, log[0])
    receiver.add([block for block in log if not late or block.file in with_negatives])
    receiver.add(late, may_be_late_positives=True)
    return [receiver.finish() + others]


class _Receiver:
    def __init__(self, job: PreprocessJob, first: ParsedBlock) -> None:
        self.job, self.counts = job, Intake()
        self.blocks = list(_waiting_blocks(job, first))  # those that are not in any records yet
        self.corrections: list[pa.Table] = []
        self.earlier_corrections = identities.read_corrections(job.earlier)
        self.waited, self.has_time = len(self.blocks), bool(job.data.time)

    def add(self, blocks: list[ParsedBlock], may_be_late_positives: bool = False) -> None:
        """Take in the blocks' new rows, and apply the labels of those that were known."""
        if self.job.earlier:
            blocks = self._without_overlaps(blocks)
        if self.job.data.deduplicate:
            blocks = duplicates.remove(blocks, self.job)
        if any(block.rows for block in blocks) and (self.blocks or self.job.earlier):
            new = _identities_of(blocks)
            is_new = np.ones(len(new.hashes), bool)
            self.blocks = self._relabelled(self.blocks, new, is_new, self.has_time)
            for folder in reversed(self.job.earlier):
                self._correct_stored(folder, blocks, new, is_new)
            if may_be_late_positives and is_new.mean() < 0.5:
                # Their negatives are not learned with them, so they would inflate the rate.
                self.counts.unmatched += int(is_new.sum())
                is_new[:] = False
            blocks = [_only(block, rows) for block, rows in _by_block(blocks, is_new)]
        self.blocks += blocks

    def _without_overlaps(self, blocks: list[ParsedBlock]) -> list[ParsedBlock]:
        """Match each file with the files before it, as if they had come in separate updates."""
        numbers, done = sorted({block.file for block in blocks if block.rows}), list[ParsedBlock]()
        for group in np.array_split(numbers, np.clip(len(numbers), 1, MAX_FILE_GROUPS)):
            own = [block for block in blocks if block.file in group]
            if done:
                new = _identities_of(own)
                is_new = np.ones(len(new.hashes), bool)
                # One day's files may all have its date for a time, which then proves nothing.
                done = self._relabelled(done, new, is_new, has_time=False)
                own = [_only(block, rows) for block, rows in _by_block(own, is_new)]
            done += own
        return done + [block for block in blocks if block.file not in numbers]

    def _match(
        self, new: Identities, old: Identities, is_new: np.ndarray, has_time: bool
    ) -> overlaps.Pairs:
        """Clear `is_new` for the rows that `old` has, and return the pairs whose labels differ."""
        ours, theirs = overlaps.match(new, old, is_new, has_time)
        is_new[ours] = False
        differs = new.labels[ours] != old.labels[theirs]
        self.counts.corrected += (changes := int(differs.sum()))
        self.counts.repeated += len(ours) - changes
        if changes >= MIN_JUDGED_CORRECTIONS and not overlaps.are_corrections(
            old.labels, theirs, new.labels[ours]
        ):
            self.counts.fault = (
                f"{changes:,} of {len(ours):,} rows that came before now have other labels, which "
                "have little to do with their earlier ones"
            )
        return ours[differs], theirs[differs]

    def _relabelled(
        self, blocks: list[ParsedBlock], new: Identities, is_new: np.ndarray, has_time: bool
    ) -> list[ParsedBlock]:
        """Return blocks that are in no records yet, with the labels that `new` has for them."""
        if not any(block.rows for block in blocks):
            return blocks
        old = _identities_of(blocks)
        ours, theirs = self._match(new, old, is_new, has_time)
        old.labels[theirs] = new.labels[ours]
        return [_with_labels(block, labels) for block, labels in _by_block(blocks, old.labels)]

    def _correct_stored(
        self, folder: str, blocks: list[ParsedBlock], new: Identities, is_new: np.ndarray
    ) -> None:
        if not (is_new.any() and (paths := identities.paths_in(folder))):
            return
        table, key = spill.read_all(paths), folder.rpartition("/")[2]
        old = identities.from_tables([table])
        if known := self.earlier_corrections.get(key):
            old.labels[known["_row"].to_numpy()] = known["_label"].to_numpy()
        ours, theirs = self._match(new, old, is_new, self.has_time)
        if not len(ours):
            return
        partners = np.full(len(is_new), -1)
        partners[ours] = theirs
        for block, own in _by_block(blocks, partners):
            if len(numbers := own[own >= 0]):
                rows = plain_table(spill.read(block.path).filter(own >= 0))
                rows = rows.append_column("_records", pa.repeat(key, len(rows)))
                rows = rows.append_column("_is_stored", table["is_stored"].take(numbers))
                self.corrections.append(rows.append_column("_row", [numbers]))

    def finish(self) -> list[ParsedBlock]:
        """Store the corrections and the young rows, and return the blocks of the others."""
        job, blocks = self.job, self.blocks
        if self.corrections:
            path = f"{job.staging}/{identities.CORRECTIONS}"
            spill.write(path, pa.concat_tables(self.corrections))
        self.counts.new = sum(block.rows for block in blocks[self.waited :])
        if job.data.label_delay:
            blocks = self._without_young_rows()
        elif job.data.time:
            self.counts.label_trend = _falling_labels(blocks)
        files.write_json(f"{job.staging}/{INTAKE}", self.counts.model_dump())
        return blocks

    def _without_young_rows(self) -> list[ParsedBlock]:
        job, data = self.job, self.job.data
        times = [
            unix_seconds(spill.read(block.path)["_time"].to_numpy(), data.time_format)
            for block in self.blocks
        ]
        given = np.concatenate([np.zeros(0), *times[self.waited :]])
        newest = np.quantile(given, NEWEST_QUANTILE, method="lower") if len(given) else -np.inf
        is_young = np.concatenate(times) > min(newest, time.time()) - data.label_delay_seconds
        if is_young.all() and not job.learn_all:
            raise UserError(
                f"no row is {data.label_delay} older than the newest, so none has its final label. "
                "Give a longer log, or a shorter data.label_delay"
            )
        self.counts.waiting = int(is_young.sum())
        pairs = list(_by_block(self.blocks, is_young))
        for number, (block, young) in enumerate(pairs):
            if young.any():
                rows = spill.read(block.path).filter(young)
                rows = _replaced(rows, "_file", np.full(len(rows), NO_FILE, np.int32))
                spill.write(f"{job.staging}/{WAITING}{number:05}.arrow", rows)
        return [_only(block, ~young) for block, young in pairs]


def _falling_labels(blocks: list[ParsedBlock]) -> tuple[float, float] | None:
    """Return the mean labels of the oldest half and the newest tenth, if they clearly fall."""
    step = sum(block.rows for block in blocks) // TREND_ROWS + 1
    tables = [spill.read(block.path) for block in blocks]
    times, labels = (
        np.concatenate([t[n].to_numpy()[::step] for t in tables]) for n in ("_time", "_label")
    )
    if not len(times):
        return None
    middle, late = np.quantile(times, [0.5, 0.9])
    old, new = labels[times <= middle].clip(0), labels[times >= late].clip(0)
    error = labels.clip(0).std() * np.sqrt(1 / len(old) + 1 / len(new))
    return (float(old.mean()), float(new.mean())) if old.mean() - new.mean() > 3 * error else None


def _waiting_blocks(job: PreprocessJob, like: ParsedBlock) -> Iterator[ParsedBlock]:
    """Yield the rows that the last training left waiting, less the days that are withheld."""
    withheld = [day for file in job.inputs for day in file.withheld_days]
    empty = replace(like, row_counts=RowCounts("", 0, 0, 0, []), unmatched={}, days=[], last_line=0)
    for folder in job.earlier[-1:]:
        columns = spill.read(like.path).column_names
        for name in sorted(name for name in files.children(folder) if name.startswith(WAITING)):
            table, path = spill.read(f"{folder}/{name}"), f"{job.scratch}/{name}"
            if differing := set(table.column_names) ^ set(columns):
                raise UserError(
                    f"rows that wait for data.label_delay were read with another data."
                    f"{min(differing).lstrip('_').replace('event', 'key')}. Restore that setting, "
                    "or use `xfm run --restart`"
                )
            days = day_numbers(table["_time"].to_numpy(), job.data.time_format)
            table = table.filter(~np.isin(days, withheld)).select(columns)
            spill.write(path, table)
            yield replace(empty, path=path, rows=len(table))


def _identities_of(blocks: list[ParsedBlock]) -> Identities:
    tables = (spill.read(block.path) for block in blocks if block.rows)
    return identities.from_tables([identities.of_rows(table) for table in tables])


def _by_block(
    blocks: list[ParsedBlock], values: np.ndarray
) -> Iterator[tuple[ParsedBlock, np.ndarray]]:
    """Pair each block with its part of an array that has a value for every row."""
    parts = np.split(values, np.cumsum([block.rows for block in blocks[:-1]], dtype=int))
    return zip(blocks, parts, strict=True)


def _only(block: ParsedBlock, mask: np.ndarray) -> ParsedBlock:
    return block if mask.all() else block.with_rows(spill.read(block.path).filter(mask))


def _with_labels(block: ParsedBlock, labels: np.ndarray) -> ParsedBlock:
    table = spill.read(block.path)
    is_same = np.array_equal(table["_label"], labels)
    return block if is_same else block.with_rows(_replaced(table, "_label", labels))


def _replaced(table: pa.Table, name: str, values: np.ndarray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, [values])
