"""The caller's process, and the libraries that we stand on."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from helpers import config_file, make_config
from numba.core import caching

from pipeline import cli
from pipeline.runtime import files, listing, process, xla
from pipeline.runtime.libraries import numba_kernel

CALLER = """
import csv, gc, logging, os, random, signal, sys
import numpy as np, pandas as pd

def state():
    root = logging.getLogger()
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    generators = hash(random.getstate()), hash(np.random.get_state()[1].tobytes())
    logs = list(root.handlers), root.level, root.manager.disable
    return generators, csv.field_size_limit(), dict(os.environ), logs, signals, gc.get_threshold()

import polars  # it sets a variable of its own when imported
from pipeline import api
before, config = state(), api.load_config(sys.argv[1])
api.run(config)
api.load_model(config)
api.predict(config, pd.read_csv(config.data.train[0]))
for old, new in zip(before, state()):
    assert old == new, [part for part in new if part not in old]
"""


def test_the_library_is_quiet_and_leaves_the_process_as_it_was(ads, tmp_path):
    path = config_file(make_config(tmp_path, ads, model__deep={"layers": [4]}), tmp_path / "c.yaml")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    command = [sys.executable, "-c", CALLER, path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_first_interrupt_asks_and_a_second_stops():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with process.stop_requests() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_running_out_of_memory_says_so(monkeypatch, capsys):
    monkeypatch.setattr(process, "configure_process", lambda: None)
    monkeypatch.setattr(cli, "app", lambda: bytearray(1 << 60))
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert capsys.readouterr().err.startswith("xfm: out of memory. Lower")


def test_a_function_is_called_publicly_when_the_private_way_is_gone():
    bias, one = tf.Variable(2.0), tf.constant(1.0)
    function = tf.function(lambda x: [x + bias]).get_concrete_function(one)
    for callable_ in (function, lambda x: function(x)):
        assert [float(each) for each in xla.run(callable_, [one], xla.CPU)] == [3]


def test_equal_programs_are_compiled_once_and_others_apart():
    inputs = [np.ones(3, "float32")]
    one, again, other = (xla.compile_for(lambda x, n=n: [x * n], inputs) for n in (2, 2, 3))
    assert one is again
    assert xla.run(other, [tf.constant(inputs[0])], xla.CPU)[0].tolist() == [3, 3, 3]


def test_loops_compile_with_nowhere_to_keep_a_cache(monkeypatch):
    def read_only(self):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", read_only)
    assert numba_kernel(lambda numbers: numbers.sum())(np.arange(4)) == 6


def test_a_glob_finds_the_same_files_by_path_and_by_address(tmp_path):
    for name in ("a.csv", "x/b.csv", "x/y/c.csv", "x/d.txt"):
        files.write_bytes(f"{tmp_path}/{name}", b"")
    for pattern, count in (("**/*.csv", 3), ("*/*.csv", 1), ("x/**", 3)):
        by_path = listing.expand([f"{tmp_path}/{pattern}"])
        by_address = listing.expand([f"file://{tmp_path}/{pattern}"])
        assert sorted(by_address) == sorted(f"file://{path}" for path in by_path)
        assert len(by_path) == count
