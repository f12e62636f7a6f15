"""rivers-sling beside the bundled integration, dagster-sling and the bare Sling command, all with one Sling binary."""

import contextlib
import functools
import json
import os
import sqlite3
import tempfile
import time
from pathlib import Path

import duckdb
import yaml
from harness import OURS, PEERS, REPEATS, measure, report, side_by_side

import rivers_integration_kit as kit
from rivers_integration_kit.testing import closed_proxy, delayed, postgres_server
from rivers_sling import SlingReplication, SlingResource
from rivers_sling.definition.connections import Endpoint
from rivers_sling.plan.loads import Load
from rivers_sling.run import binaries, source_files, source_sqlite
from rivers_sling.run.command import Command

CONTENDER = Path(__file__).with_name("sling_contender.py")
PEER_ENV = {"RIVERS_INTEGRATIONS_DISABLE": "*", "DAGSTER_DISABLE_TELEMETRY": "1"}
COLUMNS = "n as id, md5(n::text) as code, n * 0.25 as amount, timestamp '2024-01-01' + n * interval '1 s' as at"
FORMS = {"steps": "`stream_assets()`", "ours": "`assets()`"}
PEER_NAMES = {"bundled": "bundled", "dagster": "dagster-sling"}
cleanup = contextlib.ExitStack()


@functools.cache
def folder():
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory()))


@functools.cache
def databases():
    server = cleanup.enter_context(postgres_server())
    return server.new_database(), server.new_database()


def postgres_connections(port):
    return [
        {"name": name, "type": "postgres", **vars(database), "port": port, "sslmode": "disable"}
        for name, database in zip(("FROM_DB", "TO_DB"), databases(), strict=True)
    ]


def replication_file(streams, **defaults):
    config = {"source": "FROM_DB", "target": "TO_DB", "defaults": {"mode": "full-refresh", **defaults}}
    config["streams"] = {stream: {"object": f"raw.{stream.split('.')[1]}"} for stream in streams}
    path = folder() / "replication.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def run(contender, path, connections, **options):
    is_ours = contender in FORMS
    env = {"CONNECTIONS": json.dumps(connections)} | ({} if is_ours else PEER_ENV)
    kind = contender if contender in ("steps", "dagster") else "rivers"
    return measure([OURS if is_ours else PEERS, CONTENDER, kind, path], env=env, cwd=folder(), **options)


def against_peers(work, target, path, connections, check, peer_repeats):
    """A row for each of our forms. `check` reads the target back, and resets it for the next run."""

    def timed(contender):
        seconds = run(contender, path, connections).seconds
        check()
        return seconds

    ours = side_by_side({name: functools.partial(timed, name) for name in FORMS})
    peers = side_by_side({name: functools.partial(timed, name) for name in PEER_NAMES}, peer_repeats)
    compared = ", ".join(f"{PEER_NAMES[name]} {seconds:.1f} s" for name, seconds in peers.items())
    for form, seconds in ours.items():
        ratio = min(peers.values()) / seconds
        yield f"{work}, {FORMS[form]}", f"{seconds:.1f} s", compared, f"{ratio:.1f}x", f"{target}x", ratio >= target


def forty_tables(work, target, port, peer_repeats):
    source, destination = databases()
    tables = [f"t{number}" for number in range(40)]
    for table in tables:
        source.sql(f"create table if not exists {table} as select {COLUMNS} from generate_series(1, 1000) n")

    def check():
        counts = destination.sql(" union all ".join(f"select count(*) from raw.{table}" for table in tables))
        assert counts == [("1000",)] * 40
        destination.sql("; ".join(f"truncate raw.{table}" for table in tables))

    path = replication_file(f"public.{table}" for table in tables)
    return against_peers(work, target, path, postgres_connections(port), check, peer_repeats)


def latency():
    with delayed(databases()[0].port, 0.010) as port:
        yield from forty_tables("40 PostgreSQL tables of 1,000 rows, 10 ms round trip", 3, port, 1)


def local():
    yield from forty_tables("40 PostgreSQL tables with no latency", 1.8, databases()[0].port, min(REPEATS, 2))


def large():
    source, destination = databases()
    source.sql(f"create table big as select {COLUMNS} from generate_series(1, 2000000) n")
    source.sql("create table small as select * from big limit 200000")
    connections = postgres_connections(source.port)
    path = replication_file(["public.big"])
    env = {connection["name"]: json.dumps(connection) for connection in connections}

    def checked(measured):
        assert destination.sql("select count(*) from raw.big; drop table raw.big; checkpoint") == [("2000000",)]
        return measured

    times = side_by_side(
        {
            "ours": lambda: checked(run("ours", path, connections)).seconds,
            "bare": lambda: checked(measure([binaries.sling_binary(), "run", "-r", path], env=env)).seconds,
        },
        min(REPEATS, 2),
    )
    extra = times["ours"] / times["bare"] - 1
    bare = f"bare Sling {times['bare']:.1f} s"
    yield "One table of 2 million rows", f"{times['ours']:.1f} s", bare, f"{extra:+.0%}", "within 5%", extra <= 0.05
    big = checked(run("ours", path, connections, memory="own")).peak_mb
    small = run("ours", replication_file(["public.small"]), connections, memory="own").peak_mb
    compared = f"{small:.0f} MB for 200,000 rows"
    yield "Our process's memory for it", f"{big:.0f} MB", compared, f"{big / small:.2f}x", "flat", big < 1.1 * small


