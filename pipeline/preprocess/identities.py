"""What a set of records keeps so that later updates can recognize and correct its rows.

identities-N.arrow   a hash and the label of each row of the log, in order, even if downsampled
corrections.arrow    rows that brought a new label for a row of earlier records
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.features.fingerprints import MISSING
from pipeline.preprocess import shards, spill
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.overlaps import Identities
from pipeline.preprocess.row_hashes import hash_rows
from pipeline.runtime import files

CORRECTIONS = "corrections.arrow"


def of_rows(table: pa.Table) -> pa.Table:
    """Return the identities of spilled rows: from the key and the features, or else the content."""
    content = [name for name in ("_features", "_time", "_weight") if name in table.column_names]
    hashes, has_key = hash_rows(table.select(content)), np.zeros(len(table), bool)
    if "_event" in table.column_names:
        has_key = table["_event"].to_numpy() != MISSING
        hashes = np.where(has_key, hash_rows(table.select(["_event", "_features"])), hashes)
    columns = {"hashes": hashes, "labels": table["_label"], "files": table["_file"]}
    return pa.table(columns | {"has_key": has_key})


def from_tables(tables: Sequence[pa.Table]) -> Identities:
    """Join results of `of_rows`."""
    table = pa.concat_tables(tables)
    return Identities(
        *(table[name].to_numpy().copy() for name in ("hashes", "labels", "files", "has_key"))
    )


def write_shard(shard: shards.Shard, job: PreprocessJob, cutoffs: shards.Cutoffs | None) -> None:
    if shard.source != "train":
        return
    tables = []
    for table in shards.load(shards.Shard(shard.source, shard.number, shard.total, shard.spans)):
        is_stored = np.ones(len(table), bool)
        if job.data.keep_negatives < 1:
            is_stored = shards.assign(table, shard, job, cutoffs) >= 0
        tables.append(of_rows(table).append_column("is_stored", [is_stored]))
    spill.write(f"{job.staging}/identities-{shard.number:05}.arrow", pa.concat_tables(tables))


def paths_in(folder: str) -> list[str]:
    names = sorted(name for name in files.children(folder) if name.startswith("identities-"))
    return [f"{folder}/{name}" for name in names]


def read_corrections(folders: Sequence[str]) -> dict[str, pa.Table]:
    """Return each row's latest correction in those folders, by the key of the row's records.

    A table has the spilled columns, with `_row` and `_is_stored` of the row that it corrects.
    """
    paths = [path for folder in folders if files.exists(path := f"{folder}/{CORRECTIONS}")]
    if not paths:
        return {}
    table = pa.concat_tables(map(spill.read, reversed(paths)), promote_options="default")
    found = {}
    for key in table["_records"].unique().to_pylist():
        own = table.filter(pc.equal(table["_records"], key))
        found[key] = own.take(np.unique(own["_row"].to_numpy(), return_index=True)[1])
    return found
