"""Streams are spread over processes where that is safe, with the results of one process."""

import pytest
import rivers as rs
from sling_site import processes, replication, rows_written

from rivers_sling import SlingConnection


def test_several_processes_give_the_results_and_errors_of_one(site, postgres):
    config = replication("main.books main.absent main.loans main.log_*", "PG")
    spread = site.run(config, postgres)
    assert postgres.sql("select (select count(*) from raw.books), (select count(*) from raw.log_south)") == [("3", "2")]
    alone = site.run(config, resource=site.resource(postgres, max_processes=1))
    assert processes(spread) >= 4  # more, if one lost the race to create the schema
    assert processes(alone) == 1
    assert rows_written(spread) == rows_written(alone) == {"main.books": 3, "main.loans": 2, "main.log__": 3}
    assert spread.failed == alone.failed


def test_max_processes_bounds_them(site, postgres):
    postgres.sql("create schema raw")
    assert processes(site.run(replication("main.*", "PG"), resource=site.resource(postgres, max_processes=3))) == 3


@pytest.mark.slow
def test_processes_that_race_to_create_the_schema_all_succeed(site, postgres):
    # The trigger holds the first CREATE SCHEMA open, until another process waits behind it.
    postgres.sql("""
        create sequence calls;
        create function dawdle() returns event_trigger language plpgsql as 'begin
            if nextval(''calls'') > 1 then return; end if;
            while not exists (select from pg_locks where not granted and locktype = ''transactionid'') loop
                perform pg_sleep(0.02);
            end loop; end';
        create event trigger dawdle on ddl_command_end when tag in ('CREATE SCHEMA') execute function dawdle();
    """)
    outcome = site.run(replication("main.*", "PG", defaults={"mode": "snapshot"}), postgres)
    assert rows_written(outcome) == {"main._": 8}, outcome.failed
    assert "pg_namespace_nspname_index" in outcome.log
    assert postgres.sql("select count(*) from raw.books") == [("3",)]


def test_a_retry_of_several_processes_runs_only_what_failed(site, postgres):
    postgres.sql("create sequence tries")
    flaky = {"sql": "select 1 / (nextval('tries') / 3) as id"}
    streams = {"steady": {"sql": "select 1 as id"}, "flaky": flaky}
    config = replication(streams, "PG", "OTHER", {"mode": "snapshot"})
    target = postgres.new_database()
    resource = site.resource(target, SlingConnection(name="OTHER", url=postgres.url))
    outcome = site.run(config, resource=resource, assets={"retry": rs.RetryPolicy(max_retries=3)})
    assert outcome.failed == {}
    assert "division by zero" in outcome.log
    assert target.sql("select (select count(*) from raw.steady), (select count(*) from raw.flaky)") == [("1", "1")]


@pytest.mark.parametrize(
    ("own", "shared", "why"),
    [
        ({"target_options": {"pre_sql": "select 1"}}, {}, "pre_sql"),
        ({"target_options": {"post_sql": "select 1"}}, {}, "post_sql"),
        ({"hooks": {"post": [{"type": "log", "message": "done"}]}}, {}, "hooks"),
        ({}, {"hooks": {"end": [{"type": "log", "message": "done"}]}}, "hooks"),
        ({}, {"env": {"SLING_STATE": "PG/raw.state"}}, "SLING_STATE"),
        ({}, {"defaults": {"object": "raw.both", "mode": "snapshot"}}, "several streams write raw.both"),
        ({}, {"defaults": {"target_options": {"table_tmp": "raw.work"}}}, "several streams write raw.work"),
        ({}, {"target": "COPY"}, "the target is sqlite"),
    ],
)
@pytest.mark.slow
def test_streams_whose_order_matters_stay_in_one_process(site, postgres, own, shared, why):
    outcome = site.run(
        replication({"main.log_north": None, "main.log_south": own}, **{"target": "PG", **shared}), postgres
    )
    assert processes(outcome) == 1
    assert why in next(line for line in outcome.log.splitlines() if "one after another" in line)


def test_a_stream_can_read_what_an_earlier_one_wrote(site, postgres):
    postgres.sql("create table seeds as select 1 as id")
    outcome = site.run(replication({"public.seeds": None, "raw.seeds": {"object": "raw.again"}}, "PG", "PG"), postgres)
    assert rows_written(outcome) == {"public.seeds": 1, "raw.again": 1}


@pytest.mark.slow
def test_duckdb_ends_up_the_same_with_several_processes_as_with_one(site, postgres):
    postgres.sql("""
        create table "Odd One" as select 1.50::numeric(9, 2) as price, now() as at, 'é''"' as "A b", null::int as none,
            gen_random_uuid() as id, '{"a": 1}'::jsonb as doc, true as flag, current_date as day;
        create table nothing (id integer);
        create table kept as select 1 as id;
    """)
    streams = {
        'public."Odd One"': {"object": '"Far Side".Odd'},
        "public.nothing": None,
        "public.kept": {"mode": "snapshot"},
    }

    def load(**options):
        site.duck.unlink(missing_ok=True)
        site.in_duck("create schema raw; create table raw.nothing as select 1 as old; create table raw.mine (id int)")
        outcome = site.run(replication(streams, "DUCK", "PG"), resource=site.resource(postgres, **options))
        tables = site.in_duck("select sql, estimated_size from duckdb_tables() order by all")
        return processes(outcome), rows_written(outcome), tables, site.in_duck('select t::text from "Far Side".Odd t')

    (many, *spread), (one, *alone) = load(), load(max_processes=1)
    assert (many, one) == (3, 1)
    assert spread == alone
    assert len(spread[0]) == 3


def test_a_duckdb_table_that_cannot_be_replaced_fails_alone(site):
    site.in_duck("create schema raw; create view raw.loans as select 1 as id; create table raw.absent as select 7")
    outcome = site.run(replication("main.books main.loans main.absent main.log_north", "DUCK"))
    assert rows_written(outcome) == {"main.books": 3, "main.log_north": 1}
    assert set(outcome.failed) == {"main.loans", "main.absent"}
    assert "View" in outcome.failed["main.loans"]
    assert site.in_duck("select (select count(*) from raw.log_north), (from raw.absent)") == [(1, 7)]


def test_nothing_is_recorded_when_the_duckdb_file_cannot_be_written(site):
    site.duck.write_text("not a database")
    outcome = site.run(replication("main.books main.loans", "DUCK"))
    assert (outcome.materialized, set(outcome.failed)) == ({}, {"main.books", "main.loans"})
    assert "not a valid DuckDB database" in outcome.failed["main.books"]


def test_an_object_that_would_hang_sling_is_refused(site):
    outcome = site.run(replication({"main.books": {"object": 'raw."it\'s"'}}, "DUCK"))
    assert "apostrophe" in outcome.failed["raw.its"]
