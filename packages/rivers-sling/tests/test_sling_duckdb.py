"""In every mode, a DuckDB table is as it was or whole."""

import pytest
from rivers.testing import memory_storage
from sling_site import BREAKS_OFF, replication, retried_with_a_report, rows_written

from rivers_sling.plan import duckdb
from rivers_sling.run.run import Run

MODES = {
    "replaced": {"mode": "full-refresh"},
    "truncated": {"mode": "truncate"},
    "appended": {"mode": "incremental", "update_key": "id"},
    "merged": {"mode": "incremental", "update_key": "id", "primary_key": "id"},
    "history": {"mode": "snapshot"},
    "ranged": {"mode": "backfill", "update_key": "id", "primary_key": "id", "source_options": {"range": "1,4000"}},
}


@pytest.mark.slow
def test_a_source_that_breaks_off_leaves_each_table_as_it_was_and_the_next_run_loads_every_row(site, postgres):
    site.in_duck("create schema raw;" + "".join(f"create table raw.{name} as select 0 id, 0 x;" for name in MODES))
    streams = {name: {**BREAKS_OFF, **own} for name, own in {**MODES, "first": MODES["appended"]}.items()}
    outcome = retried_with_a_report(site, postgres, {"a": {"sql": "select 1 as id"}, **streams}, "DUCK")
    assert (set(outcome.materialized), set(outcome.failed)) == ({"a", "report"}, set(streams))
    assert "division by zero" in outcome.failed["history"]
    assert "Retrying" in outcome.log
    assert {name for (name,) in site.in_duck("select table_name from duckdb_tables()")} == {"a", *MODES}
    assert site.in_duck(" union ".join(f"from raw.{name}" for name in MODES)) == [(0, 0)]

    mended = {name: {**own, "sql": own["sql"].replace("3000", "0")} for name, own in streams.items()}
    assert site.run(replication(mended, "DUCK", "PG"), postgres).failed == {}
    for name in streams:
        assert site.in_duck(f"select count(*), count(distinct id) from raw.{name} where id > 0") == [(4000, 4000)]


def test_a_neighbours_post_sql_does_not_let_half_a_load_in(site, postgres):
    noted = {"sql": "select 1 as id", "target_options": {"post_sql": "insert into raw.half values (-1, 7)"}}
    site.in_duck("create schema raw; create table raw.half as select 0 as id, 0 as x")
    outcome = site.run(replication({"half": {**BREAKS_OFF, **MODES["appended"]}, "a": noted}, "DUCK", "PG"), postgres)
    assert (set(outcome.materialized), set(outcome.failed)) == ({"a"}, {"half"})
    assert site.in_duck("from raw.half") == [(0, 0), (-1, 7)]


@pytest.mark.slow
def test_where_sling_must_write_the_file_itself_half_a_load_is_refused_until_a_full_refresh(site, postgres):
    storage, own = memory_storage(), {**MODES["appended"], "target_options": {"merge_strategy": "insert"}}
    broken = replication({"half": {**BREAKS_OFF, **own}}, "DUCK", "PG")
    mended = replication({"half": {"sql": BREAKS_OFF["sql"].replace("3000", "0"), **own}}, "DUCK", "PG")
    assert "division by zero" in site.run(broken, postgres, storage=storage).failed["half"]
    assert "An earlier load was cut short" in site.run(mended, postgres, storage=storage).failed["half"]
    assert site.in_duck("select count(*) from raw.half") == [(2999,)]
    for replicate, rows in (({"mode": "full-refresh"}, 4000), (None, 0)):
        assert rows_written(site.run(mended, postgres, storage=storage, replicate=replicate)) == {"half": rows}


class Killed(Exception):
    pass


