"""The catalogue and the users: each one of the log, with the fields of its last row."""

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

KEYS = {"item": "_item", "context": "_group"}  # by side


def shard_members(
    shard: shards.Shard, job: PreprocessJob, side: str, cutoffs: shards.Cutoffs | None
) -> tuple[pa.Table | None, None]:
    fields, key, tables = [n for n, kind in job.fields.items() if kind.side == side], KEYS[side], []
    for table in shards.load(shard) if shard.source == "train" else ():
        keys, training = table[key].to_numpy(), shards.assign(table, shard, job, cutoffs) == 0
        _, lasts, places = np.unique(keys[::-1], return_index=True, return_inverse=True)
        members = table.select([key, f"{key}/text", "_row", *fields]).take(len(keys) - 1 - lasts)
        members = plain_table(members).rename_columns(["_key", "_name", "_row", *fields])
        members = members.append_column("_count", [np.bincount(places, training[::-1]).astype(int)])
        named = pc.not_equal(pc.utf8_trim_whitespace(members["_name"]), "")
        tables.append(members.filter(named))
    return merge_members(tables), None


def merge_members(tables: Iterable[pa.Table | None]) -> pa.Table | None:
    """One row for each, sorted by its fingerprint."""
    known = [table for table in tables if table is not None and len(table)]
    if not known:
        return None
    table = pa.concat_tables(known).sort_by([("_key", "ascending"), ("_row", "descending")])
    _, firsts = np.unique(table["_key"].to_numpy(), return_index=True)
    counts = np.add.reduceat(table["_count"].to_numpy(), firsts)
    return table.take(firsts).drop_columns("_count").append_column("_count", [counts])


def save_members(table: pa.Table | None, job: PreprocessJob, side: str, schema: Schema) -> None:
    if table is None:
        raise UserError(f"no row has a {job.data.item if side == 'item' else job.data.group!r}")
    keys, counts = table["_key"].to_numpy(), table["_count"].to_numpy()
    names, rows = table["_name"].combine_chunks(), encode_table(table, schema.side(side))
    members = Catalogue(names, keys, counts, rows, np.ones(len(keys), bool))
    if side == "item" and (name := job.data.catalogue_table):
        members = listed_in(
            side_tables.read(job.staging, name), members, job.data, job.fields, schema
        )
    members.save(f"{job.staging}/{ITEMS if side == 'item' else USERS}")


def listed_in(
    table: pa.RecordBatch,
    known: Catalogue,
    data: DataConfig,
    kinds: Mapping[str, FieldKind],
    schema: Schema,
) -> Catalogue:
    """The table's items, and the `known` ones that it lacks, which are no longer listed.

    A field that only the log has is missing for an item that the log never had.
    """
    fields, items = schema.side("item"), pa.table(table[:-1])
    own = {
        field.name: field.settings
        for field in fields
        if not (field.settings.table or field.settings.parts)
        and field.settings.reads == "text"
        and (kinds[field.name].column or field.name).casefold() == (data.item or "").casefold()
    }
    texts = pa.table(dict.fromkeys(own, items["_key/text"]))
    for name, prepared in prepare_fields(texts, own).items():
        items = items.append_column(name, prepared)
    have = set(items.column_names)
    crosses = {
        f.name: f.settings for f in fields if f.settings.parts and set(f.settings.parts) <= have
    }
    items = with_crosses(items, crosses, schema.crossed_boundaries)
    places = known.index_of(keys := items["_key"].to_numpy())
    rows = {name: part[places] for name, part in known.rows.items()}
    for field in fields:
        columns = Schema(fields=fields).columns([field])
        if field.name in items.column_names:
            for name, part in encode_table(items, [field]).items():
                rows[name][:, columns[name]] = part
            continue
        first = (np.arange(field.slots) == 0) & (field.settings.reads != "list")
        missing = {
            "ids": field.offset + UNKNOWN * bool(field.settings.parts),
            "values": first,
            "vectors": 0,
        }
        for name, part in rows.items():
            part[np.ix_(places < 0, columns[name])] = missing[name]
    listed = replace(Catalogue.of_keys(keys, rows), names=items["_key/text"].combine_chunks())
    return listed.added_to(replace(known, listed=known.listed & False))
