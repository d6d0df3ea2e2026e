"""S3 and GCS servers on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import requests


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(name):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


@contextmanager
def listening(port, *command, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        list(map(str, command)), start_new_session=True, **quiet | options
    ) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def bucket(scheme):
    """An empty one's address. The environment leads to its server, and to nothing else."""
    port, http = free_port(), requests.Session()
    url, name, http.trust_env = f"http://127.0.0.1:{port}", f"bucket-{port}", False
    if scheme == "s3":
        command = [program("moto_server"), "-H", "127.0.0.1", "-p", port]
        variables = {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}
        variables |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        variables |= {"AWS_DEFAULT_REGION": "us-east-1"}
    else:
        command = [program("fake-gcs-server"), "-scheme", "http", "-backend", "memory"]
        command += ["-host", "127.0.0.1", "-port", port, "-external-url", url]
        variables = {
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": url,
            "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
        }
    with listening(port, *command), pytest.MonkeyPatch.context() as patch:
        for variable, value in (variables | {"no_proxy": "127.0.0.1"}).items():
            patch.setenv(variable, value)
        made = (
            http.put(f"{url}/{name}")
            if scheme == "s3"
            else http.post(f"{url}/storage/v1/b", json={"name": name})
        )
        made.raise_for_status()
        yield f"s3://{name}" if scheme == "s3" else f"gs://anonymous@{name}"
