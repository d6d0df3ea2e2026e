"""The command itself: its output, being killed, and several workers."""

import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    XFM,
    change,
    config_file,
    in_session,
    make_config,
    raw_inputs,
    run_dir,
    xfm,
)

from pipeline import api
from pipeline.workflows.demo import ad_log


def kill_when(process, folder, pattern):
    deadline = time.monotonic() + 200
    while not any(Path(folder).glob(pattern)):
        assert process.poll() is None, f"it ended before {pattern} appeared"
        assert time.monotonic() < deadline
        time.sleep(0.005)
    process.kill()
    process.wait()


def test_the_demo_is_quiet_and_learns_interactions(tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    result = xfm("demo", cwd=tmp_path, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) < 40
    assert (
        json.loads((tmp_path / "xfm-demo/runs/demo/metrics.json").read_text())["test"]["auc"] > 0.75
    )
    suggested = result.stdout.split("Next: xfm ")[1].split()
    assert xfm(*suggested, cwd=tmp_path, env=environment).stderr == ""
    assert pd.read_csv(tmp_path / "scores.csv")["score"].between(0, 1).sum() == 60_000


def test_an_unwritable_workdir_is_one_clear_line(ads, tmp_path):
    config = make_config(tmp_path, ads, workdir=str(tmp_path / "log.csv" / "runs"))
    result = xfm("run", config_file(config, tmp_path / "run.yaml"))
    assert result.returncode == 1
    assert re.fullmatch(r"xfm: cannot write to .*: Not a directory\n", result.stderr)


@pytest.mark.slow
def test_a_run_killed_in_each_stage_ends_with_the_same_metrics(ads, tmp_path):
    config = make_config(tmp_path, ad_log(40_000), train={"epochs": 6, "patience": 6})
    expected = api.run(change(config, workdir=str(tmp_path / "whole")))
    path = config_file(config, tmp_path / "run.yaml")
    for moment in (
        ".partial-*/scratch",
        "run/checkpoints/*/epoch-002*",
        "run/.partial-*export/variables",
    ):
        kill_when(subprocess.Popen([*XFM, "run", path]), config.workdir, moment)
        assert not list(Path(run_dir(config)).glob("export/*"))
    assert api.run(config) == expected
    assert in_session(f"{run_dir(config)}/export/1")(raw_inputs(ads))["score"].shape == (4000,)
    assert not list(Path(config.workdir).rglob(".partial-*"))


def start_workers(path):
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as other,
    ):
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]}
    described = (
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(2)
    )
    return [
        subprocess.Popen(
            [*XFM, "run", path],
            env=os.environ | {"TF_CONFIG": text},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for text in described
    ]


@pytest.mark.slow
def test_two_workers_match_one_and_recover_from_a_kill(tmp_path):
    # The blocks do not divide evenly, and the table is far larger than any batch.
    config = make_config(
        tmp_path,
        ad_log(31_000, users=50, ads=30),
        fields__user__buckets=1_000_000,
        train={"epochs": 4, "patience": 4, "batch_size": 256},
    )
    alone = api.run(change(config, name="alone"))
    path, workers = config_file(config, tmp_path / "run.yaml"), []
    try:
        workers = start_workers(path)
        kill_when(workers[1], run_dir(config), "checkpoints/*/epoch-001*")
        assert workers[0].wait(timeout=120) != 0
        workers = start_workers(path)
        chief, other = (worker.communicate(timeout=200)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], chief + other
    assert "resuming" in chief
    assert "export" not in other
    assert int(re.search(r"sent ([\d,]+) bytes", chief)[1].replace(",", "")) < 128 * 7 * 28
    together = json.loads(Path(run_dir(config), "metrics.json").read_text())
    assert together["train"]["progressive_logloss"] == pytest.approx(
        alone["train"]["progressive_logloss"], abs=0.003
    )
    assert together["test"]["auc"] == pytest.approx(alone["test"]["auc"], abs=0.01)
