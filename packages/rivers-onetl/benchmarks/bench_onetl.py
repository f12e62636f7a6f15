"""A transfer as a rivers run, beside the same transfer in bare onETL.

Both sides run in this process and share one warm Spark, because two JVMs differ by more than the target. Ours is the
whole `materialize` call, with rivers' own bookkeeping. They take turns in the order ABBA, which cancels a drift.
"""

import contextlib
import itertools
import logging
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import rivers as rs
from etl_entities.hwm import FileListHWM
from harness import REPEATS, report
from onetl.connection import FTP, Postgres, SparkLocalFS
from onetl.db import DBReader, DBWriter
from onetl.file import FileDFWriter, FileDownloader
from onetl.file.format import Parquet
from onetl.hwm.store import YAMLHWMStore
from onetl.strategy import IncrementalStrategy
from rivers.testing import memory_storage

from rivers_integration_kit.testing import free_port, postgres_server, wait_until
from rivers_onetl import OnetlResource

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
logging.getLogger("onetl").setLevel(logging.ERROR)

ROWS, FILES = 1_000_000, 2_000
JDBC_JAR = os.environ.get("POSTGRES_JDBC_JAR", "/usr/share/java/postgresql.jar")
scratch = tempfile.TemporaryDirectory()
FOLDER = Path(scratch.name)
onetl = OnetlResource(hwm_store_url=FOLDER / "marks", master="local[2]", config={"spark.jars": JDBC_JAR})
names = (f"mark{number}" for number in itertools.count())


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def as_run(body):
    @rs.Asset
    def copy(context: rs.AssetExecutionContext):
        return body(context)

    repo = rs.CodeRepository(assets=[copy])
    repo.resolve(memory_storage())
    return repo.materialize


def incrementally(work):
    with YAMLHWMStore(path=FOLDER / "yaml"), IncrementalStrategy():
        work()


def compare(work, ours, bare, verify_and_clear, rounds, warm_ups):
    seconds = {ours: [], bare: []}
    for side in [ours, bare] * warm_ups + [ours, bare, bare, ours] * rounds * REPEATS:
        seconds[side].append(timed(side))
        verify_and_clear()
    mine, theirs = (statistics.median(seconds[side][warm_ups:]) for side in (ours, bare))
    result = f"{mine / theirs - 1:+.1%}"
    return work, f"{mine:.2f} s", f"bare onETL {theirs:.2f} s", result, "at most +5%", mine <= 1.05 * theirs


@contextlib.contextmanager
def sales():
    with postgres_server() as server:
        server.sql(f"""
            CREATE TABLE sales AS SELECT id, md5(id::text) AS item, id % 997 * 0.25::float8 AS price,
                timestamp '2030-01-01' + id * interval '1 second' AS sold FROM generate_series(1, {ROWS}) id;
            CREATE TABLE copy (LIKE sales); VACUUM ANALYZE;
        """)
        login = {name: getattr(server, name) for name in ("host", "port", "user", "password", "database")}
        yield server, Postgres(**login, spark=onetl.spark)


def reader(db):
    return DBReader(connection=db, source="public.sales", hwm=DBReader.AutoDetectHWM(name=next(names), expression="id"))


def compare_rows(work, db, writer, verify_and_clear, rounds):
    ours = as_run(lambda context: onetl.transfer(context, reader(db), writer(), strategy=IncrementalStrategy()))
    return compare(
        work,
        ours,
        lambda: incrementally(lambda: writer().run(reader(db).run())),
        verify_and_clear,
        rounds=rounds,
        warm_ups=2,
    )


def rows():
    lake, driver = FOLDER / "lake", psutil.Process()
    with sales() as (server, db):

        def clear_table():
            assert server.sql("SELECT count(*) FROM copy; TRUNCATE copy; CHECKPOINT") == [(str(ROWS),)]

        def clear_lake():
            assert onetl.spark.read.parquet(str(lake)).count() == ROWS
            shutil.rmtree(lake)

        def to_table():
            return DBWriter(connection=db, target="public.copy")

        def to_lake():
            return FileDFWriter(connection=SparkLocalFS(spark=onetl.spark), format=Parquet(), target_path=lake)

        yield compare_rows(f"{ROWS:,} new rows, PostgreSQL to PostgreSQL", db, to_table, clear_table, rounds=2)
        before = driver.memory_info().rss
        yield compare_rows(f"{ROWS:,} new rows, PostgreSQL to Parquet", db, to_lake, clear_lake, rounds=4)
        grown = (driver.memory_info().rss - before) / 1e6
        yield "Python's memory over those Parquet runs", f"{grown:+.0f} MB", "", "", "under 30 MB", grown < 30
    jvms = sum(child.name() == "java" for child in driver.children(recursive=True))
    yield "Spark starts for all those steps", jvms, "", "", 1, jvms == 1


def files():
    root, target, port = FOLDER / "ftp", FOLDER / "in", free_port()
    (root / "outbox").mkdir(parents=True)
    for number in range(FILES):
        (root / f"outbox/{number}.csv").write_bytes(os.urandom(4096))

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def download():
        ftp = FTP(host="127.0.0.1", port=port, user="anonymous", password="bench-login")
        return FileDownloader(
            connection=ftp, source_path="/outbox", local_path=target, hwm=FileListHWM(name=next(names))
        )

    def clear():
        assert len(os.listdir(target)) == FILES
        shutil.rmtree(target)

    ours = as_run(lambda context: onetl.transfer_files(context, download(), strategy=IncrementalStrategy()))
    command = [sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", str(port), "-d", root]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_up)
            yield compare(
                f"{FILES:,} new files over FTP",
                ours,
                lambda: incrementally(download().run),
                clear,
                rounds=1,
                warm_ups=1,
            )
        finally:
            server.terminate()


if __name__ == "__main__":
    # rivers logs to descriptor 1 from Rust, so the table gets a descriptor of its own and the rest goes to stderr.
    with scratch, open(os.dup(1), "w") as table, contextlib.redirect_stdout(table):
        os.dup2(2, 1)
        report([rows, files])