@pytest.mark.slow
def test_where_sling_writes_the_file_itself_a_run_that_dies_without_a_word_leaves_no_green_half(
    site, postgres, monkeypatch
):
    site.in_duck("""create schema raw; create table raw.appended as select 0 id, 0 x;
        create table raw.whole as from raw.appended;
        create table raw.history as select *, 5::bigint as _sling_loaded_at from raw.appended;
        create table raw.refreshed as from raw.appended""")
    storage, direct = memory_storage(), {"target_options": {"merge_strategy": "insert"}}
    streams = dict.fromkeys(("appended", "whole", "refreshed"), MODES["appended"]) | {"history": MODES["history"]}
    mended = {"sql": BREAKS_OFF["sql"].replace("3000", "0")}

    def run(streams, rows):
        return site.run(replication(streams, "DUCK", "PG", rows | direct), postgres, storage=storage)

    def die(run, lanes):
        """Sling writes, and nobody reads its log. The stream `whole` has not had its turn."""
        list(run.command.replication(run.plan.replication_of([one for one in lanes[0].loads if one.name != "whole"])))
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(Run, "_follow", die)
        assert not run(streams | {"refreshed": MODES["replaced"]}, BREAKS_OFF).success
    assert site.in_duck("select count(*) from raw.appended") == [(3000,)]
    outcome = run(streams, mended)
    assert (rows_written(outcome), set(outcome.failed)) == ({"whole": 4000}, {"appended", "history", "refreshed"})
    for name, later in (("appended", """"id" > '0'"""), ("history", """"_sling_loaded_at" > '5'""")):
        assert f"Delete the rows where {later}" in outcome.failed[name]
        site.in_duck(f"delete from raw.{name} where {later}")
    again = {name: streams[name] for name in ("appended", "history")}
    assert rows_written(run(again, mended)) == {"appended": 4000, "history": 4000}


def test_a_load_that_the_table_refuses_is_rolled_back_alone(site):
    site.in_duck("""create schema raw; create table raw.books as select 1 as id, 2 as title;
        create table raw.loans (id int primary key, book int check (book < 3)); insert into raw.loans values (1, 0)""")
    streams = {
        "main.books": {"mode": "truncate"},
        "main.loans": {"mode": "incremental", "primary_key": "id"},
        "main.log_north": {"mode": "snapshot"},
    }
    outcome = site.run(replication(streams, "DUCK"))
    assert rows_written(outcome) == {"main.log_north": 1}
    assert "CHECK constraint" in outcome.failed["main.loans"]
    assert "bad data" not in outcome.failed["main.loans"]
    assert site.in_duck("from raw.books union all from raw.loans") == [(1, 2), (1, 0)]


def test_a_streams_own_sql_runs_in_the_real_file_and_in_its_transaction(site):
    site.in_duck("""create schema raw; create table audit (note text, n int);
        create table raw.books (id bigint primary key, title text);
        insert into raw.books values (1, 'old'), (9, 'x')""")
    own = {
        "pre_sql": "insert into audit select 'staged', count(*) from books_sling_duckdb_tmp",
        "post_sql": "insert into audit select '{stream_table};', count(*) from {object_name}; -- done",
    }
    streams = {
        "main.books": {"mode": "incremental", "primary_key": "id", "target_options": own},
        "main.loans": {"mode": "snapshot", "target_options": {"post_sql": "select * from nowhere"}},
    }
    outcome = site.run(replication(streams, "DUCK"))
    assert (rows_written(outcome), set(outcome.failed)) == ({"main.books": 3}, {"main.loans"})
    assert site.in_duck("from audit") == [("staged", 3), ("books;", 4)]
    assert site.in_duck("select title from raw.books order by id") == [("Emma",), ("Ulysses",), ("Kim",), ("x",)]
    assert site.in_duck("from duckdb_tables() where table_name = 'loans'") == []


def test_a_table_keeps_its_own_columns_and_gets_new_ones(site):
    site.in_duck("create schema raw; create table raw.books (id bigint, mine text default 'kept')")
    dated = {"mode": "incremental", "update_key": "id", "object": "depot.raw.loans_{YYYY}"}
    config = replication({"main.books": {"mode": "truncate"}, "main.loans": dated}, "DUCK")
    assert rows_written(site.run(config)) == {"main.books": 3, "main.loans": 2}
    assert rows_written(site.run(config)) == {"main.books": 3, "main.loans": 0}
    assert site.in_duck("select mine, title from raw.books where id = 1") == [("kept", "Emma")]


def test_rows_that_are_not_where_we_look_are_an_error_that_names_the_version(site, monkeypatch):
    site.in_duck("create schema raw; create table raw.books as select 7 as id")
    real = duckdb.for_scratch
    monkeypatch.setattr(duckdb, "for_scratch", lambda load, number, has_copy: real(load, number, has_copy=False))
    outcome = site.run(replication({"main.books": {"mode": "snapshot"}}, "DUCK"))
    assert "Cannot find the staged rows with Sling 1.4.11" in outcome.failed["main.books"]
    assert site.in_duck("from raw.books") == [(7,)]
