"""Several workers: what they merge, and how they meet, die and resume."""

import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from buckets import free_port
from helpers import (
    SAVING_EACH_EPOCH,
    change,
    config_file,
    kill_when,
    make_config,
    read_split,
    records_dir,
    run_dir,
)
from sklearn.metrics import log_loss

from pipeline import api
from pipeline.errors import UserError
from pipeline.features.records import Records
from pipeline.runtime import rendezvous
from pipeline.runtime.cluster import Cluster
from pipeline.training.building import build_trainer
from pipeline.workflows.demo import ad_log


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Its blocks do not divide evenly."""
    config = make_config(tmp_path_factory.mktemp("workers"), ad_log(31_000, users=50, ads=30))
    api.preprocess(config)
    return config


def on_threads(config, count, work):
    """`work(trainer)` for each of several workers, whose collective is a barrier."""
    barrier, sent = threading.Barrier(count, timeout=60), [None] * count

    def trainer(index):
        def all_gather(words):
            sent[index] = words.numpy()
            barrier.wait()
            joined = np.concatenate(sent)
            barrier.wait()
            return joined

        records = Records(records_dir(config))
        cluster = Cluster(count, index, all_gather)
        return build_trainer(config, records, cluster=cluster)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, list(map(trainer, range(count)))))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"train__optimizer": "ftrl"},
        {
            "train__optimizer": "adam",
            "train__table_l2": 1,
            "model__deep": {"layers": [8], "batch_norm": True},
        },
    ],
)
def test_workers_end_with_one_model_that_is_about_as_good(config, changes):
    def train(trainer):
        for epoch in range(4):
            list(trainer.epoch(epoch, 0))
        scored = config.task.predict(trainer.model, trainer.records, "validation", trainer.cluster)
        return (
            config.task.measure(scored),
            trainer.model.table.arrays,
            trainer.model.dense,
            trainer.state.arrays,
        )

    first, *others = on_threads(change(config, **changes), 4, train)
    for other in others:
        np.testing.assert_equal(other, first)
    [(alone, *_)] = on_threads(change(config, **changes), 1, train)
    assert first[0]["rows"] == alone["rows"]
    assert first[0]["logloss"] < alone["logloss"] + (0.01 if "model__deep" in changes else 0.003)
    labels = read_split(config, "validation")["label"]
    assert first[0]["logloss"] < log_loss(labels, np.full(len(labels), labels.mean())) - 0.03


def test_a_row_that_one_worker_touched_keeps_its_whole_change(config):
    def train(trainer):
        table, records = trainer.model.table, trainer.records
        rows = records.read([records.blocks("train")[trainer.cluster.index]])
        batch = trainer.objective.batch(rows, np.arange(10), (0,))
        trainer.stepper.run(lambda _: batch, range(20), seed=0)
        own, touched = table.weights.copy(), table.live.copy()
        trainer.merger.merge(20, everything=True)
        return own, touched, table.weights

    (one, mine, merged), (other, yours, _) = on_threads(config, 2, train)
    assert one[mine & ~yours].any() and (mine & yours).any()
    np.testing.assert_array_equal(merged[mine ^ yours], (one + other)[mine ^ yours])
    assert (abs(merged) <= abs(one) + abs(other) + 1e-9).all()


@pytest.mark.parametrize(
    ("jobs", "task", "expected"),
    [
        ({"worker": ["b:1"], "master": ["a:1"]}, "worker", (["a:1", "b:1"], 1)),
        ({"chief": ["a:1"], "worker": ["b:1"], "ps": []}, "chief", (["a:1", "b:1"], 0)),
        ({"chief": ["a:1"], "ps": ["b:1"]}, "chief", "type 'ps'. Remove it"),
        ({"worker": ["a:1", "b:1"]}, "evaluator", "type 'evaluator'. Remove it"),
        ({"worker": ["a", "b"]}, "worker", "should look like"),
    ],
)
def test_tf_config(jobs, task, expected, monkeypatch):
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": task, "index": 0}})
    )
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            rendezvous.workers()
    else:
        assert rendezvous.workers() == expected


@pytest.mark.parametrize(("present", "absent"), [((0, 1), 2), ((1, 2), 0)])
def test_a_worker_that_never_comes_is_named(present, absent, monkeypatch):
    monkeypatch.setenv("XFM_WORKER_WAIT", "1")
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    with ThreadPoolExecutor(2) as pool:
        for waiting in [
            pool.submit(rendezvous.wait_for_workers, addresses, index) for index in present
        ]:
            with pytest.raises(UserError, match=f"^{addresses[absent]} did not connect within 1 s"):
                waiting.result()


def start_workers(path):
    cluster = {job: [f"127.0.0.1:{free_port()}"] for job in ("master", "worker")}
    described = (json.dumps({"cluster": cluster, "task": {"type": t, "index": 0}}) for t in cluster)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [*SAVING_EACH_EPOCH, "run", path]
    return [
        subprocess.Popen(command, env=os.environ | {"TF_CONFIG": t}, **options) for t in described
    ]


@pytest.mark.slow
def test_two_workers_resume_from_a_kill_with_the_same_result(config, tmp_path):
    config, workers, results = change(config, train={"epochs": 12, "patience": 12}), [], []
    try:
        for name in ("whole", "killed"):
            run = change(config, name=name)
            workers = start_workers(path := config_file(run, tmp_path / f"{name}.yaml"))
            if name == "killed":
                kill_when(workers[1], run_dir(run), "checkpoints/*/epoch-00[1-9]*")
                assert workers[0].wait(timeout=120) != 0
                workers = start_workers(path)
            chief, other = (worker.communicate(timeout=200)[0] for worker in workers)
            assert [worker.returncode for worker in workers] == [0, 0], chief + other
            results.append(json.loads(Path(run_dir(run), "metrics.json").read_text())["test"])
    finally:
        for worker in workers:
            worker.kill()
    assert "resuming" in chief and "export" not in other
    assert results[0] == results[1]
    assert results[0]["logloss"] == pytest.approx(api.run(config)["test"]["logloss"], abs=0.003)
