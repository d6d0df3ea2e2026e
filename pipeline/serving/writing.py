"""Write a self-contained export: the SavedModel, its metadata and example requests."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import migrations
from pipeline.config import Config
from pipeline.config.settings import Settings
from pipeline.model.checkpoints import Trained
from pipeline.preprocess import side_tables
from pipeline.preprocess.side_tables import PreparedTables
from pipeline.runs import configs, pointer
from pipeline.runs.ledger import Entry
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.serving import kernel_scoring
from pipeline.serving.description import describe
from pipeline.serving.exports import Export
from pipeline.serving.requests import WARMUP, example_rows, requests_for, rest_body, warmup_records
from pipeline.serving.signatures import Signatures
from pipeline.serving.tables import as_served
from pipeline.serving.verify import verify

USUALLY_PRESENT = 0.5  # scoring rejects a JSON file that lacks a field which most training rows had


def export_settings(config: Config, tables: PreparedTables | None) -> Settings:
    """Return the settings that affect the contents of an export."""
    digest = {"tables": tables.digest} if tables else {}
    seen = {"exclude_seen": True} if config.excludes_seen else {}
    return config.export.model_dump(include={"precision", "top_k"}) | digest | seen


def write_export(
    folder: str,
    config: Config,
    entry: Entry,
    trained: Trained,
    learned: Sequence[str] = (),
    tables: PreparedTables | None = None,
) -> int:
    """Write a SavedModel to a local folder and verify it. Return its embeddings' size in bytes.

    `learned` has the content digests of the files that the model was trained on.
    """
    model, served = trained.model, as_served(trained.model, config.export.precision)
    sides = {name: side_tables.read(tables.folder, name) for name in config.data.tables if tables}
    signatures = Signatures(model, served, config, sides)
    _write(
        signatures,
        folder,
        config,
        trained,
        entry,
        {"learned": list(learned)} | export_settings(config, tables),
    )
    verify(Export(folder), served, config, sides)
    return signatures.tables.bytes


def _write(
    signatures: Signatures,
    folder: str,
    config: Config,
    trained: Trained,
    entry: Entry,
    settings: Settings,
) -> None:
    schema, names = trained.model.schema, signatures.save(folder)
    all_requests = requests_for(example_rows(signatures.inputs, 2), signatures.inputs)
    if signatures.user and signatures.excludes_seen:
        users = {signatures.user: np.array(["a0", "a1"], object)}
        all_requests["retrieve"] = users | all_requests["retrieve"]
    requests = {name: all_requests[name] for name in names}
    about = {
        "version": migrations.VERSIONS["export"],
        "signatures": names,
        "batch_rows": 4 * trained.model.batch_limit,
        "primitives": kernel_scoring.describe_primitives(trained.model),
        "training": trained.id,
        "keys": config.data.joined_keys,
        "usual": [
            n
            for n, f in (entry.data.fields if entry.data else {}).items()
            if f.present_share > USUALLY_PRESENT
        ],
    }
    files.write_json(f"{folder}/{configs.EXPORT_CONFIG}", configs.for_export(config))
    readme = describe(config, signatures.inputs, names, entry)
    files.write_bytes(f"{folder}/assets.extra/README.md", readme.encode())
    files.write_json(f"{folder}/assets.extra/export.json", about | settings)
    files.write_bytes(f"{folder}/{WARMUP}", warmup_records(config.name, requests))
    for name, inputs in requests.items():
        files.write_json(f"{folder}/{pointer.REQUESTS}/{name}.json", rest_body(name, inputs))
    schema.save(f"{folder}/assets.extra/schema.json", with_keys=False)


def write_item_vectors(folder: str, path: str) -> None:
    """Write item vectors for an external ANN index, to be queried with `context_vector`."""
    stored = Export(folder).module.retrieval
    vectors = stored["item_vectors"].numpy()
    names = pa.array(stored["item_names"].numpy()).cast(pa.string())
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    with files.writing(path) as stream:
        pq.write_table(pa.table({"item": names, "vector": column}), stream)
    say("export", f"{len(vectors):,} item vectors of {vectors.shape[1]} numbers in {path}")
