"""Chooses the earlier rows that an update learns together with its own.

A log of up to `update.retrain_rows` is learned again from scratch, with the validation rows of all
its days. For a larger one the served model goes on with a sample, sized by the new rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config import DataConfig
from pipeline.config.settings import explicit_settings, file_patterns, label_settings
from pipeline.errors import UserError
from pipeline.features.records import SPLITS, Records, block_rows, take
from pipeline.features.schema import Schema
from pipeline.lifecycle.plan import Plan
from pipeline.preprocess import identities, log_sample
from pipeline.runs.ledger import Entry
from pipeline.training.replay import Replay, ReplayedBlock, ReplayedRecords

REPLAY_RATIO = 4  # replayed rows for each new one; with 2, log loss on KuaiRand is 0.5% higher
DRAWS = 8  # parts of the sample, each from one training, whose vocabulary then has to be mapped
MAX_TRIAL_ROWS = 500_000  # of a large log, in a trial of a half-life; bounds its time
MIN_RETENTION = 0.5  # of the optimizer state in one update; larger steps are mostly noise
CORRECTION_RATIO = 3  # a training is replayed whole once a third of its positives are corrections


class _Earlier(NamedTuple):
    entry: Entry
    records: Records
    splits: list[str]  # those that were cut from its log
    rows: int


def training_rows(plan: Plan) -> Records:
    """Return the records that the plan's trainer is given."""
    new, earlier = plan.needed_records(), list(_replayable(plan))
    if new.rows("train") and not has_replay(plan):
        return new
    if not any(each.rows for each in earlier):
        raise UserError("there are no new rows to learn, and no earlier records to replay")
    is_whole, new_rows = retrains(plan), sum(map(new.rows, SPLITS))
    weights = _recency([*(each.rows for each in earlier), new_rows], plan.entry.half_life)[:-1]
    shares = np.ones(len(earlier))
    if not is_whole:
        corrected = _corrected_shares(new, earlier)
        budget = max(REPLAY_RATIO * new_rows, corrected @ [each.rows for each in earlier], 1)
        shares = np.minimum(_sampled_shares(plan, earlier, weights, budget) + corrected, 1)
    blocks = _blocks(plan, new, earlier, shares, weights if is_whole else None, validates=is_whole)
    source = ReplayedRecords(new)
    blocks += [ReplayedBlock(source, s, block, s) for s in SPLITS for block in new.blocks(s)]
    replay = Replay(new, blocks, plan.config.data, is_whole)
    replay.retention = max(0.5 ** (new_rows / (plan.entry.half_life or np.inf)), MIN_RETENTION)
    return replay


def earlier_rows(plan: Plan, half_life: int | None) -> Records:
    """Return the replay that this half-life would give, with no new rows and none held out."""
    earlier, is_whole = list(_replayable(plan)), retrains(plan)
    newest, weights = earlier[-1].records, _recency([each.rows for each in earlier], half_life)
    budget = min(REPLAY_RATIO * plan.needed_records().rows("train"), MAX_TRIAL_ROWS)
    shares = np.ones(len(earlier)) if is_whole else _sampled_shares(plan, earlier, weights, budget)
    blocks = _blocks(plan, newest, earlier, shares, weights if is_whole else None, validates=False)
    return Replay(newest, blocks, plan.config.data, is_whole)


def has_replay(plan: Plan) -> bool:
    return bool(plan.config.trainer.replays and any(each.rows for each in _replayable(plan)))


def retrains(plan: Plan) -> bool:
    """Return whether an update has the whole log at hand, small enough to retrain on."""
    earlier, lineage = list(_replayable(plan)), plan.run.lineage(plan.entry)
    first, today = (each.get("train", {}) for each in (lineage[0].asked, plan.entry.asked))
    # A rate or an epoch count that only the update has was chosen for continuing a model.
    is_alike = all(first.get(key) == today.get(key) for key in ("epochs", "learning_rate"))
    has_own_start = not first.keys() & {"init_from", "continue_from"}
    rows = sum(each.rows for each in earlier) + sum(map(plan.needed_records().rows, SPLITS))
    is_whole = plan.config.trainer.replays and has_own_start and len(earlier) + 1 == len(lineage)
    return is_whole and is_alike and rows <= plan.config.update.retrain_rows


