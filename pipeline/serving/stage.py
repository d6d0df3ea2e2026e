"""The export stage."""

import tempfile
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config import Config, standalone
from pipeline.errors import UserError
from pipeline.evaluation import metrics
from pipeline.evaluation.scoring import score_split
from pipeline.evaluation.stage import encoded_again
from pipeline.features.records import Records
from pipeline.model.checkpoints import Trained
from pipeline.model.model import Model
from pipeline.runs import contents, pointer
from pipeline.runs.ledger import Entry, Settings
from pipeline.runs.run import Run
from pipeline.runtime import files
from pipeline.runtime.console import say, size
from pipeline.serving import exports, shortcut
from pipeline.serving.description import describe
from pipeline.serving.exports import Export
from pipeline.serving.requests import WARMUP, made_up_rows, requests_for, rest_body, warmup_records
from pipeline.serving.side_tables import current_tables
from pipeline.serving.signatures import Signatures
from pipeline.serving.tables import as_served
from pipeline.serving.verify import verify


def export_settings(config: Config) -> Settings:
    """Those that change what an export holds."""
    tables = {"tables": contents.of_tables(config)} if config.data.tables else {}
    seen = {"exclude_seen": True} if config.excludes_seen else {}
    return config.export.model_dump(include={"precision", "top_k"}) | tables | seen


def export_model(
    run: Run, config: Config, entry: Entry, trained: Trained, records: Records | None, force: bool
) -> str:
    """Publish the next version, and return its folder. The caller holds the run folder's lock."""
    staging = files.aside(run.folder.exports)
    # TensorFlow writes to a local folder; for a bucket that is a temporary one.
    with tempfile.TemporaryDirectory() as scratch:
        local = staging if files.is_local(staging) else f"{scratch}/export"
        try:
            written = write_export(local, config, entry, trained, records, force)
            folder = run.folder.export(pointer.publish(run, entry, export_settings(config), local))
        finally:
            files.remove(local)
    say("export", f"{folder}, checked in a Session; tables {size(written)}")
    return files.absolute(folder)


def write_export(
    folder: str,
    config: Config,
    entry: Entry,
    trained: Trained,
    records: Records | None = None,
    force: bool = False,
) -> int:
    """Write a SavedModel to a local folder, and check it. Returns the bytes in its tables."""
    model, precision = trained.model, config.export.precision
    served = as_served(model, precision)
    if served is not model and records and records.rows("validation"):
        key = "auc" if config.objective.binary else config.train.watched
        before, after = (_measured(each, key, config, records) for each in (model, served))
        say("export", f"{precision} moves validation {key} by {after - before:+.5f}")
    model.feedback = model.feedback and model.feedback.completed(records, config)
    with current_tables(config, model.schema, records, force) as sides:
        signatures = Signatures(model, served, config, sides)
        _write(signatures, folder, config, trained, entry)
        verify(Export(folder), served, config, sides)
    return signatures.tables.bytes


def _write(
    signatures: Signatures, folder: str, config: Config, trained: Trained, entry: Entry
) -> None:
    schema, names = trained.model.schema, signatures.save(folder)
    every_request = requests_for(made_up_rows(signatures.inputs, 2), signatures.inputs)
    if signatures.user and signatures.excludes_seen:
        every_request["retrieve"] = {
            signatures.user: np.array(["a0", "a1"], object)
        } | every_request["retrieve"]
    requests = {name: every_request[name] for name in names}
    about = {
        "version": exports.VERSION,
        "signatures": names,
        "batch_rows": 4 * trained.model.batch_limit,
        "primitives": shortcut.described(trained.model),
        "training": trained.id,
        "keys": config.data.joined_keys,
        "usual": [
            n for n, f in (entry.data.fields if entry.data else {}).items() if f.present_share > 0.5
        ],
    }
    files.write_json(f"{folder}/{standalone.PATH}", standalone.kept(config))
    page = describe(config, signatures.inputs, names, entry)
    files.write_bytes(f"{folder}/assets.extra/README.md", page.encode())
    files.write_json(f"{folder}/assets.extra/export.json", about | export_settings(config))
    files.write_bytes(f"{folder}/{WARMUP}", warmup_records(config.name, requests))
    for name, inputs in requests.items():
        files.write_json(f"{folder}/{pointer.REQUESTS}/{name}.json", rest_body(name, inputs))
    schema.save(f"{folder}/assets.extra/schema.json", with_keys=False)


def _measured(
    model: Model, key: str, config: Config, records: Records, split: str = "validation"
) -> float:
    value = metrics.metric(key, score_split(model, records, split, config), config)
    return float("nan") if value is None else value


def check_gate(
    run: Run, config: Config, trained: Trained, records: Records | None, entry: Entry
) -> str | None:
    """Why `export.gate` withholds the model, if it does."""
    gate, served = config.export.gate, run.served
    if not (gate and served and records and records.rows("validation")):
        return None
    rival = Trained(run.folder.training(served.entry))
    if not rival.finished:
        raise UserError(
            f"export.gate cannot score version {served.number}: its checkpoint is gone. Export "
            "with no gate"
        )
    key = config.train.metric_key(gate.metric) if gate.metric else config.train.watched
    # Either model may have learned the validation rows of a log that they share.
    learned = trained.has_learned_validation or (rival.has_learned_validation and not entry.parent)
    model, split = trained.model, "test" if learned and records.rows("test") else "validation"
    ours = _measured(as_served(model, config.export.precision), key, config, records, split)
    # An update's records tell apart every value that its parent knows. Other records need not.
    fitting = entry.parent == served.entry or rival.schema == model.schema
    encoding = (
        nullcontext(records) if fitting else encoded_again(config, entry.inputs, rival.schema)
    )
    noted = (run.entry(served.entry).metrics or {}).get(split, {}).get(key)
    if config.data.implicit and not entry.parent and noted is not None:
        theirs = noted  # it would leave these rows' items out, as seen
    else:
        with encoding as same_rows:
            rounded = as_served(rival.model, served.export["precision"])
            theirs = _measured(rounded, key, config, same_rows, split)
    result = f"{split} {key} is {ours:.5f}, and version {served.number} has {theirs:.5f}"
    if not metrics.gain(key, ours, theirs) >= -gate.tolerance:
        return result
    say("export", f"passed the gate: {result}")
    return None


def write_item_vectors(folder: str, path: str) -> None:
    """For an outside index. The `context_vector` signature gives the queries."""
    stored = Export(folder).module.retrieval
    vectors, names = (
        stored["item_vectors"].numpy(),
        pa.array(stored["item_names"].numpy()).cast(pa.string()),
    )
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    with files.writing(path) as stream:
        pq.write_table(pa.table({"item": names, "vector": column}), stream)
    say("export", f"{len(vectors):,} item vectors of {vectors.shape[1]} numbers in {path}")
