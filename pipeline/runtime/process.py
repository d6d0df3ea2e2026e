"""Process-wide settings. docs/python.md lists those that outlast a call of `pipeline.api`."""

import atexit
import ctypes
import gc
import logging
import os
import random
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

NOISY_LOGGERS = ("tensorflow", "absl", "apache_beam", "matplotlib")
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # option numbers from glibc's malloc.h
# By default glibc returns each freed block of rows to the OS, and then page-faults it in again.
MALLOC_OPTIONS = {M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 128 << 20, M_TOP_PAD: 64 << 20}
# TensorFlow and Beam create a million long-lived objects. Garbage collection during their import
# and again at exit would take about a quarter of a short command's time.
GC_THRESHOLD = 200_000
# These make XLA run a step on the calling thread. They are keyed by TensorFlow version, because
# XLA aborts on a flag that it does not know.
XLA_FLAGS = {
    "2.22": "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED "
    "--xla_cpu_experimental_ynn_fusion_type="
}


def debugging() -> bool:
    return bool(os.environ.get("XFM_DEBUG"))


def memory_limit(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or this process's cgroup (v1 or v2) limit if lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    cgroup_file = root / "proc/self/cgroup"
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # the file holds "max" if there is no limit
                limits.append(
                    int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
                )
    return min(limits)


def _start_up_variables() -> dict[str, str]:
    quiet = {} if debugging() else {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE"}
    # oneDNN's ops run only in exports, where they are no faster, and it always logs a banner.
    return quiet | {"TF_ENABLE_ONEDNN_OPTS": "0"}


def configure_process() -> None:
    """Apply permanent settings, for the `xfm` command, which owns its process."""
    os.environ.update(_start_up_variables() | dict(os.environ), KERAS_BACKEND="tensorflow")
    if not debugging():
        logging.disable(logging.ERROR)
        warnings.simplefilter("ignore")
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    for option, size in MALLOC_OPTIONS.items():
        mallopt(option, size)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Temporarily set the environment variables that the user has not set."""
    unset = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in unset})
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def import_tensorflow() -> Any:
    """Import TensorFlow, silencing its start-up logs if this is the first import."""
    with _environment(_start_up_variables()):
        return import_module("tensorflow")


@contextmanager
def tensorflow_recommenders() -> Iterator[Any]:
    """Import TensorFlow Recommenders, with `tf.keras` patched to Keras 2 inside the block."""
    with mock.patch.object(import_tensorflow(), "keras", import_module("tf_keras")):
        yield import_module("tensorflow_recommenders")


@contextmanager
def library_settings() -> Iterator[None]:
    """Silence and configure TensorFlow and Beam inside the block, and restore them afterwards."""
    tf = import_tensorflow()
    root, silent = logging.getLogger(), logging.NullHandler()
    # Our own threads fill the cores. TensorFlow's would only make them wait, and would make sums
    # depend on the machine. A program that has already chosen, or run an op, is left alone.
    if not tf.config.threading.get_intra_op_parallelism_threads():
        with suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
    flags = XLA_FLAGS.get(tf.__version__.rpartition(".")[0])
    with _preserve_random_state(), ExitStack() as stack:  # Beam uses the global RNGs too
        stack.enter_context(_environment(_start_up_variables()))
        stack.enter_context(_environment({"XLA_FLAGS": flags} if flags else {}))
        if not debugging():
            root.addHandler(silent)  # otherwise Beam and absl install their own handlers
            stack.callback(root.removeHandler, silent)
            for logger in map(logging.getLogger, NOISY_LOGGERS):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        yield


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global random generators inside the block. Keras layers draw their seeds there."""
    with _preserve_random_state():
        random.seed(seed)
        np.random.seed(seed)
        yield


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C or SIGTERM sets. A second has its usual effect."""
    stop = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def request_stop(*_: object) -> None:
        stop.set()
        restore()

    signals = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    previous = {number: signal.signal(number, request_stop) for number in signals}
    try:
        yield stop
    finally:
        restore()


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Make SIGTERM raise `KeyboardInterrupt` inside the block."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield
