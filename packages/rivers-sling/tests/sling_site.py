"""A small library's database, and ways to replicate it."""

import contextlib
import json
import sqlite3

import duckdb
import rivers as rs

from rivers_integration_kit.testing import materialize
from rivers_sling import SlingConnection, SlingReplication, SlingResource

TABLES = """
create table books (id integer, title text);
insert into books values (1, 'Emma'), (2, 'Ulysses'), (3, 'Kim');
create table loans (id integer, book integer);
insert into loans values (1, 1), (2, 3);
create table log_north (id integer);
insert into log_north values (1);
create table log_south (id integer);
insert into log_south values (1), (2);
"""
# Its columns are known at once, so only the load itself waits.
SLOW = {"sql": "select n from generate_series(1, 2) n where n = 1 or pg_sleep(600) is null"}
BREAKS_OFF = {"sql": "select id, 1 / (3000 - id) as x from generate_series(1, 4000) id where {incremental_where_cond}"}


class Site:
    """The source LIBRARY (SQLite), and the targets COPY (SQLite) and DUCK (DuckDB), in one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.library, self.copy, self.duck = folder / "library.db", folder / "copy.db", folder / "depot.duckdb"
        self.change(TABLES)

    def change(self, script):
        with contextlib.closing(sqlite3.connect(self.library)) as connection:
            connection.executescript(f"pragma synchronous = off; {script}")

    def copied(self, query):
        with contextlib.closing(sqlite3.connect(self.copy)) as connection:
            return connection.execute(query).fetchall()

    def copied_tables(self):
        return {name for (name,) in self.copied("select name from sqlite_master where type = 'table'")}

    def in_duck(self, query):
        with duckdb.connect(self.duck) as connection:
            return connection.execute(query).fetchall()

    def resource(self, postgres=None, *more, **options):
        connections = [
            SlingConnection(name="LIBRARY", type="sqlite", instance=self.library),
            SlingConnection(name="COPY", type="sqlite", instance=self.copy),
            SlingConnection(name="DUCK", type="duckdb", instance=self.duck),
            *([SlingConnection(name="PG", url=postgres.url)] if postgres else []),
        ]
        return SlingResource(connections=[*connections, *more], **{"timeout": 120, **options})

    def run(self, config, /, postgres=None, *, assets=None, replicate=None, resource=None, **options):
        replication = config if isinstance(config, SlingReplication) else SlingReplication(config)
        asset = step(replication, replicate, **(assets or {}))
        return materialize([asset], {"sling": resource or self.resource(postgres)}, **options)


def replication(streams, target="COPY", source="LIBRARY", defaults=None, **more):
    """`streams` is a dict, or names with spaces between them."""
    streams = dict.fromkeys(streams.split()) if isinstance(streams, str) else streams
    # Without bulk loads, a SQLite target needs no sqlite3 program.
    into_sqlite = {"object": "main.{stream_table}", "target_options": {"use_bulk": False}}
    base = into_sqlite if target == "COPY" else {"object": "raw.{stream_table}"}
    return {"source": source, "target": target, "defaults": base | (defaults or {}), "streams": streams, **more}


def step(replication, replicate=None, name="load", **options):
    def body(context, sling):
        yield from sling.replicate(context, replication, **(replicate or {}))

    return replication.assets(name=name, **options)(body)


def retried_with_a_report(site, postgres, streams, target):
    """The outcome of a step that may be retried once, and of an asset that depends on it."""
    defined = SlingReplication(replication(streams, target, "PG"), lambda stream: stream.output_def(name=stream.name))
    report = rs.Asset(name="report", deps=list(map(rs.AssetDef.dep, streams)))(lambda: rs.Materialization())
    load = step(defined, retry=rs.RetryPolicy(max_retries=1))
    return materialize([load, report], {"sling": site.resource(postgres)})


def under_a_limit(run, finishing):
    """The outcome of `run(seconds)` and those seconds. A busy machine gets more, until the limit spares `finishing`."""
    for seconds in (2, 8, 40):
        outcome = run(seconds)
        if finishing <= outcome.materialized.keys():
            break
    return outcome, seconds


def processes(outcome):
    return outcome.log.count("Sling CLI |")


def value(metadata, key):
    """rivers stores a metadata value as JSON, under the name of its kind."""
    ((kind, stored),) = json.loads(metadata[key]).items()
    return json.loads(stored["value"]) if kind == "Json" else stored["value"]


def rows_written(outcome):
    return {name: value(metadata, "sling/rows_written") for name, metadata in outcome.materialized.items()}
