"""Beam jobs count their parts, and say what became of them."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from buckets import bucket, free_port, listening, program
from helpers import change, make_config, scorer_of

from pipeline import api
from pipeline.errors import Interrupted, UserError
from pipeline.reading import framing
from pipeline.runs import digests
from pipeline.runtime import beam, beam_steps, files
from pipeline.serving import outputs
from pipeline.workflows.demo import ad_log

TWO = ["--direct_num_workers=2"]
needs_runner = pytest.mark.skipif("XFM_BEAM_ARGS" not in os.environ, reason="`make test-runner`")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (["--runer=FlinkRunner"], "no option --runer.*runner"),
        (["--runner=FlinkRunner", "--flink_mastr=x"], "no option --flink_mastr"),
        (["--runner=apache_beam.runners.dask.dask_runner.DaskRunner"], "Dask"),
        (["--runner=Flunk"], "Flunk"),
    ],
)
def test_wrong_options_are_refused(option, message):
    with pytest.raises(UserError, match=message):
        beam.run_beam(lambda steps: steps.once(print), option)


@pytest.mark.parametrize("numbers", [[0, 2], [0, 1, 1], [0, 1, 2, 2]])
def test_lost_and_repeated_parts_are_noticed(numbers):
    with pytest.raises(UserError, match="results for 3 parts"):
        beam_steps._ordered_results(
            [beam_steps.NumberedTask(number, 3, None) for number in numbers]
        )


def test_an_interrupted_job_is_cancelled(capsys):
    job = mock.Mock(
        job_id=lambda: "j7", wait_until_finish=lambda: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(Interrupted, match="j7 is cancelled"):
        beam._wait(job, "DataflowRunner")
    job.cancel.assert_called_once()
    assert "j7" in capsys.readouterr().out


def test_jobs_in_parts_equal_whole_ones_and_need_a_shared_disk(ads, tmp_path, no_report):
    no_report.setattr(framing, "PIECE_BYTES", 50_000)
    no_report.setattr(digests, "LAUNCHER_BYTES", 0)
    config = make_config(tmp_path, ads.assign(note="two\nlines"))
    in_parts = change(config, workdir=str(tmp_path / "parts"))
    assert api.run(in_parts, TWO)["test"] == api.run(config)["test"]
    assert len({Path(c.workdir, "records").resolve().name for c in (config, in_parts)}) == 1
    scorer, [log] = scorer_of(config), config.data.train
    for name, options in (("whole", ()), ("parts", TWO)):
        outputs.predict_file(scorer, log, f"{tmp_path}/{name}.csv", options)
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / f"{n}.csv") for n in ("whole", "parts")))

    def elsewhere(tables, path, write=outputs.write_tables):
        write(tables, path if path.endswith(".csv") else f"{tmp_path}/other-disk.parquet")

    no_report.setattr(outputs, "write_tables", elsewhere)
    with pytest.raises(UserError, match="parts did not arrive"):
        outputs.predict_file(scorer, log, f"{tmp_path}/lost.csv", TWO)
    assert not (tmp_path / "lost.csv").exists()


@pytest.fixture
def prism(tmp_path, monkeypatch):
    """Options for Prism with two worker processes. Each has an empty folder, named after it."""
    (shim := tmp_path / "workers/python").parent.mkdir()
    # Each worker numbers its metrics from 1, and Prism takes equal numbers for one metric.
    own = (
        "import apache_beam.runners.worker.sdk_worker as w; w.SHORT_ID_CACHE._last_short_id=$$0000"
    )
    shim.write_text(
        f'#!/bin/sh\nmkdir $$; cd $$; TMPDIR=$PWD exec {sys.executable} -c "{own}; $2"\n'
    )
    shim.chmod(0o755)
    plain = beam_steps.Flow._step

    def step(*arguments):  # Prism starts a worker for each environment, and so for each hint
        made = plain(*arguments)
        return made.with_resource_hints(min_ram=f"{int(made.label.split()[0]) % 2 + 1}GB")

    monkeypatch.setattr(beam_steps.Flow, "_step", step)
    job, pool = free_port(), free_port()
    workers = f"""
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer as Pool
Pool.start(use_process=True, port={pool}, host="127.0.0.1")[1].wait_for_termination()
"""
    with ExitStack() as stack:
        root = stack.enter_context(bucket("s3"))
        stack.enter_context(listening(job, program("prism"), "-job_port", job, "-serve_http=false"))
        environment = os.environ | {"PATH": f"{shim.parent}:{os.environ['PATH']}"}
        stack.enter_context(
            listening(pool, sys.executable, "-c", workers, cwd=shim.parent, env=environment)
        )
        options = ["--runner=PortableRunner", f"--job_endpoint=localhost:{job}"]
        yield (
            root,
            [*options, "--environment_type=EXTERNAL", f"--environment_config=127.0.0.1:{pool}"],
        )


@needs_runner
def test_prism_with_workers_that_share_only_a_bucket(prism, tmp_path, no_report):
    (root, options), pids = prism, lambda: {int(p.name) for p in tmp_path.glob("workers/[0-9]*")}
    for day in range(3):
        log = ad_log(400_000 if day == 0 else 50_000, day).to_csv(index=False)
        files.write_bytes(f"{root}/{day}.csv", log.encode())
    local = make_config(tmp_path, f"{root}/0.csv")
    remote = change(local, workdir=f"{root}/work")
    assert api.run(remote, options)["test"] == api.run(local)["test"]
    assert len(pids()) >= 2

    def kill_a_worker(before):
        while not any("/scratch/" in name for name in files.children(f"{root}/work", True)):
            time.sleep(0.05)
        os.kill(max(pids() - before), signal.SIGKILL)

    threading.Thread(target=kill_a_worker, args=[pids()], daemon=True).start()
    with pytest.raises(UserError, match="failed on PortableRunner, and nothing was written"):
        api.update(remote, f"{root}/1.csv", beam_args=options)
    assert api.status(remote)["served"] == 1
    again = api.update(remote, f"{root}/1.csv", beam_args=options)
    assert again["test"] == api.update(local, f"{root}/1.csv")["test"]
    outputs.predict_file(scorer_of(remote), f"{root}/0.csv", f"{root}/scores.csv", options)
    outputs.predict_file(scorer_of(local), f"{root}/0.csv", f"{tmp_path}/scores.csv")
    scores = (pd.read_csv(files.open_file(f"{at}/scores.csv")) for at in (root, tmp_path))
    pd.testing.assert_frame_equal(*scores)
