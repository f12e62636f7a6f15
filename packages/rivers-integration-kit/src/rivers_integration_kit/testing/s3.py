"""A real S3 server on a loopback port."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

from rivers_integration_kit.testing.runs import wait_until
from rivers_integration_kit.testing.servers import free_port, listens, running

_USER, _SECRET = "tester", "l0cal-Only"


@dataclasses.dataclass(frozen=True)
class Bucket:
    port: int
    name: str = "lake"

    @property
    def keys(self) -> dict[str, Any]:
        endpoint = f"http://127.0.0.1:{self.port}"
        return {"endpoint": endpoint, "access_key_id": _USER, "secret_access_key": _SECRET, "region": "local"}

    @property
    def store(self) -> Any:
        from obstore.store import S3Store

        return S3Store(self.name, client_options={"allow_http": True}, **self.keys)


@contextlib.contextmanager
def s3_server() -> Iterator[Bucket]:
    """SeaweedFS, with one bucket. Without it, the test is skipped."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    bucket = Bucket(ports["s3.port"])
    env = {**os.environ, "AWS_ACCESS_KEY_ID": _USER, "AWS_SECRET_ACCESS_KEY": _SECRET}
    with tempfile.TemporaryDirectory(prefix="s3-") as folder, contextlib.ExitStack() as cleanup:
        cleanup.callback(_remove_sockets, ports.values())
        command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-volume.max=20", "-s3.port.iceberg=0"]
        command += ["-master.electionTimeout=500ms", "-master.resumeState=false"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        with running(command, env=env, cwd=folder):
            wait_until(lambda: listens(bucket.port), 180)
            master = f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
            create = f"s3.bucket.create -name {bucket.name}"
            subprocess.run(["weed", "shell", master], input=create, text=True, check=True, timeout=180)
            yield bucket


def _remove_sockets(ports: Iterable[int]) -> None:
    for port in ports:
        for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            socket.unlink(missing_ok=True)
