"""Retries, locks and stops, with real processes and real signals."""

import asyncio
import contextlib
import functools
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import duckdb
import psutil
import pytest
import rivers as rs
from sling_program import family_of, kill, started
from sling_site import SLOW, replication, rows_written, under_a_limit

import rivers_integration_kit as kit
from rivers_integration_kit.testing import materialize, still_running, wait_until
from rivers_sling import SlingError, SlingReplication

pytestmark = pytest.mark.slow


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
    config, parallel = replication({"slow": SLOW}, "PG", "PG"), isinstance(executor, rs.Executor.Parallel)
    with started(config, {"PG": postgres.url}, parallel=parallel) as program:
        wait_until(lambda: sleeping(postgres))
        family = family_of(program)
        try:
            yield program, slings_under(program)[0]
        finally:
            kill(family)


def until_logged(program, text):
    assert any(text in line for line in program.stderr), f"the program ended without logging {text}"


@pytest.mark.parametrize(
    ("sent", "executor"),
    [
        (signal.SIGKILL, "in_process"),
        pytest.param(signal.SIGINT, "in_process", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "parallel", marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, "parallel", marks=pytest.mark.slow),
    ],
    indirect=["executor"],
)
def test_a_signal_to_the_steps_process_ends_sling_and_its_query_and_frees_its_lock(site, postgres, executor, sent):
    with long_step(postgres, executor) as (_, sling):
        private = Path(sling.cmdline()[3]).parent
        assert postgres.password not in " ".join(sling.cmdline())
        sling.parent().send_signal(sent)
        wait_until(lambda: not still_running([sling]))
        wait_until(lambda: not sleeping(postgres) and not private.exists())
        after = site.run(replication({"main.books": {"object": "raw.slow"}}, "PG"), postgres)
    assert rows_written(after) == {"raw.slow": 3}


@pytest.mark.parametrize("moment", ["insert", "commit"])
def test_a_run_that_waits_for_a_killed_one_starts_only_when_its_write_is_over(postgres, moment):
    # The trigger stands for a large write. The first one lasts until `go` is called.
    trigger = "trigger slow after insert on raw.orders"
    postgres.sql(f"""
        create table orders as select generate_series(1, 1000) as id; create sequence go;
        create schema raw; create table raw.orders as select 1 as id; create sequence calls;
        create function slow() returns trigger language plpgsql as $$ begin
            if nextval('calls') > 1 then return null; end if;
            while not (select is_called from go) loop perform pg_sleep(0.02); end loop;
            return null;
        end $$;
        create {trigger if moment == "insert" else f"constraint {trigger} initially deferred for each row"}
            execute function slow()""")
    config = replication({"public.orders": {"mode": "incremental", "update_key": "id"}}, "PG", "PG")
    with started(config, {"PG": postgres.url}) as first:
        wait_until(lambda: sleeping(postgres))
        with started(config, {"PG": postgres.url}) as second:
            until_logged(second, "another step is writing it")
            if moment == "insert":
                first.kill()  # its guard has Sling cancel the insert
            else:
                kill(family_of(first))
                until_logged(second, "an earlier load is still committing")
                postgres.sql("select nextval('go')")
            second.communicate(timeout=60)
    assert second.returncode == 0
    assert postgres.sql("select count(*), count(distinct id) from raw.orders") == [("1000", "1000")]


@pytest.mark.parametrize("how", ["stop", "power"])
def test_a_duckdb_table_is_as_it_was_after_a_stop_in_the_middle_of_its_transaction(site, how):
    site.in_duck("create schema raw; create table raw.books as select 7 as id")
    begun = site.folder / "begun.csv"
    endless = f"copy (select 1) to '{begun}'; select max(hash(range)) from range(1000000000000)"
    config = replication({"main.books": {"mode": "truncate", "target_options": {"post_sql": endless}}}, "DUCK")
    with started(config, {"LIBRARY": f"sqlite://{site.library}", "DUCK": f"duckdb://{site.duck}"}) as program:
        wait_until(begun.exists)
        family = family_of(program)
        program.send_signal(signal.SIGINT) if how == "stop" else kill(family)
        wait_until(lambda: not still_running(family))
    assert site.in_duck("from raw.books") == [(7,)]


def long_grace():
    """Even a busy machine ends Sling well within it."""
    return mock.patch.object(kit, "Process", functools.partial(kit.Process, grace=100))


