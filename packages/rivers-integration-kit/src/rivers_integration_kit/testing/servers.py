"""A real PostgreSQL on a loopback port, and a relay that adds latency."""

import asyncio
import contextlib
import dataclasses
import glob
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote


def free_port() -> int:
    """A loopback port that the system gives to nobody else for a minute, though a server can ask for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()  # the side that closes first stays in TIME_WAIT
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """A server that is killed at the end of the block. `options` are Popen's."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(command, **quiet | options) as server:
        try:
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def closed_proxy() -> Iterator[dict[str, str]]:
    """Variables that send a tool's own web requests to a loopback port that refuses them."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), f"http://127.0.0.1:{closed.getsockname()[1]}")


def postgres_programs() -> Path | None:
    """The folder of `initdb`, which Debian keeps off the PATH."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


@dataclasses.dataclass(frozen=True)
class Postgres:
    """A database on a server that checks passwords."""

    port: int
    database: str = "postgres"
    host: str = "127.0.0.1"
    user: str = "tester"
    password: str = "l0cal-Only-pw"

    @property
    def url(self) -> str:
        login = f"{self.user}:{quote(self.password, safe='')}"
        return f"postgresql://{login}@{self.host}:{self.port}/{self.database}?sslmode=disable"

    def sql(self, statements: str) -> list[tuple[str, ...]]:
        """Run SQL with `psql`, and return the rows as text. NULL is the empty string."""
        psql = (postgres_programs() or Path()) / "psql"
        options = ["-XqAt", "-F\x1f", "-0", "-vON_ERROR_STOP=1", "-d", self.url]
        done = subprocess.run([psql, *options], input=statements, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return [tuple(row.split("\x1f")) for row in done.stdout.split("\0")[:-1]]

    def new_database(self) -> "Postgres":
        name = f"db_{uuid.uuid4().hex[:12]}"
        self.sql(f"CREATE DATABASE {name}")
        return dataclasses.replace(self, database=name)


@contextlib.contextmanager
def postgres_server() -> Iterator[Postgres]:
    """Start a throwaway server. It does not sync to disk."""
    programs = postgres_programs()
    if programs is None:
        raise FileNotFoundError("PostgreSQL's initdb was not found. On Debian: apt-get install postgresql")
    server = Postgres(free_port())
    owner = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    # That user may have no way into root's TMPDIR.
    with tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp" if owner else None) as folder:

        def run(program: str, *arguments: str) -> None:
            subprocess.run(
                [programs / program, "-D", "data", *arguments],
                user=owner,
                cwd=folder,
                check=True,
                stdout=subprocess.DEVNULL,
            )

        Path(folder, "password").write_text(server.password)
        if owner:
            shutil.chown(folder, owner)
        run("initdb", "-U", server.user, "--pwfile=password", "--auth=md5", "-E", "UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "-l", "log", "-o", f"-h {server.host} -p {server.port} -k '' -F -N 200", "start")
        try:
            yield server
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@contextlib.contextmanager
def delayed(port: int, round_trip: float) -> Iterator[int]:
    """A loopback port that relays to `port`, with `round_trip` seconds added to each exchange."""

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 18):
                loop.call_later(round_trip / 2, writer.write, data)
        await asyncio.sleep(round_trip)
        writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(forward(reader, upstream_writer), forward(upstream_reader, writer))

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop = runner.get_loop()
        relay = runner.run(asyncio.start_server(connect, "127.0.0.1", 0))
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        try:
            yield relay.sockets[0].getsockname()[1]
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            relay.close()
