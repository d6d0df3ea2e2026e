"""Parsing `TF_CONFIG`, and waiting for all workers."""

import json
import os
import socket
import time
from contextlib import suppress

from pipeline.errors import UserError
from pipeline.runtime.console import say

TRAINERS = ("chief", "master", "worker")  # Vertex AI and older Kubeflow call the chief "master"
REFUSED = {
    "ps": "every worker holds the whole model, so there are no parameter servers",
    "evaluator": "the workers share the validation, and the chief evaluates",
}
WAIT_SECONDS = 300


def workers() -> tuple[list[str], int]:
    """The addresses in `TF_CONFIG`, the chief's first, and this process's place among them."""
    try:
        described = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs, task = described.get("cluster", {}), described.get("task", {})
        for name in {*(job for job in jobs if jobs[job]), task.get("type", "chief")} - set(
            TRAINERS
        ):
            reason = REFUSED.get(name, f"the tasks that train are {', '.join(TRAINERS)}")
            raise UserError(f"TF_CONFIG has a task of type {name!r}. Remove it: {reason}")
        tasks = [(job, index) for job in TRAINERS for index in range(len(jobs.get(job, [])))]
        if len(tasks) < 2:
            return [""], 0
        addresses = [jobs[job][index] for job, index in tasks]
        for address in addresses:
            _parts(address)
        return addresses, tasks.index((task["type"], int(task["index"])))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            'TF_CONFIG should look like {"cluster": {"worker": ["host1:2222", "host2:2222"]}, '
            '"task": {"type": "worker", "index": 0}}'
        ) from None


def _parts(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def meet(addresses: list[str], index: int) -> None:
    """Wait for all workers. TensorFlow's own wait names none, and cannot be interrupted.

    The others call the chief at its port, and it answers once all have, saying who has not.
    """
    seconds = float(os.environ.get("XFM_WORKER_WAIT", WAIT_SECONDS))
    say("train", f"waiting up to {seconds:.0f} s for all {len(addresses)} workers")
    deadline = time.monotonic() + seconds
    absent = _call(addresses[0], index, deadline) if index else _answer(addresses, deadline)
    if absent:
        raise UserError(
            f"{', '.join(addresses[each] for each in absent)} did not come in {seconds:.0f} s. "
            "Start the same command on every machine; XFM_WORKER_WAIT sets the wait"
        )


def _answer(addresses: list[str], deadline: float) -> list[int]:
    host, port = _parts(addresses[0])
    absent, callers = set(range(1, len(addresses))), []
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        server = socket.create_server(("", port), family=family, backlog=len(addresses))
    except OSError as error:
        raise UserError(f"cannot listen at {addresses[0]}: {error.strerror}") from None
    with server:
        while absent and time.monotonic() < deadline:
            server.settimeout(1)
            with suppress(OSError, ValueError):
                callers.append(caller := server.accept()[0])
                caller.settimeout(1)
                absent.discard(int(caller.recv(16)))
    for caller in callers:
        with caller, suppress(OSError):
            caller.sendall(json.dumps(sorted(absent)).encode())
    return sorted(absent)


def _call(chief: str, index: int, deadline: float) -> list[int]:
    while (left := deadline - time.monotonic()) > 0:
        with suppress(OSError, ValueError), socket.create_connection(_parts(chief), left) as line:
            line.sendall(str(index).encode())
            line.settimeout(left + WAIT_SECONDS)  # the chief's own wait may have begun later
            return list(json.loads(line.makefile().read()))
        time.sleep(0.2)
    return [0]
