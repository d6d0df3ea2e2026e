"""All that is process-wide. docs/python.md lists what outlasts a call of `pipeline.api`."""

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

CHATTY_LOGGERS = ("tensorflow", "absl", "apache_beam", "matplotlib")
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
# These have XLA run a step on the thread that asks. A version without them would abort.
XLA_FLAGS = {
    "2.22": "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED "
    "--xla_cpu_experimental_ynn_fusion_type="
}


def debugging() -> bool:
    return bool(os.environ.get("XFM_DEBUG"))


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit on this process's cgroup, of version 1 or 2."""
    limits, listed = (
        [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")],
        root / "proc/self/cgroup",
    )
    for line in listed.read_text().splitlines() if listed.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # "max" is no limit
                limits.append(
                    int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
                )
    return min(limits)


def _start_up_variables() -> dict[str, str]:
    quiet = {} if debugging() else {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE"}
    # oneDNN's ops run only in exports, where they are no faster, and it always announces itself.
    return quiet | {"TF_ENABLE_ONEDNN_OPTS": "0"}


def configure_process() -> None:
    """For the `xfm` command, which has the process to itself."""
    os.environ.update(_start_up_variables() | dict(os.environ), KERAS_BACKEND="tensorflow")
    if not debugging():
        logging.disable(logging.ERROR)
        warnings.simplefilter("ignore")
    # TensorFlow and Beam make a million objects that live for ever. Sweeping them, while they are
    # imported and again at exit, would take about a quarter of a short command's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # glibc would give each freed block of rows back to the system, and fault it in again.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    for option, size in {
        M_MMAP_THRESHOLD: 32 << 20,
        M_TRIM_THRESHOLD: 128 << 20,
        M_TOP_PAD: 64 << 20,
    }.items():
        mallopt(option, size)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set those that the user has not."""
    unset = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in unset})
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def import_tensorflow() -> Any:
    """Without its start-up messages, if this is the first import."""
    with _environment(_start_up_variables()):
        return import_module("tensorflow")


@contextmanager
def tensorflow_recommenders() -> Iterator[Any]:
    """That library, for which `tf.keras` is Keras 2 inside this block, and only there."""
    with mock.patch.object(import_tensorflow(), "keras", import_module("tf_keras")):
        yield import_module("tensorflow_recommenders")


@contextmanager
def library_settings() -> Iterator[None]:
    """Inside, the libraries are quiet and set up for our work. Afterwards they are as before."""
    tf, root, silent = import_tensorflow(), logging.getLogger(), logging.NullHandler()
    # Our own threads fill the cores. TensorFlow's would only make them wait, and would make sums
    # depend on the machine. A program that has already chosen, or run an op, is left alone.
    if not tf.config.threading.get_intra_op_parallelism_threads():
        with suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
    flags = XLA_FLAGS.get(tf.__version__.rpartition(".")[0])
    with _generators_kept(), ExitStack() as stack:  # Beam draws from them too
        stack.enter_context(_environment(_start_up_variables()))
        stack.enter_context(_environment({"XLA_FLAGS": flags} if flags else {}))
        if not debugging():
            root.addHandler(silent)  # finding none, Beam and absl would each install their own
            stack.callback(root.removeHandler, silent)
            for logger in map(logging.getLogger, CHATTY_LOGGERS):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        yield


@contextmanager
def _generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For making Keras layers, which draw their seeds from the process's own generators."""
    with _generators_kept():
        random.seed(seed)
        np.random.seed(seed)
        yield


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C or SIGTERM into a flag. A second has its usual effect, at once."""
    stop, in_main = threading.Event(), threading.current_thread() is threading.main_thread()

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def request_stop(*_: object) -> None:
        stop.set()
        restore()

    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield stop
    finally:
        restore()


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Inside, SIGTERM acts as Ctrl-C does."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield
