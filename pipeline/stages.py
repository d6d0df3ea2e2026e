"""The four stages in order, with their locks. `pipeline.api` is the public face of this."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import tensorflow as tf

from pipeline import files
from pipeline.checkpoints import Trained
from pipeline.config import Config
from pipeline.console import say
from pipeline.errors import UserError
from pipeline.evaluation.stage import evaluate_model, stored_metrics
from pipeline.features.records import SPLITS, Records
from pipeline.preprocess.stage import current_records, input_files, make_records
from pipeline.serving.exports import Export
from pipeline.serving.stage import current_export, export_model
from pipeline.training.cluster import Cluster, join_cluster
from pipeline.training.lineage import training_of
from pipeline.training.stage import train_model


@contextmanager
def using_records(config: Config, build: bool, beam_args: Sequence[str] = ()) -> Iterator[Records]:
    """Up-to-date records, which no other process replaces meanwhile."""
    _one_thread_per_op()
    cluster = join_cluster()
    with cluster.chief_first(), files.locked(config.workdir, wait=True):
        if build:
            input_files(config)  # a missing file is a mistake, even if its records exist
        records = current_records(config)
        if records is None and build and cluster.is_chief:
            with files.locked(config.records_dir):
                records = _preprocess(config, beam_args)
        elif records is None:
            raise UserError(
                f"{config.records_dir} holds no records of this data and these fields. Run "
                "`xfm preprocess` or `xfm run` first"
            )
        elif build:
            say("preprocess", "up to date")
    with files.locked(config.records_dir, shared=True):
        yield records


def _one_thread_per_op() -> None:
    """Our own threads fill the cores. TensorFlow's would only make them wait, and would make
    sums depend on the machine. A program that has already chosen, or run an op, is left alone."""
    if not tf.config.threading.get_intra_op_parallelism_threads():
        with suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
    # This has XLA run a step on the thread that asks. A version without the flag would abort.
    if tf.__version__.startswith("2.22."):
        os.environ.setdefault(
            "XLA_FLAGS", "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        )


def _preprocess(config: Config, beam_args: Sequence[str]) -> Records:
    started = time.perf_counter()
    records = make_records(config, beam_args)
    report, rows = records.report, records.report["rows"]
    splits = ", ".join(f"{records.rows(split):,} {split}" for split in SPLITS)
    say("preprocess", f"{rows['read']:,} rows in {time.perf_counter() - started:.1f} s: {splits}")
    if rows["sampled_out"]:
        say("preprocess", f"{rows['sampled_out']:,} negative rows left out")
    if rows["rejected"]:
        say("preprocess", f"{rows['rejected']:,} bad rows, listed in {config.records_dir}/rejected")
    for name, field in report["fields"].items():
        if share := field["truncated_share"]:
            say(
                "preprocess", f"{name}: {share:.2%} of the lists are cut to {field['slots']} values"
            )
    return records


@contextmanager
def owning_run(config: Config) -> Iterator[Cluster]:
    cluster = join_cluster()
    with files.locked(config.run_dir) if cluster.is_chief else nullcontext():
        yield cluster


def finished_training(config: Config, records: Records) -> Trained:
    trained = training_of(config, records)
    if not trained.finished:
        raise UserError(
            f"{config.run_dir} holds no model trained with this config and these records. "
            "Run `xfm train` first"
        )
    trained.make_current(config.run_dir)
    return trained


def run_on(config: Config, records: Records) -> tuple[Trained, dict[str, Any], Export]:
    """Train, evaluate and export, each unless it is up to date. For the chief alone."""
    with owning_run(config) as cluster:
        trained = train_model(config, records, cluster)
        found = stored_metrics(trained) or evaluate_model(config, trained, records)
        say("evaluate", f"{config.run_dir}/metrics.json and report.html")
        if export := current_export(config, trained):
            say("export", f"up to date: {config.run_dir}/export/{export.number}")
        return trained, found, export or export_model(config, trained, records)
