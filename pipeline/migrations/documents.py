"""Single files of earlier formats, as today's code would have written them."""

import json
import sys
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.config import registry
from pipeline.runtime import files

Document = dict[str, Any]
VERSIONS = {"schema": 2, "training": 2, "checkpoint": 3, "ledger": 2, "export": 3}  # today's
RENAMED_ARRAYS = {"waiting_since": "last_l2_step", "waiting_": "unaveraged_"}


def read(path: str, kind: str) -> Document:
    """A JSON file of one of the kinds in `VERSIONS`. One from a later release is refused."""
    stored = files.read_versioned(path, VERSIONS[kind])
    convert = {"schema": _schema, "training": _training, "export": _export}.get(kind)
    if convert and stored["version"] < VERSIONS[kind]:
        stored = convert(stored, path)
    return stored | {"version": VERSIONS[kind]}


def config(settings: Document) -> Document:
    """Release 0.1.0 wrote the keys of every field type for each field."""
    return settings | {"fields": {n: _field(f) for n, f in settings.get("fields", {}).items()}}


def _field(settings: Document) -> Document:
    own = registry.field_kind(settings["type"]).model_fields
    of_all = {"buckets", "min_count", "max_values", "encoding", "separator", "weighted", "pooling"}
    return {key: value for key, value in settings.items() if key in own or key not in of_all}


def export_config(path: str) -> Document:
    """An export of release 0.1.0 has none, and can still score."""
    plain = {"name": "model", "data": {"train": "-", "label": "label"}}
    return dict(files.read_json(path)) if files.exists(path) else plain


def _schema(stored: Document, path: str) -> Document:
    return {"fields": [f | {"settings": _field(f["settings"])} for f in stored["fields"]]}


def _training(stored: Document, path: str) -> Document:
    progress, architecture = stored["progress"], stored["architecture"]
    best = progress.get("best", 0)
    refitted = ["validation"] if "validation_rows_learned" in stored else []
    refitted = ["validation", "test"] if "held_out_rows_learned" in stored else refitted
    is_final = refitted or "sampled" in stored
    optimizer = "als" if architecture["objective"] == "als" else architecture["optimizer"]
    storage = {"sparse": optimizer in ("ftrl", "discrete")}
    return {
        "architecture": architecture
        | storage
        | {"optimizer": optimizer, "factor_encoding": "bits" if optimizer == "discrete" else None},
        "progress": progress,
        "validation": stored.get("sampled") or progress["history"][best]["validation"],
        "fitted": None,
        "checkpoint": "final.npz" if is_final else f"epoch-{best + 1:03}-00000.npz",
        "learned": [],
        "refitted": refitted,
    }


def _export(stored: Document, path: str) -> Document:
    """The files that its model learned are in the ledger, if the export is still in its run."""
    run, training, learned = path.rsplit("/", 4)[0], stored["training"], []
    while training and files.exists(entry := f"{run}/ledger/{training}.json"):
        training, inputs = (files.read_json(entry)[key] for key in ("parent", "inputs"))
        learned += [file["content"] for file in inputs if file["split"] == "train"]
    for primitive in stored.setdefault("primitives", []):
        primitive["kind"] = primitive["kind"].replace("FacingDots", "FieldAwareDots")
    return {"keys": {}, "usual": [], "learned": learned} | stored


def alias_pickled_modules() -> None:
    """Estimators that release 0.2.0 pickled name their classes by the module of that time."""
    sys.modules["pipeline.estimators.faces"] = sys.modules["pipeline.estimators.models"]


class _Arrays(UserDict):
    """Arrays, and the names of those that an archive has yet to read."""

    archive: Mapping[str, np.ndarray]

    def __getitem__(self, name: str) -> np.ndarray:
        found = self.data[name]
        return self.archive[found] if isinstance(found, str) else found


def checkpoint(
    archive: Mapping[str, np.ndarray], path: str, layout: Mapping[str, slice]
) -> Mapping[str, np.ndarray]:
    """Its arrays by today's names. `layout` says where each dense weight is among them all."""
    progress = json.loads(archive["progress"].item())
    files.check_version(progress["version"], VERSIONS["checkpoint"], path)
    if progress["version"] == VERSIONS["checkpoint"]:
        return archive
    arrays = _Arrays()
    arrays.archive = archive
    for name in archive:
        old = next((prefix for prefix in RENAMED_ARRAYS if name.startswith(prefix)), "")
        arrays[RENAMED_ARRAYS.get(old, "") + name.removeprefix(old)] = name
    if progress["version"] == 1:  # its dense weights lie end to end, with no names
        flat = {"dense": archive["dense"]}
        if "dense_state" in archive:  # Adam's two moments of all but the bias, and its step count
            adam = archive["dense_state"][0]
            means, squares = np.pad(adam[:-1].reshape(2, -1), [(0, 0), (1, 0)])
            flat |= {"dense_means": means, "dense_squares": squares}
            arrays["dense_steps"] = adam[-1:]
        arrays.update({f"{k}/{n}": a[span] for k, a in flat.items() for n, span in layout.items()})
        progress["window"] = progress.get("stretch", 0)
        arrays["progress"] = np.array(json.dumps(progress))
    return arrays
