"""Small configs, and independent ways to look at what the pipeline wrote."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf

from pipeline.config.loading import changed, to_yaml, validate
from pipeline.features.records import SPLITS, Records, concatenate
from pipeline.model.checkpoints import Trained
from pipeline.reading import chunking, split_file
from pipeline.runs.matching import entry_of
from pipeline.runs.run import Run
from pipeline.serving.batch import Scorer
from pipeline.serving.exports import Export

XFM = [sys.executable, "-m", "pipeline"]
SAVING_EACH_EPOCH = [
    sys.executable,
    "-c",
    "from pipeline.runtime.process import configure_process; configure_process(); "
    "from pipeline.training import loop; loop.BETWEEN_EPOCHS_SECONDS = 0; import pipeline.__main__",
]
AD_FIELDS = {
    "user": {"type": "categorical"},
    "site": {"type": "categorical", "min_count": 2},
    "hour": {"type": "numeric"},
    "ad": {"type": "categorical", "side": "item"},
    "topics": {"type": "multi", "side": "item"},
    "price": {"type": "numeric", "encoding": "value", "side": "item"},
}


def make_config(folder, data, fields=AD_FIELDS, label="click", **changes):
    """`data` is a DataFrame or paths. In `changes`, a double underscore stands for a dot."""
    if isinstance(data, pd.DataFrame):
        folder.mkdir(parents=True, exist_ok=True)
        data.to_csv(folder / "log.csv", index=False)
        data = folder / "log.csv"
    train = [str(path) for path in (data if isinstance(data, list) else [data])]
    settings = {
        "name": "run",
        "workdir": str(folder / "work"),
        "data": {"train": train, "label": label},
        "fields": fields,
        "model": {"dim": 4},
        "train": {"epochs": 2},
    }
    return change(validate(settings, "test"), **changes)


def change(config, **changes):
    return changed(config, {key.replace("__", "."): value for key, value in changes.items()})


def categorical(*names):
    return {name: {"type": "categorical"} for name in names}


def config_file(config, path):
    path.write_text(to_yaml(config))
    return str(path)


def xfm(*arguments, **options):
    command = [*XFM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def read_split(config, split="train"):
    return concatenate(list(Records(records_dir(config)).stream(split)))


def all_rows(config):
    records = Records(records_dir(config))
    return concatenate([read_split(config, split) for split in SPLITS if records.rows(split)])


def records_id(config):
    """Equal only if the schema and every byte of every record are."""
    return Records(records_dir(config)).id


def raw_inputs(frame, fields=AD_FIELDS):
    return {
        name: frame[name].to_numpy(np.float32)
        if field["type"] == "numeric"
        else frame[name].fillna("").astype(str).to_numpy(object)
        for name, field in fields.items()
    }


def in_session(folder):
    """A function that runs the export's signatures as TF Serving would."""
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(folder)).signature_def

    def run(inputs, signature="serving_default"):
        names = signatures[signature]
        feeds = {tensor.name: inputs[name] for name, tensor in names.inputs.items()}
        return session.run({name: tensor.name for name, tensor in names.outputs.items()}, feeds)

    run.session, run.signatures = session, signatures
    return run


def xor_log(rows=4000):
    a, b = np.random.default_rng(0).integers(2, size=(2, rows))
    return pd.DataFrame({"a": a, "b": b, "click": a ^ b})


def run_dir(config):
    return f"{config.workdir}/{config.name}"


def records_dir(config):
    """The records that were last asked for."""
    return f"{config.workdir}/records"


def trained_of(config):
    run = Run.of(config)
    return Trained(run.folder.training(entry_of(run, config).id))


def scorer_of(config):
    return Scorer(config, Export.of(config))


def cut_file(*arguments):
    """`split_file`, as a job on several workers cuts it."""
    byte_ranges = chunking.byte_ranges([[(0, chunk) for chunk in split_file(*arguments)]])
    return [chunk for _, chunk in chunking.join(map(chunking.scan_range, byte_ranges))]


def kill_when(process, folder, pattern):
    deadline = time.monotonic() + 200
    while not any(Path(folder).glob(pattern)):
        assert process.poll() is None, f"it ended before {pattern} appeared"
        assert time.monotonic() < deadline
        time.sleep(0.005)
    process.kill()
    process.wait()