def twenty_tables(work, target, **defaults):
    """Except in a full refresh, the target has the first half of each table already."""
    source, file = folder() / "source.db", folder() / "target.duckdb"
    tables = [f"t{number}" for number in range(20)]
    source.unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(source)) as connection, connection:
        for table in tables:
            connection.execute(f"create table {table} (id integer, code text)")
            connection.executemany(f"insert into {table} values (?, ?)", [(n, f"code {n}") for n in range(1000)])

    def reset():
        file.unlink(missing_ok=True)
        if defaults:
            with duckdb.connect(file) as connection:
                half = "as select id, 'code ' || id as code from range(500) ids(id)"
                connection.sql(";".join(["create schema raw", *(f"create table raw.{one} {half}" for one in tables)]))

    def check():
        with duckdb.connect(file) as connection:
            counts = connection.sql(" union all ".join(f"select count(*) from raw.{table}" for table in tables))
            assert counts.fetchall() == [(1000,)] * 20
        reset()

    # The peers need these to run without a download, and without the risk of a hang.
    PEER_ENV.update(DUCKDB_PATH=binaries.duckdb_cli(), DUCKDB_USE_INSTALLED_EXTENSIONS="true", GOMAXPROCS="1")
    connections = [
        {"name": "FROM_DB", "type": "sqlite", "instance": str(source)},
        {"name": "TO_DB", "type": "duckdb", "instance": str(file), "copy_method": "csv_files"},
    ]
    path = replication_file((f"main.{table}" for table in tables), **defaults)
    reset()
    return against_peers(f"20 small tables into DuckDB, {work}", target, path, connections, check, 1)


def into_duckdb():
    yield from twenty_tables("full-refresh", 3)


def duckdb_incremental():
    yield from twenty_tables("incremental", 3, mode="incremental", primary_key=["id"], update_key="id")


def duckdb_truncate():
    yield from twenty_tables("truncate", 3, mode="truncate")


def read_files(load, source, _):
    return source_files.contents(load, source_files.files_of(load, source))


def extra_reads():
    """What the look at a source's values adds to a load into PostgreSQL, which is timed as a whole process."""
    rows = [
        (n, f"{n * 7919:032x}", n / 4, f"2024-01-{n % 28 + 1:02} 10:{n % 60:02}:{n % 59:02}") for n in range(300_000)
    ]
    names, destination = ("id", "code", "amount", "at"), databases()[1]
    (folder() / "a.csv").write_text("\n".join(",".join(map(str, row)) for row in [names, *rows]))
    (folder() / "a.jsonl").write_text("\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows))
    with contextlib.closing(sqlite3.connect(folder() / "a.db")) as connection, connection:
        connection.execute("create table a (id integer, code text, amount real, at datetime)")
        connection.executemany("insert into a values (?, ?, ?, ?)", rows)
    files, sqlite = {"type": "file"}, {"type": "sqlite", "instance": str(folder() / "a.db")}
    command, own = Command(folder(), kit.Masker(), SlingResource(), {}, {}), {"source_options": {"flatten": True}}
    sources = {
        "CSV": (f"file://{folder()}/a.csv", files, read_files, None),
        "JSON lines": (f"file://{folder()}/a.jsonl", files, read_files, None),
        "SQLite": ("main.a", sqlite, source_sqlite.columns_of, command),
    }
    for kind, (stream, properties, read, last) in sources.items():
        started = time.perf_counter()
        read(Load(stream, stream, own), Endpoint("FROM_DB", properties), last)
        extra, path = time.perf_counter() - started, folder() / "replication.yaml"
        path.write_text(
            yaml.safe_dump({"source": "FROM_DB", "target": "TO_DB", "streams": {stream: {"object": "raw.a", **own}}})
        )
        whole = run(
            "ours", path, [{"name": "FROM_DB", **properties}, postgres_connections(destination.port)[1]]
        ).seconds
        assert destination.sql("select count(*) from raw.a") == [(str(len(rows)),)]
        share, work = extra / (whole - extra), f"The check of 300,000 rows of {kind}"
        yield work, f"{extra:.2f} s", f"{whole - extra:.1f} s for the rest", f"{share:+.0%}", "within 10%", share <= 0.1


def defining():
    def define(count):
        path = replication_file(f"public.t{number}" for number in range(count))
        started = time.perf_counter()
        SlingReplication(path).assets(name="load")(lambda context, sling: None)
        return time.perf_counter() - started

    times = side_by_side({count: functools.partial(define, count) for count in (500, 5000)}, 5)
    ratio = times[5000] / times[500]
    compared = f"{times[500] * 1000:.0f} ms for 500"
    yield (
        "Defining 5,000 streams",
        f"{times[5000] * 1000:.0f} ms",
        compared,
        f"{ratio:.1f}x",
        "at most 12x",
        ratio <= 12,
    )


if __name__ == "__main__":
    with cleanup, closed_proxy() as proxy:
        os.environ.update(
            SLING_BINARY=binaries.sling_binary(),
            SLING_HOME_DIR=str(folder()),
            SLING_DISABLE_TELEMETRY="true",
            DO_NOT_TRACK="1",
            **proxy,  # for Sling's look for a newer release
        )
        report([latency, local, large, into_duckdb, duckdb_incremental, duckdb_truncate, extra_reads, defining])
