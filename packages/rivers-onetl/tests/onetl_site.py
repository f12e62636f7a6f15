"""What the tests share: one small Spark, real servers on loopback, and ways to run a transfer as an asset."""

import contextlib
import getpass
import json
import logging
import os
import socket
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import rivers as rs

from rivers_integration_kit.testing import free_port, materialize, wait_until
from rivers_onetl import OnetlResource
from rivers_onetl.run.session import find_java

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")

JDBC_JAR = os.environ.get("POSTGRES_JDBC_JAR", "/usr/share/java/postgresql.jar")
SSHD = "/usr/sbin/sshd"
# Short jobs end before the optimizing compiler pays off.
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
SPARK = {
    "spark.sql.shuffle.partitions": 2,
    "spark.sql.warehouse.dir": os.path.join(tempfile.gettempdir(), "onetl-tests-warehouse"),
    "spark.driver.extraJavaOptions": QUICK_JVM,
    **({"spark.jars": JDBC_JAR} if Path(JDBC_JAR).exists() else {}),
}

needs_spark = [pytest.mark.xdist_group("spark"), pytest.mark.skipif(not find_java(), reason="Java is not installed")]
needs_jdbc = [
    *needs_spark,
    pytest.mark.skipif(not Path(JDBC_JAR).exists(), reason="PostgreSQL's JDBC driver is not installed"),
]


def resource(folder, **settings):
    config = SPARK | settings.pop("config", {})
    return OnetlResource(**{"hwm_store_url": str(folder / "marks"), "master": "local[2]", "config": config} | settings)


def connect(postgres, onetl, **changes):
    from onetl.connection import Postgres

    login = {name: getattr(postgres, name) for name in ("host", "port", "user", "password", "database")}
    return Postgres(**login | changes, spark=onetl.spark)


def as_asset(body, name="copy", **options):
    def step(context: rs.AssetExecutionContext, onetl: OnetlResource):
        return body(context)

    return rs.Asset(name=name, **options)(step)


def run(onetl, body, *, name="copy", partition=None, storage=None, **options):
    """Run `body(context)` as a plain asset."""
    return materialize([as_asset(body, name, **options)], {"onetl": onetl}, partition=partition, storage=storage)


@contextlib.contextmanager
def out_of_time_once(is_stalled, monkeypatch):
    """The time is up when a task has come to where it stalls, however long that takes."""
    with monkeypatch.context() as patch:
        patch.setattr("rivers_integration_kit.TimeLimit.remaining", property(lambda _: 0 if is_stalled() else 0.25))
        patch.setattr("rivers_onetl.compat.spark_jobs._GRACE", 0.1)
        yield


def facts(outcome, name="copy"):
    """The metadata of a run that must have succeeded, as plain values."""
    assert outcome.failed == {}
    stored = outcome.materialized[name]
    return {key: next(iter(json.loads(text).values())).get("value") for key, text in stored.items()}


def ids(postgres, table):
    return [int(row[0]) for row in postgres.sql(f"SELECT id FROM {table} ORDER BY id")]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


_opened = []


@dataclass(frozen=True)
class Ftp:
    """The download of a file named in `broken` ends half way. One in `stalled` hangs, and its name is taken out."""

    port: int
    root: Path
    broken: set[str]
    stalled: set[str]
    password: str = "ftp-Pa55-word"

    def connection(self, **changes):
        from onetl.connection import FTP

        login = {"host": "127.0.0.1", "port": self.port, "user": "tester", "password": self.password}
        _opened.append(FTP(**login | changes))
        return _opened[-1]


@contextlib.contextmanager
def ftp_server(root):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    broken, stalled = set(), set()

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()
        auth_failed_timeout = 0

        def ftp_RETR(self, file):
            if Path(file).name in stalled:
                return stalled.remove(Path(file).name)
            if Path(file).name not in broken:
                return super().ftp_RETR(file)
            whole = Path(file).read_bytes()
            return self.push_dtp_data(whole[: len(whole) // 2], cmd="RETR")

    root.mkdir(exist_ok=True)
    Handler.authorizer.add_user("tester", Ftp.password, str(root), perm="elradfmw")
    logging.getLogger("pyftpdlib").setLevel(logging.WARNING)
    server, done = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop()), threading.Event()

    def serve():
        while not done.is_set():
            server.ioloop.loop(0.02, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield Ftp(server.address[1], root, broken, stalled)
    finally:
        while _opened:
            _opened.pop().close()
        done.set()
        thread.join()


@dataclass(frozen=True)
class Sftp:
    """`home` is a home folder that knows the server's key."""

    port: int
    home: Path

    def connection(self):
        from onetl.connection import SFTP

        key, extra = self.home / ".ssh/id_ed25519", SFTP.Extra(host_key_check=True, allow_agent=False)
        return SFTP(host="127.0.0.1", port=self.port, user=getpass.getuser(), key_file=key, extra=extra)


@contextlib.contextmanager
def sftp_server(home):
    """OpenSSH, serving only SFTP, to the holder of a key that is made here."""
    if not Path(SSHD).exists():
        pytest.skip("OpenSSH's sshd is not installed")
    keys, port = home / ".ssh", free_port()
    keys.mkdir(parents=True)
    for name in ("host", "id_ed25519"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
    (keys / "known_hosts").write_text(f"[127.0.0.1]:{port} {(keys / 'host.pub').read_text()}")
    (keys / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {keys}/host\nAuthorizedKeysFile {keys}/id_ed25519.pub\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nLogLevel ERROR\n"
        "DisableForwarding yes\nSubsystem sftp internal-sftp\nForceCommand internal-sftp\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # as root, sshd does not start without it
    with subprocess.Popen([SSHD, "-D", "-f", keys / "sshd_config", "-E", keys / "log"]) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield Sftp(port, home)
        finally:
            server.terminate()


@contextlib.contextmanager
def started(command, **options):
    """The process, and whatever it has started by then, are killed when the block ends."""
    process = psutil.Popen(command, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.communicate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
