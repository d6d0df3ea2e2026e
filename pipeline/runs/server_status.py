"""Queries a running server for the versions that it has loaded."""

import json
import time
import urllib.request
from http.client import HTTPException

from pipeline.errors import UserError
from pipeline.runs.layout import RunFolder
from pipeline.runtime import files

LOAD_SECONDS = 600  # generous, because a large embedding table loads slowly
REQUEST_SECONDS = 10  # a server that takes longer to report its status counts as absent
RETRY_SECONDS = 0.2  # status requests are cheap, and the user is waiting


def record_port(folder: RunFolder, port: int) -> None:
    """Record the port for later commands, keyed by path so that a copy of the run ignores it."""
    files.write_json(f"{folder.serving}/.server.json", {files.absolute(folder.path): port})


def status_address(folder: RunFolder, given: str | None, name: str) -> str | None:
    """Return the status URL of `export.server`, or of the server that `xfm serve` started."""
    path = f"{folder.serving}/.server.json"
    noted = files.read_json(path) if files.exists(path) else {}
    port = noted.get(files.absolute(folder.path))
    server = given or (port and f"http://127.0.0.1:{port}")
    return f"{server.rstrip('/')}/v1/models/{name}" if server else None


def states(address: str | None) -> dict[int, dict] | None:
    """Return each version's status, or None if no server answers."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(address or "", timeout=REQUEST_SECONDS) as reply:
            return {int(each["version"]): each for each in json.load(reply)["model_version_status"]}
    except (OSError, ValueError, KeyError, HTTPException):
        return None


def wait_until_loaded(address: str, numbers: set[int]) -> None:
    deadline = time.monotonic() + LOAD_SECONDS
    while (found := states(address)) is not None and time.monotonic() < deadline:
        waiting = {
            n: found.get(n, {}) for n in numbers if found.get(n, {}).get("state") != "AVAILABLE"
        }
        if not waiting:
            return
        for number, status in waiting.items():
            if error := status.get("status", {}).get("error_message"):
                raise UserError(
                    f"nothing was moved: the server cannot load version {number}: {error}"
                )
        time.sleep(RETRY_SECONDS)
    raise UserError(f"nothing was moved: {address} has not loaded version {max(numbers)}")
