"""A real MariaDB and a real S3 server, on loopback ports."""

import contextlib
import dataclasses
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import uuid

from obstore.store import S3Store

from rivers_integration_kit.testing import free_port, wait_until
from rivers_sling import SlingConnection


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
        try:
            yield server
        finally:
            server.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclasses.dataclass(frozen=True)
class MariaDB:
    port: int
    database: str = "mysql"

    @property
    def url(self):
        return f"mariadb://tester:l0cal-Only-pw@127.0.0.1:{self.port}/{self.database}"

    def sql(self, statements):
        """The rows as text. NULL is the word."""
        login = ["--no-defaults", "-h127.0.0.1", f"-P{self.port}", "-utester", "-pl0cal-Only-pw"]
        command = ["mariadb", *login, "--default-character-set=utf8mb4", "-BNr", self.database]
        done = subprocess.run(command, input=statements, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return [tuple(row.split("\t")) for row in done.stdout.splitlines()]

    def new_database(self):
        name = f"db_{uuid.uuid4().hex[:12]}"
        self.sql(f"create database {name} character set utf8mb4")
        return dataclasses.replace(self, database=name)


@contextlib.contextmanager
def mariadb_server():
    server = MariaDB(free_port())
    with tempfile.TemporaryDirectory(prefix="mariadb-") as folder:
        options = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
        options += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0", "--skip-name-resolve"]
        subprocess.run([program("mariadb-install-db"), *options, "--skip-test-db"], check=True, capture_output=True)
        with open(f"{folder}/init.sql", "w") as file:
            print("grant all on *.* to tester@'%' identified by 'l0cal-Only-pw' with grant option;", file=file)
        options += ["--bind-address=127.0.0.1", f"--port={server.port}", f"--socket={folder}/socket"]
        with running([program("mariadbd"), *options, f"--init-file={folder}/init.sql"]):
            wait_until(lambda: listens(server.port))
            yield server


@dataclasses.dataclass(frozen=True)
class Bucket:
    port: int
    name: str = "lake"

    @property
    def keys(self):
        endpoint = f"http://127.0.0.1:{self.port}"
        return {"endpoint": endpoint, "access_key_id": "tester", "secret_access_key": "l0cal-Only", "region": "local"}

    @property
    def store(self):
        return S3Store(self.name, client_options={"allow_http": True}, **self.keys)

    def connection(self, name):
        return SlingConnection(name=name, type="s3", bucket=self.name, **self.keys)


@contextlib.contextmanager
def s3_server():
    """SeaweedFS, with one bucket."""
    bucket = Bucket(free_port())
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    ports["s3.port"] = bucket.port
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "l0cal-Only"}
    with tempfile.TemporaryDirectory(prefix="s3-") as folder:
        command = [program("weed"), "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-volume.max=20", "-s3.port.iceberg=0"]
        command += ["-master.electionTimeout=500ms", "-master.resumeState=false"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        with running(command, env=os.environ | keys, cwd=folder):
            wait_until(lambda: listens(bucket.port))
            master = f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
            create = f"s3.bucket.create -name {bucket.name}"
            subprocess.run([program("weed"), "shell", master], input=create, text=True, check=True, timeout=60)
            yield bucket
