"""A run's whole life in a bucket is as on a disk."""

import pandas as pd
import pytest
from buckets import bucket
from helpers import change, config_file, make_config
from typer.testing import CliRunner

from pipeline import api
from pipeline.cli import app
from pipeline.runtime import files
from pipeline.workflows.demo import ad_log


def life(config, root, tmp_path):
    """What can be seen of it."""
    for day in range(3):
        log = ad_log(3000, day, users=40, ads=30)
        files.write_bytes(f"{root}/logs/{day}.csv", log.to_csv(index=False).encode())
    config = change(config, workdir=f"{root}/work", data__train=f"{root}/logs/0.csv")
    seen = [api.run(config)["test"], api.run(config)["test"]]
    seen.append(api.update(config, f"{root}/logs/1.csv")["test"])
    seen.append(api.update(config, f"{root}/logs/*.csv")["test"])
    seen += [api.rollback(config), api.prune(config, keep=0), api.status(config)["served"]]
    arguments = [config_file(config, tmp_path / "run.yaml"), f"{root}/logs/2.csv"]
    command = ["predict", *arguments, "--output", f"{root}/scores.csv"]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    seen.append(pd.read_csv(files.open_file(f"{root}/scores.csv"))["score"].tolist())
    assert not [name for name in files.children(root, recursive=True) if ".partial-" in name]
    folders = "run/export", "run/checkpoints", "records.d"
    return [*seen, *(len(files.children(f"{root}/work/{folder}")) for folder in folders)]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_run_update_rollback_prune_and_predict(scheme, ads, tmp_path, no_report):
    no_report.setattr("pipeline.runs.pointer.SEEN_AFTER_SECONDS", 0)
    config = make_config(tmp_path, ads)
    expected = life(config, f"{tmp_path}/disk", tmp_path)
    with bucket(scheme) as root:
        assert life(config, root, tmp_path) == expected


def test_a_file_too_large_to_move_is_copied_in_parts(monkeypatch):
    monkeypatch.setattr(files, "LARGEST_MOVE", 1 << 20)
    content = bytes(range(256)) * 100_000
    with bucket("s3") as root:
        files.write_bytes(f"{root}/folder/large", content)
        assert files.children(f"{root}/folder") == ["large"]
        assert files.read_bytes(f"{root}/folder/large") == content
