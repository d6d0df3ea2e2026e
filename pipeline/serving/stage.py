"""The export stage."""

import tempfile

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import files
from pipeline.checkpoints import Trained
from pipeline.config import Config
from pipeline.console import say, size
from pipeline.errors import UserError
from pipeline.evaluation import metrics
from pipeline.evaluation.scoring import score_split
from pipeline.features.catalogue import Catalogue
from pipeline.features.records import Records
from pipeline.model import Model
from pipeline.serving import exports
from pipeline.serving.exports import Export
from pipeline.serving.requests import made_up_rows, requests_for, warmup_records
from pipeline.serving.server import served_export, write_server_files
from pipeline.serving.signatures import Signatures
from pipeline.serving.tables import as_served
from pipeline.serving.verify import WARMUP, sample_rows, verify


def _identity(config: Config, trained: Trained) -> dict[str, object]:
    return {"training": trained.id, **config.export.model_dump(exclude={"gate"})}


def current_export(config: Config, trained: Trained) -> Export | None:
    """The served or the newest version, if it is this model exported with these settings."""
    if not exports.versions(config.run_dir):
        return None
    newest = Export.newest(config.run_dir)
    if _identity(config, trained).items() <= (served := served_export(config)).about.items():
        return served
    if not _identity(config, trained).items() <= newest.about.items():
        return None
    if (
        not files.exists(f"{config.run_dir}/serving/version.json")
        or files.read_json(f"{config.run_dir}/serving/version.json") != newest.number
    ):
        _announce(config, newest)
    return newest


def export_model(config: Config, trained: Trained, records: Records) -> Export:
    """Publish the next version. The caller holds the run folder's lock."""
    model, precision = trained.model, config.export.precision
    served = as_served(model, precision)
    if served is not model and records.rows("validation"):
        key = "auc" if config.train.objective == "logistic" else config.train.watched
        before, after = (_validation(each, key, config, records) for each in (model, served))
        say(
            "export", f"{precision} moves validation {key} by {after - before:+.5f}, to {after:.5f}"
        )
    if config.export.gate and exports.versions(config.run_dir):
        _check_gate(served, config, records)
    catalogue = Catalogue.load(trained.folder) if config.data.item else None
    signatures = Signatures(model, config.export, catalogue)
    files.remove_partial(config.run_dir)
    staging = files.aside(f"{config.run_dir}/export")
    # TensorFlow writes to a local folder; for a bucket that is a temporary one.
    with tempfile.TemporaryDirectory() as scratch:
        local = staging if files.is_local(staging) else f"{scratch}/export"
        try:
            _write(signatures, local, config, trained)
            verify(Export(local), served, sample_rows(config, model.schema))
            target = files.absolute(
                f"{config.run_dir}/export/{exports.claim_version(config.run_dir)}"
            )
            files.publish(local, target, exports.MARKER)
        finally:
            files.remove(local)
    export = Export(target)
    _announce(config, export)
    say(
        "export",
        f"{config.run_dir}/export/{export.number}, checked in a Session; "
        f"tables {size(signatures.tables.bytes)}",
    )
    return export


def _write(signatures: Signatures, folder: str, config: Config, trained: Trained) -> None:
    schema, names = trained.model.schema, signatures.save(folder)
    requests = requests_for(made_up_rows(schema, 2), schema)
    about = {
        "version": exports.VERSION,
        "signatures": names,
        "batch_rows": 4 * trained.model.batch_limit,
    }
    files.write_json(f"{folder}/assets.extra/export.json", about | _identity(config, trained))
    files.write_bytes(
        f"{folder}/{WARMUP}", warmup_records(config.name, {name: requests[name] for name in names})
    )
    schema.save(f"{folder}/assets.extra/schema.json")


def _announce(config: Config, export: Export) -> None:
    requests = requests_for(made_up_rows(export.schema, 2), export.schema)
    write_server_files(
        config, export.number, {name: requests[name] for name in export.about["signatures"]}
    )
    files.write_json(f"{config.run_dir}/serving/version.json", export.number)


def _validation(model: Model, key: str, config: Config, records: Records) -> float:
    value = metrics.metric(key, score_split(model, records, "validation", config), config)
    return float("nan") if value is None else value


def _check_gate(model: Model, config: Config, records: Records) -> None:
    assert config.export.gate
    gate, served = config.export.gate, served_export(config)
    rival = Trained.named(config.run_dir, served.about["training"])
    if not rival.finished or served.schema != model.schema:
        raise UserError(
            f"export.gate cannot score version {served.number} on these records: it has another "
            "schema, or its checkpoint is gone. Use data.frozen_schema, or export with no gate"
        )
    key = config.train.metric_key(gate.metric) if gate.metric else config.train.watched
    theirs = _validation(as_served(rival.model, served.about["precision"]), key, config, records)
    ours = _validation(model, key, config, records)
    result = f"validation {key} is {ours:.5f}, and version {served.number} has {theirs:.5f}"
    if not metrics.gain(key, ours, theirs) >= -gate.tolerance:
        withheld = Trained.current(config.run_dir).folder
        rival.make_current(config.run_dir)  # so that tomorrow's update does not build on this one
        raise UserError(f"the export is withheld: {result}. The model stays in {withheld}")
    say("export", f"passed the gate: {result}")


def write_item_vectors(config: Config, trained: Trained, path: str) -> None:
    """For an outside index. The `context_vector` signature gives the queries."""
    model = as_served(trained.model, config.export.precision)
    if not (config.data.item and model.split.is_dot_product):
        raise UserError("item vectors need data.item, and a quadratic interaction with no tower")
    catalogue = Catalogue.load(trained.folder)
    model.update_head()
    vectors = model.split.item_vectors(model.gather(catalogue.rows)).numpy()
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    with files.writing(path) as stream:
        pq.write_table(pa.table({"item": catalogue.names, "vector": column}), stream)
    say("export", f"{len(vectors):,} item vectors of {vectors.shape[1]} numbers in {path}")
