"""Retries, locks and stops, with real processes and real signals."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import rivers as rs
import sling_long_step
from sling_long_step import SLOW
from sling_site import replication, rows_written, step

from rivers_integration_kit.testing import materialize, still_running, wait_until
from rivers_sling import SlingError, SlingReplication


def sleeping(postgres):
    query = "select 1 from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'"
    return postgres.sql(query)


def slings_under(process):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.cmdline()[1:3] == ["run", "-r"]:
                found.append(child)
    return found


@contextlib.contextmanager
def long_step(postgres, executor):
    """Yields the program and its Sling process, once the query runs."""
    kind = "parallel" if isinstance(executor, rs.Executor.Parallel) else "in_process"
    program = psutil.Popen([sys.executable, sling_long_step.__file__, postgres.url, kind], stderr=subprocess.DEVNULL)
    family = [program]
    try:
        wait_until(lambda: sleeping(postgres))
        family += program.children(recursive=True)
        yield program, slings_under(program)[0]
    finally:
        for member in still_running(family):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        program.wait()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda sent: sent.name)
def test_a_signal_to_the_steps_process_ends_sling_and_its_query_and_frees_its_lock(site, postgres, executor, sent):
    with long_step(postgres, executor) as (_, sling):
        private = Path(sling.cmdline()[3]).parent
        assert postgres.password not in " ".join(sling.cmdline())
        sling.parent().send_signal(sent)
        wait_until(lambda: not still_running([sling]), 8)
        wait_until(lambda: not sleeping(postgres) and not private.exists(), 8)
        after = site.run(replication({"main.books": {"object": "raw.slow"}}, "PG"), postgres)
    assert rows_written(after) == {"raw.slow": 3}


@pytest.mark.parametrize("how", ["break", "cancel"])
def test_leaving_the_iteration_stops_sling_without_waiting_out_the_grace_period(site, postgres, executor, how):
    defined = SlingReplication(replication({"quick": {"sql": "select 1 as n"}, "slow": SLOW}, "PG", "PG"))

    def report(context, began):
        assert not slings_under(psutil.Process())
        context.log.info(f"stopped within the grace period: {time.monotonic() - began < 5}")

    def with_break(context, sling):
        for result in sling.replicate(context, defined):
            yield result
            wait_until(lambda: sleeping(postgres))
            began = time.monotonic()
            break
        report(context, began)

    async def with_cancel(context, sling):
        results = []

        async def collect():
            async for result in sling.replicate(context, defined):
                results.append(result)

        task = asyncio.create_task(collect())
        await asyncio.to_thread(wait_until, lambda: results and sleeping(postgres))
        began = time.monotonic()
        task.cancel()
        await asyncio.wait([task])
        report(context, began)
        yield results[0]

    asset = defined.assets(name="load")(with_break if how == "break" else with_cancel)
    outcome = materialize([asset], {"sling": site.resource(postgres)}, executor=executor)
    assert "stopped within the grace period: True" in outcome.log
    assert set(outcome.materialized) == {"quick"}
    wait_until(lambda: not sleeping(postgres), 8)


@pytest.mark.parametrize("limit", ["timeout", "idle_timeout"])
def test_a_limit_ends_a_hung_sling_and_keeps_what_was_written(site, postgres, executor, limit):
    config = replication({"quick": {"sql": "select 1 as n"}, "slow": SLOW}, "PG", "PG")
    outcome = site.run(config, resource=site.resource(postgres, **{limit: 4}), executor=executor)
    assert set(outcome.materialized) == {"quick"}
    assert f"its {limit} of 4 s" in outcome.failed["slow"]
    assert "running stream slow" in outcome.failed["slow"]
    wait_until(lambda: not sleeping(postgres), 8)


def test_tables_that_were_ready_for_duckdb_arrive_although_another_timed_out(site, postgres):
    config = replication({"quick": {"sql": "select 1 as n"}, "slow": SLOW}, "DUCK", "PG")
    outcome = site.run(config, resource=site.resource(postgres, idle_timeout=4))
    assert (set(outcome.materialized), set(outcome.failed)) == ({"quick"}, {"slow"})
    assert site.in_duck("from raw.quick") == [(1,)]


def test_a_huge_error_gives_a_bounded_message(site, postgres, executor):
    config = replication(
        {"loud": {"sql": "select repeat('é', 3000000 + n)::int from generate_series(1, 2) n"}}, "PG", "PG"
    )
    error = site.run(config, postgres, executor=executor).failed["loud"]
    assert "invalid input syntax" in error
    assert len(error) < 30_000


@pytest.mark.parametrize(("retry_on", "attempts"), [([SlingError], 3), ([KeyError], 1)])
def test_a_retry_keeps_to_its_policy_and_does_not_append_twice(site, executor, retry_on, attempts):
    defined = SlingReplication(replication("main.books main.late", defaults={"mode": "snapshot"}))
    policy = rs.RetryPolicy(max_retries=2, backoff=rs.Backoff.exponential(0.2, factor=2), retry_on=retry_on)
    journal = site.folder / "attempts"

    @defined.assets(retry=policy)
    def load(context, sling):
        try:
            yield from sling.replicate(context, defined)
        finally:
            with journal.open("a") as file:
                print(time.time(), file=file)
            if len(journal.read_text().split()) == 2:
                site.change("create table late (id integer); insert into late values (1)")

    outcome = materialize([load], {"sling": site.resource()}, executor=executor)
    ends = [float(end) for end in journal.read_text().split()]
    assert (len(ends), outcome.success) == (attempts, attempts == 3)
    assert all(later - earlier >= delay for earlier, later, delay in zip(ends, ends[1:], (0.2, 0.4), strict=False))
    assert site.copied("select count(*) from books") == [(3,)]


def test_steps_that_write_one_duckdb_file_take_turns(site):
    steps = SlingReplication(
        replication("main.books main.loans", "DUCK", defaults={"mode": "truncate"})
    ).stream_assets()
    both = step(SlingReplication(replication("main.log_north main.log_south", "DUCK")))
    outcome = materialize([*steps, both], {"sling": site.resource()}, executor=rs.Executor.parallel(4))
    assert outcome.failed == {}
    assert f"Waiting for {site.duck}" in outcome.log
    assert site.in_duck("select count(*) from duckdb_tables()") == [(4,)]


def test_sling_waits_for_a_program_that_has_the_duckdb_file_open(site, executor):
    program = "import duckdb, sys, time; c = duckdb.connect(sys.argv[1]); print(flush=True); time.sleep(3)"
    with subprocess.Popen([sys.executable, "-c", program, site.duck], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        outcome = site.run(replication("main.books", "DUCK"), executor=executor)
    assert rows_written(outcome) == {"main.books": 3}


def test_two_partitions_that_load_one_table_at_once_both_arrive_whole(site, postgres, executor):
    # Each query dawdles after Sling has made its staging table, so without the lock the two would share it.
    rows = """select '{partition_key}' || n as id, n from generate_series(1, 3000) n
        where n != 2500 or pg_sleep(1) is not null"""
    defined = SlingReplication(
        replication({"parts": {"sql": rows, "mode": "incremental", "primary_key": "id"}}, "PG", "PG")
    )
    assets = {"partitions_def": rs.PartitionsDefinition.static_(["a", "b"])}
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(
            pool.map(lambda key: site.run(defined, postgres, assets=assets, partition=key, executor=executor), "ab")
        )
    assert [rows_written(outcome) for outcome in outcomes] == [{"parts": 3000}] * 2, outcomes[0].failed
    assert postgres.sql("select left(id, 1), count(*) from raw.parts group by 1 order by 1") == [
        ("a", "3000"),
        ("b", "3000"),
    ]
