import numpy as np
from helpers import make_config

from pipeline.features.schema import Field, Schema
from pipeline.model.architecture import Architecture
from pipeline.model.model import Model
from pipeline.model.table import Table


def test_growing_keeps_values_and_state_and_adds_zeros():
    table, ids = Table(4, 1, 3), np.array([1, 3])
    table.add("state", 2)[ids] = 7
    table.assign(ids, 0.5, np.arange(6).reshape(2, 3))
    before = {name: array.copy() for name, array in table.arrays.items()}
    grown = Table(9, 1, 3)
    grown.add("state", 2)
    grown.load(dict(table.pieces()), grown.arrays, renumbering=np.array([0, -1, 1, 7]))
    assert grown.live_ids().tolist() == [7]
    for name, array in before.items():
        np.testing.assert_equal(grown.arrays[name], np.pad(array[3:], [(7, 1), (0, 0)]))


def test_dense_weights_have_names_that_do_not_depend_on_the_process(tmp_path):
    deep = {"layers": [4], "batch_norm": True}
    config = make_config(tmp_path, "log.csv", model={"interaction": "fwfm", "dim": 4, "deep": deep})
    schema = Schema(fields=[Field(name="user", settings={"type": "categorical"})])
    architecture = Architecture.of(config, schema)
    models = [Model(architecture, schema, architecture.build_head(schema)) for _ in range(2)]
    first, second = (list(model.by_name(model.dense)) for model in models)
    assert first == second
    assert {"bias", "interaction.pair_weights", "tower.kernels.1", "tower.norms.0.gamma"} < {*first}