def _replayable(plan: Plan) -> Iterator[_Earlier]:
    """Yield the window's trainings whose stored labels mean what today's do."""
    today, schema = label_settings(explicit_settings(plan.config)), plan.needed_records().schema
    for entry, records in plan.earlier:
        if label_settings(entry.asked) == today and records.schema.encodes_like(schema):
            given = file_patterns(entry.asked)
            splits = [s for s in SPLITS if records.rows(s) and (s == "train" or not given[s])]
            yield _Earlier(entry, records, splits, sum(map(records.rows, splits)))


def _recency(sizes: list[int], half_life: int | None) -> np.ndarray:
    """Return each training's weight, which halves every `half_life` rows. The last one's is 1."""
    if not half_life:
        return np.ones(len(sizes))
    spans = np.maximum(sizes, 1) * np.log(2) / half_life
    means = np.exp(np.cumsum(spans) - spans.sum()) * -np.expm1(-spans) / spans
    return np.asarray(np.maximum(means / means[-1], 1e-9))  # no weight may underflow to 0


def _corrected_shares(new: Records, earlier: list[_Earlier]) -> np.ndarray:
    """Return the share of each training to replay for the sake of these records' corrections.

    The corrected rows alone would be nearly all positives.
    """
    corrections, shares = identities.read_corrections([new.folder]), np.zeros(len(earlier))
    for at, each in enumerate(earlier):
        if table := corrections.get(each.records.key):
            positives = each.rows * each.records.report["splits"][each.splits[0]]["positive_share"]
            shares[at] = min(CORRECTION_RATIO * len(table) / (positives + len(table)), 1)
    return shares


def _sampled_shares(
    plan: Plan, earlier: list[_Earlier], weights: np.ndarray, budget: float
) -> np.ndarray:
    """Return each training's share in a systematic sample of about `budget` weighted rows."""
    sizes = np.array([each.rows for each in earlier])
    ends, points = np.cumsum(sizes * weights), (np.arange(DRAWS) + _random(plan).random()) / DRAWS
    draws = np.bincount(np.searchsorted(ends, points * ends[-1], "right"), minlength=len(sizes))
    return np.minimum(draws * budget / DRAWS / np.maximum(sizes, 1), 1)


def _random(plan: Plan) -> np.random.Generator:
    return np.random.default_rng([plan.config.train.seed, len(plan.run.lineage(plan.entry))])


def _blocks(
    plan: Plan,
    newest: Records,
    earlier: list[_Earlier],
    shares: np.ndarray,
    weights: np.ndarray | None,
    validates: bool,
) -> list[ReplayedBlock]:
    """Return evenly spread blocks of each training, with the ids and corrections of `newest`."""
    folders = [*(each.records.folder for each in earlier), newest.folder]
    corrections, random = identities.read_corrections(folders), _random(plan)
    blocks = []
    for at in np.flatnonzero(shares):
        weight, data = 1 if weights is None else weights[at], plan.config.data
        own = list(_blocks_of(earlier[at], newest.schema, data, corrections, weight, validates))
        count = int(np.ceil(shares[at] * len(own)))
        places = (np.arange(count) + random.random()) * len(own) / max(count, 1)
        blocks += [own[int(place)] for place in places]
    return blocks


def _blocks_of(
    earlier: _Earlier,
    schema: Schema,
    data: DataConfig,
    all_corrections: dict[str, pa.Table],
    weight: float,
    validates: bool,
) -> Iterator[ReplayedBlock]:
    """Yield all of a training's blocks. Unless it `validates`, each is for training."""
    corrections = all_corrections.get(earlier.records.key)
    labels = corrections and (corrections["_row"].to_numpy(), corrections["_label"].to_numpy())
    lacks_validation = validates and file_patterns(earlier.entry.asked)["validation"]
    share = data.split.validation if lacks_validation else 0
    source = ReplayedRecords(earlier.records.under(schema), weight, labels, share)
    for split in earlier.splits:
        uses = ["validation"] if validates and split == "validation" else ["train"]
        uses += ["validation"] if share else []
        for block in earlier.records.blocks(split):
            yield from (ReplayedBlock(source, split, block, use) for use in uses)
    if corrections and len(restored := corrections.filter(pc.invert(corrections["_is_stored"]))):
        # These were negatives that downsampling dropped, so they are in no record file.
        rows, size = log_sample.encode(restored, schema), block_rows(schema)
        for start in range(0, len(restored), size):
            part = take(rows, slice(start, start + size))
            yield ReplayedBlock(
                ReplayedRecords(source.records, source.weight), "train", part, "train"
            )
