"""Collects the log's distinct items and users ("members"), with the fields of their last row."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config import DataConfig
from pipeline.errors import UserError
from pipeline.features.catalogue import ITEMS, USERS, Catalogue
from pipeline.features.keys import UNKNOWN
from pipeline.features.kind import FieldKind
from pipeline.features.schema import Schema
from pipeline.preprocess import shards, side_tables
from pipeline.preprocess.encoding import encode_table, prepare_fields, with_crosses
from pipeline.preprocess.job import PreprocessJob
from pipeline.reading.dictionaries import plain_table

KEY_COLUMNS = {"item": "_item", "context": "_group"}  # by side


def shard_members(
    shard: shards.Shard, job: PreprocessJob, side: str, cutoffs: shards.Cutoffs | None
) -> tuple[pa.Table | None, None]:
    """Return the shard's items or users. The None is the second result that `each_merged` needs."""
    fields = [name for name, kind in job.fields.items() if kind.side == side]
    key = KEY_COLUMNS[side]
    tables = []
    for table in shards.load(shard) if shard.source == "train" else ():
        keys = table[key].to_numpy()
        training = shards.assign(table, shard, job, cutoffs) == 0
        _, from_end, places = np.unique(keys[::-1], return_index=True, return_inverse=True)
        members = table.select([key, f"{key}/text", "_row", *fields]).take(len(keys) - 1 - from_end)
        members = plain_table(members).rename_columns(["_key", "_name", "_row", *fields])
        members = members.append_column("_count", [np.bincount(places, training[::-1]).astype(int)])
        named = pc.not_equal(pc.utf8_trim_whitespace(members["_name"]), "")
        tables.append(members.filter(named))
    return merge_members(tables), None


def merge_members(tables: Iterable[pa.Table | None]) -> pa.Table | None:
    """Keep each member's last row and sum its counts. The result is sorted by fingerprint."""
    known = [table for table in tables if table is not None and len(table)]
    if not known:
        return None
    table = pa.concat_tables(known).sort_by([("_key", "ascending"), ("_row", "descending")])
    _, firsts = np.unique(table["_key"].to_numpy(), return_index=True)
    counts = np.add.reduceat(table["_count"].to_numpy(), firsts)
    return table.take(firsts).drop_columns("_count").append_column("_count", [counts])


def save_members(table: pa.Table | None, job: PreprocessJob, side: str, schema: Schema) -> None:
    """Encode the items or the users, and write them to the staging folder."""
    if table is None and job.earlier:
        return
    if table is None:
        raise UserError(f"no row has a {job.data.item if side == 'item' else job.data.group!r}")
    keys, counts = table["_key"].to_numpy(), table["_count"].to_numpy()
    names, rows = table["_name"].combine_chunks(), encode_table(table, schema.side(side))
    members = Catalogue(names, keys, counts, rows, np.ones(len(keys), bool))
    if side == "item" and (name := job.data.catalogue_table):
        members = catalogue_from_side_table(
            side_tables.read(job.staging, name), members, job.data, job.fields, schema
        )
    members.save(f"{job.staging}/{ITEMS if side == 'item' else USERS}")


def catalogue_from_side_table(
    table: pa.RecordBatch,
    known: Catalogue,
    data: DataConfig,
    kinds: Mapping[str, FieldKind],
    schema: Schema,
) -> Catalogue:
    """Build a catalogue from a side table. `known` items that it lacks are kept, but unlisted.

    For an item that never occurred in the log, the fields that come from the log are missing.
    """
    fields = schema.side("item")
    items = pa.table(table[:-1])  # without the side table's all-missing last row
    # Fields that read the item column itself can be computed from the join key.
    id_fields = {
        field.name: field.settings
        for field in fields
        if not (field.settings.table or field.settings.parts)
        and field.settings.reads == "text"
        and (kinds[field.name].column or field.name).casefold() == (data.item or "").casefold()
    }
    texts = pa.table(dict.fromkeys(id_fields, items["_key/text"]))
    for name, prepared in prepare_fields(texts, id_fields).items():
        items = items.append_column(name, prepared)
    available = set(items.column_names)
    crosses = {
        f.name: f.settings
        for f in fields
        if f.settings.parts and set(f.settings.parts) <= available
    }
    items = with_crosses(items, crosses, schema.crossed_boundaries)
    keys = items["_key"].to_numpy()
    places = known.index_of(keys)
    rows = {name: part[places] for name, part in known.rows.items()}
    for field in fields:
        columns = Schema(fields=fields).columns([field])
        if field.name in items.column_names:
            for name, part in encode_table(items, [field]).items():
                rows[name][:, columns[name]] = part
            continue
        # A missing value fills only the first slot, and a missing list fills none.
        filled_slots = (np.arange(field.slots) == 0) & (field.settings.reads != "list")
        missing = {
            "ids": field.offset + (UNKNOWN if field.settings.parts else 0),
            "values": filled_slots,
            "vectors": 0,
        }
        for name, part in rows.items():
            part[np.ix_(places < 0, columns[name])] = missing[name]
    listed = replace(Catalogue.of_keys(keys, rows), names=items["_key/text"].combine_chunks())
    return listed.added_to(replace(known, listed=np.zeros_like(known.listed)))
