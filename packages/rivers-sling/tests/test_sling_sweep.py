"""Stops, kills and cuts at seeded random moments lose, double and change no row. SLING_SWEEP_SEED picks other ones."""

import contextlib
import itertools
import os
import random
import shutil
import signal

import psutil
import pytest
from sling_program import family_of, kill, started
from sling_site import replication

from rivers_integration_kit.testing import still_running, wait_until

pytestmark = pytest.mark.slow

# A round's rows share one version, but for a late one. The pauses give a cut its chance.
ROWS = "select * from stock where {incremental_where_cond} and (id % 1000 > 0 or pg_sleep(0.05) is not null)"
STREAMS = {
    "replaced": {"mode": "full-refresh"},
    "truncated": {"mode": "truncate"},
    "appended": {"mode": "incremental", "update_key": "version", "sql": f"{ROWS} and id > 100"},
    "merged": {"mode": "incremental", "update_key": "version", "primary_key": "id"},
    "ranged": {"mode": "backfill", "update_key": "version", "primary_key": "id", "source_options": {"range": "0,99"}},
    "history": {"mode": "snapshot"},
}
OTHERS = "from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid() and usename = user"
OTHERS_IN_MARIADB = "from information_schema.processlist where db = database() and id <> connection_id()"


def using(disk):
    """The processes of a run, also one that began just as the others were killed."""
    return [one for one in psutil.process_iter(["environ"]) if (one.info["environ"] or {}).get("TMPDIR") == str(disk)]


@pytest.mark.parametrize("kind", ["duckdb", "postgres", "mariadb"])
def test_each_table_is_as_it_was_or_whole_and_the_next_run_makes_it_right(site, postgres, request, kind):
    chance = random.Random(f"{kind} {os.environ.get('SLING_SWEEP_SEED', 0)}")
    server = request.getfixturevalue("mariadb") if kind == "mariadb" else postgres.new_database()
    schema = server.database if kind == "mariadb" else "raw"
    connections = {"FROM": postgres.url, "TO": f"duckdb://{site.duck}" if kind == "duckdb" else server.url}
    config = replication(STREAMS, "TO", "FROM", {"sql": ROWS, "object": f"{schema}.{{stream_table}}"})
    postgres.sql("create table stock (id integer, version integer, code text)")
    disk, versions = site.folder / "disk", itertools.count(1)

    def rows_of(ask, table):
        return sorted(tuple(map(str, row)) for row in ask(f"select id, version, code from {table}"))

    def tables():
        ask = site.in_duck if kind == "duckdb" else server.sql
        there = ask(f"select table_name from information_schema.tables where table_schema = '{schema}'")
        return {name: rows_of(ask, f"{schema}.{name}") if (name,) in there else [] for name in STREAMS}

    def run(fault, lines):
        """Returns how many lines the program logged while it loaded."""
        version = next(versions)
        postgres.sql(f"""update stock set version = {version}, code = md5(code) where id <= 100;
            insert into stock select n, {version}, md5(n::text)
            from generate_series({version * 2000 - 1999}, {version * 2000}) n""")
        if kind != "mariadb":  # there, a stream without a primary key refuses them
            postgres.sql(f"insert into stock values ({100_000 + version}, {version - 1}, 'late')")
        disk.mkdir()
        with started(config, connections, shared=chance.random() < 0.5, env={"TMPDIR": str(disk)}) as program:
            log = itertools.dropwhile(lambda line: "reading from source" not in line, program.stderr)
            count = len(list(itertools.islice(log, lines)))
            if fault:
                with contextlib.suppress(psutil.TimeoutExpired):
                    program.wait(chance.uniform(0, 0.15))
            family = family_of(program)
            with contextlib.suppress(psutil.NoSuchProcess):
                if fault == "cut":
                    postgres.sql(f"select pg_terminate_backend(pid) {OTHERS}")
                elif fault == "power":
                    kill(family)
                elif fault:
                    program.send_signal(fault)
            rest = program.stderr.read()
            wait_until(lambda: not still_running(family) and not using(disk))
            assert fault or program.wait() == 0, rest[-3000:]
        if kind != "duckdb":  # a server finishes the commit of a client that is gone
            wait_until(lambda: not server.sql(f"select 1 {OTHERS if kind == 'postgres' else OTHERS_IN_MARIADB}"))
        shutil.rmtree(disk)
        return count

    before, cut_short = tables(), 0
    # On a busy machine, a fault can come after the last commit. Then more follow, at the first line.
    spare = itertools.takewhile(lambda _: not cut_short, ["power"] * 10)
    faults = itertools.chain([None], chance.sample([signal.SIGINT, signal.SIGKILL, "power", "cut"], 4), spare, [None])
    length = None
    for turn, fault in enumerate(faults):
        count = run(fault, fault and (chance.randrange(1, length - len(STREAMS)) if turn <= 4 else 1))
        length, source, after = length or count, rows_of(postgres.sql, "stock"), tables()
        whole = dict.fromkeys(STREAMS, source) | {
            "appended": [row for row in source if int(row[0]) > 100],
            "history": sorted(before["history"] + source),
        }
        for name in STREAMS:
            # MariaDB commits a DROP and a TRUNCATE at once.
            emptied = [[]] if kind == "mariadb" and name in ("replaced", "truncated") else []
            is_right = after[name] in [whole[name], *([before[name], *emptied] if fault else [])]
            assert is_right, f"{name} has {len(after[name])} of {len(whole[name])} rows after {fault!r}"
        before, cut_short = after, cut_short + (after != whole)
    assert cut_short, "no fault came in time, so this proved nothing"