@pytest.mark.parametrize("how", ["break", "cancel"])
def test_leaving_the_iteration_stops_sling_without_waiting_out_the_grace_period(site, postgres, executor, how):
    defined = SlingReplication(replication({"quick": {"sql": "select 1 as n"}, "slow": SLOW}, "PG", "PG"))

    def report(context, began):
        assert not slings_under(psutil.Process())
        context.log.info(f"stopped within the grace period: {time.monotonic() - began < 60}")

    def with_break(context, sling):
        with long_grace():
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

        with long_grace():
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
    wait_until(lambda: not sleeping(postgres))


@pytest.mark.parametrize(
    ("limit", "executor"), [("timeout", "in_process"), ("idle_timeout", "parallel")], indirect=["executor"]
)
def test_a_limit_ends_a_hung_sling_and_keeps_what_was_written(site, postgres, executor, limit):
    config = replication({"quick": {"sql": "select 1 as n"}, "slow": SLOW}, "PG", "PG")
    outcome, seconds = under_a_limit(
        lambda seconds: site.run(config, resource=site.resource(postgres, **{limit: seconds}), executor=executor),
        {"quick"},
    )
    assert set(outcome.materialized) == {"quick"}
    assert f"its {limit} of {seconds} s" in outcome.failed["slow"]
    assert "execution succeeded" in outcome.failed["slow"]  # the end of Sling's log
    wait_until(lambda: not sleeping(postgres))


def test_tables_that_were_ready_for_duckdb_arrive_although_another_timed_out(site, postgres):
    config = replication({"quick": {"sql": "select 1 as n"}, "slow": SLOW}, "DUCK", "PG")
    outcome, _ = under_a_limit(
        lambda seconds: site.run(config, resource=site.resource(postgres, idle_timeout=seconds)), {"quick"}
    )
    assert (set(outcome.materialized), set(outcome.failed)) == ({"quick"}, {"slow"})
    assert site.in_duck("from raw.quick") == [(1,)]


def test_a_huge_error_gives_a_bounded_message(site, postgres):
    config = replication(
        {"loud": {"sql": "select repeat('é', 3000000 + n)::int from generate_series(1, 2) n"}}, "PG", "PG"
    )
    error = site.run(config, postgres).failed["loud"]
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


def test_two_steps_that_write_one_duckdb_file_both_wait_for_a_program_that_has_it_open(site):
    site.in_duck("create schema raw")
    connections = {"LIBRARY": f"sqlite://{site.library}", "DUCK": f"duckdb://{site.duck}"}
    with contextlib.ExitStack() as stack:
        with duckdb.connect(site.duck):
            configs = [replication(name, "DUCK", defaults={"mode": "truncate"}) for name in ("books", "loans")]
            programs = [stack.enter_context(started(config, connections)) for config in configs]
            for program in programs:
                until_logged(program, f"Waiting for {site.duck}")
        assert [(program.communicate(), program.returncode)[1] for program in programs] == [0, 0]
    assert site.in_duck("select (select count(*) from raw.books), (select count(*) from raw.loans)") == [(3, 2)]


def test_two_partitions_that_load_one_table_take_turns_and_both_arrive_whole(site, postgres, caplog):
    # The first query stays open, with its staging table made, until the second run has said that it waits.
    postgres.sql("""create table go (); create function held() returns bool language plpgsql as
        'begin while not exists (select from go) loop perform pg_sleep(0.02); end loop; return true; end'""")
    rows = "select '{partition_key}' || n as id, n from generate_series(1, 3000) n where n != 2500 or held()"
    config = replication({"parts": {"sql": rows, "mode": "incremental", "primary_key": "id"}}, "PG", "PG")
    assets = {"partitions_def": rs.PartitionsDefinition.static_(["a", "b"])}
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(site.run, config, postgres, assets=assets, partition=key) for key in "ab"]
        try:
            wait_until(lambda: "raw.parts: another step is writing it" in caplog.text)
        finally:
            postgres.sql("insert into go default values")
    assert [rows_written(run.result()) for run in runs] == [{"parts": 3000}] * 2
    counts = postgres.sql("select left(id, 1), count(*) from raw.parts group by 1 order by 1")
    assert counts == [("a", "3000"), ("b", "3000")]
