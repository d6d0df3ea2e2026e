"""Parse `TF_CONFIG` and wait for all workers."""

import json
import os
import socket
import time
from contextlib import suppress

from pipeline.errors import UserError
from pipeline.runtime.console import say

WORKER_TYPES = ("chief", "master", "worker")  # Vertex AI and older Kubeflow call the chief "master"
UNSUPPORTED_TYPES = {
    "ps": "every worker holds the whole model, so there are no parameter servers",
    "evaluator": "the workers share the validation, and the chief evaluates",
}
WAIT_SECONDS = 300  # allows for a scheduler that starts the machines minutes apart
RETRY_SECONDS = 0.2  # between attempts to connect to a chief that is not listening yet


def workers() -> tuple[list[str], int]:
    """Return the addresses in `TF_CONFIG`, the chief's first, and this process's index."""
    try:
        tf_config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs, task = tf_config.get("cluster", {}), tf_config.get("task", {})
        task_types = {job for job in jobs if jobs[job]} | {task.get("type", "chief")}
        for name in task_types - set(WORKER_TYPES):
            reason = UNSUPPORTED_TYPES.get(
                name, f"the supported types are {', '.join(WORKER_TYPES)}"
            )
            raise UserError(f"TF_CONFIG has a task of type {name!r}. Remove it: {reason}")
        tasks = [(job, index) for job in WORKER_TYPES for index in range(len(jobs.get(job, [])))]
        if len(tasks) < 2:
            return [""], 0
        addresses = [jobs[job][index] for job, index in tasks]
        for address in addresses:
            _host_and_port(address)
        return addresses, tasks.index((task["type"], int(task["index"])))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            'TF_CONFIG should look like {"cluster": {"worker": ["host1:2222", "host2:2222"]}, '
            '"task": {"type": "worker", "index": 0}}'
        ) from None


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def wait_for_workers(addresses: list[str], index: int) -> None:
    """Wait for all workers. TensorFlow's own wait is uninterruptible and names no missing worker.

    Each worker connects to the chief's port. Once all have connected, or at the deadline, the chief
    replies with the indices of the missing workers.
    """
    seconds = float(os.environ.get("XFM_WORKER_WAIT", WAIT_SECONDS))
    say("train", f"waiting up to {seconds:.0f} s for all {len(addresses)} workers")
    deadline = time.monotonic() + seconds
    absent = (
        _contact_chief(addresses[0], index, deadline)
        if index
        else _accept_workers(addresses, deadline)
    )
    if absent:
        raise UserError(
            f"{', '.join(addresses[each] for each in absent)} did not connect within "
            f"{seconds:.0f} s. Start the same command on every machine; XFM_WORKER_WAIT sets the "
            "timeout"
        )


def _accept_workers(addresses: list[str], deadline: float) -> list[int]:
    """Accept the workers' connections on the chief, and return the missing workers' indices."""
    host, port = _host_and_port(addresses[0])
    absent, connections = set(range(1, len(addresses))), []
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        server = socket.create_server(("", port), family=family, backlog=len(addresses))
    except OSError as error:
        raise UserError(f"cannot listen at {addresses[0]}: {error.strerror}") from None
    with server:
        while absent and time.monotonic() < deadline:
            server.settimeout(1)
            with suppress(OSError, ValueError):
                connection, _ = server.accept()
                connections.append(connection)
                connection.settimeout(1)
                absent.discard(int(connection.recv(16)))
    for connection in connections:
        with connection, suppress(OSError):
            connection.sendall(json.dumps(sorted(absent)).encode())
    return sorted(absent)


def _contact_chief(chief: str, index: int, deadline: float) -> list[int]:
    """Connect to the chief, and return the missing workers' indices."""
    while (left := deadline - time.monotonic()) > 0:
        with (
            suppress(OSError, ValueError),
            socket.create_connection(_host_and_port(chief), left) as connection,
        ):
            connection.sendall(str(index).encode())
            connection.settimeout(left + WAIT_SECONDS)  # the chief's own wait may have begun later
            return list(json.loads(connection.makefile().read()))
        time.sleep(RETRY_SECONDS)
    return [0]
