"""The command itself: its output, being killed, and another device."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    SAVING_EACH_EPOCH,
    change,
    config_file,
    in_session,
    kill_when,
    make_config,
    raw_inputs,
    run_dir,
    xfm,
)

from pipeline import api
from pipeline.workflows.demo import ad_log


@pytest.mark.slow
def test_the_demo_is_quiet_and_learns_interactions(tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    result = xfm("demo", cwd=tmp_path, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) < 40
    assert (
        json.loads((tmp_path / "xfm-demo/runs/demo/metrics.json").read_text())["test"]["auc"]
        > 0.775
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
        kill_when(subprocess.Popen([*SAVING_EACH_EPOCH, "run", path]), config.workdir, moment)
        assert not list(Path(run_dir(config)).glob("export/*"))
    assert api.run(config) == expected
    assert in_session(f"{run_dir(config)}/export/1")(raw_inputs(ads))["score"].shape == (4000,)
    assert not list(Path(config.workdir).rglob(".partial-*"))


@pytest.mark.slow
def test_training_on_another_device_is_the_same(tmp_path):
    """TensorFlow's XLA_CPU keeps copies of tensors as a GPU does."""
    config = make_config(
        tmp_path, ad_log(20_000, users=50, ads=30), model__deep={}, train__threads=2
    )
    code = (
        "from pipeline import api; from pipeline.runtime import xla; import sys; "
        "print(api.run(sys.argv[1])['test']['logloss'], xla.accelerator())"
    )
    command = [
        sys.executable,
        "-c",
        code,
        config_file(change(config, name="other"), tmp_path / "x.yaml"),
    ]
    flags = os.environ | {"TF_XLA_FLAGS": "--tf_xla_enable_xla_devices"}
    *_, loss, device = subprocess.check_output(command, env=flags, text=True).split()
    assert "XLA_CPU" in device
    assert float(loss) == pytest.approx(api.run(config)["test"]["logloss"], abs=5e-4)
