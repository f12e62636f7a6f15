"""A partitioned run loads exactly its partition, and leaves the others alone."""

from datetime import datetime, timedelta

import pytest
import rivers as rs
from sling_site import replication, rows_written, step

from rivers_sling import SlingReplication

START = datetime(2024, 3, 1)
DAYS = rs.PartitionsDefinition.daily(start=START, end=START + timedelta(days=30))
WINDOW = "at >= '{partition_start}' and at < '{partition_end}'"
MERGED = {"mode": "incremental", "primary_key": "id"}
# A visit every 8 hours, so one at each midnight, from a day before the first partition to a day after the last.
VISITS = "create table visits (id integer, at timestamp);" + "".join(
    f"insert into visits values ({number}, '{START + timedelta(hours=8 * number)}');" for number in range(-3, 93)
)


@pytest.fixture
def site(site):
    site.change(VISITS)
    return site


def on(site, day, config, partitions=DAYS, postgres=None, **options):
    return site.run(config, postgres, assets={"partitions_def": partitions}, partition=day, **options)


def backfill(site, config, strategy, postgres=None):
    asset = step(SlingReplication(config), partitions_def=DAYS)
    repo = rs.CodeRepository(
        assets=[asset], resources={"sling": site.resource(postgres)}, default_executor=rs.Executor.in_process()
    )
    return repo.backfill(partition_keys=DAYS.get_partition_keys()[:4], strategy=strategy)


def test_the_variables_work_in_where_sql_files_objects_and_names(site, executor):
    site.change('create table "shard_2024-03-02" (id integer); insert into "shard_2024-03-02" values (3), (4), (5)')
    query = site.folder / "day.sql"
    query.write_text("\ufeff-- the day's visits\nselect * from visits where date(at) = date('{partition_start}')")
    streams = {
        "main.visits": {**MERGED, "where": WINDOW},
        "by_sql": {**MERGED, "sql": f"select * from visits where {WINDOW}"},
        "by_file": {**MERGED, "sql": f"file://{query}"},
        "by_env": {"sql": "select * from visits where date(at) = '{day}'", "object": "main.day_{partition_key}"},
        "main.shard_{partition_key}": {"object": "main.{stream_table}"},
    }
    outcome = on(site, "2024-03-02", replication(streams, env={"day": "{partition_key}"}), executor=executor)
    assert list(rows_written(outcome).values()) == [3] * 5
    for table in ("visits", "by_sql", "by_file", '"day_2024-03-02"', "shard_2024_03_02"):
        assert site.copied(f"select id from {table} order by id") == [(3,), (4,), (5,)]


@pytest.mark.parametrize("spelling", ["date(at)", "replace(at, ' ', 'T')"])
def test_a_day_holds_its_rows_however_sqlite_spells_their_time(site, spelling):
    site.change(f"create table spelled as select id, {spelling} as at from visits")
    on(site, "2024-03-02", replication({"main.spelled": {**MERGED, "where": WINDOW}}))
    assert site.copied("select id from spelled order by id") == [(3,), (4,), (5,)]


def test_an_hour_is_a_half_open_window_too(site):
    hours = rs.PartitionsDefinition.hourly(start=START, end=START + timedelta(days=1))
    config = replication({"main.visits": {"where": WINDOW, "object": "main.at_{partition_start}"}})
    assert rows_written(on(site, "2024-03-01T07:00", config, hours)) == {"main.visits": 0}
    assert rows_written(on(site, "2024-03-01T08:00", config, hours)) == {"main.visits": 1}


@pytest.mark.parametrize("source", ["LIBRARY", "PG"])
def test_each_way_to_load_a_day_leaves_the_boundary_row_to_the_next_in_any_order(site, postgres, source):
    postgres.sql(VISITS)
    schema, keys = "public" if source == "PG" else "main", {"primary_key": "id", "update_key": "at"}
    for table in ("ranged", "filtered", "watermark"):
        (postgres.sql if source == "PG" else site.change)(VISITS.replace("visits", table))
    backfilled = {"mode": "backfill", **keys}
    streams = {
        f"{schema}.visits": backfilled,
        f"{schema}.ranged": {**backfilled, "source_options": {"range": "{partition_start},{partition_end}"}},
        f"{schema}.filtered": {**backfilled, "where": "id > 0 or id <= 0 -- all"},
        f"{schema}.watermark": {"mode": "incremental", **keys, "where": WINDOW},
        "queried": {**backfilled, "sql": "select * from visits where {incremental_where_cond}"},
        "dated": {**MERGED, "sql": "select * from visits where date(at) = date('{partition_start}')"},
    }
    for day in ("2024-03-03", "2024-03-02"):
        outcome = on(site, day, replication(streams, source=source), postgres=postgres)
        assert list(rows_written(outcome).values()) == [3] * 6, outcome.failed
    for table in site.copied_tables():
        assert site.copied(f"select id from {table} order by id") == [(number,) for number in range(3, 9)]


@pytest.mark.parametrize(
    "strategy", [rs.BackfillStrategy.multi_run(), rs.BackfillStrategy.single_run()], ids=["4 runs", "1 run"]
)
@pytest.mark.slow
def test_a_backfill_of_four_days_equals_one_load_of_them(site, postgres, strategy):
    postgres.sql(VISITS)
    daily = {"mode": "backfill", "primary_key": "id", "update_key": "at", "object": "raw.daily"}
    assert backfill(site, replication({"public.visits": daily}, "PG", "PG"), strategy, postgres).failed == 0
    span = {"where": "at >= '2024-03-01' and at < '2024-03-05'", "object": "raw.span"}
    site.run(replication({"public.visits": span}, "PG", "PG"), postgres)
    rows = postgres.sql("select * from raw.span order by id")
    assert len(rows) == 12
    assert postgres.sql("select * from raw.daily order by id") == rows


def test_one_run_for_many_partitions_is_refused_when_a_stream_names_one(site):
    config = replication({"main.visits": {**MERGED, "where": "date(at) = '{partition_key}'"}})
    assert backfill(site, config, rs.BackfillStrategy.single_run()).completed == 0
    assert site.copied_tables() == set()


@pytest.mark.parametrize(
    ("stream", "own", "ends", "why"),
    [
        ("main.visits", {"where": WINDOW}, {}, "would replace"),
        ("main.visits", {"where": WINDOW, "mode": "truncate"}, {}, "would replace"),
        ("q", {"sql": f"select * from visits where {WINDOW}", "object": "main.q_{YYYY}"}, {}, "would replace"),
        (
            "file://in/{partition_key}/a.csv",
            {"object": "main.{stream_file_name}"},
            {"source": "LOCAL"},
            "would replace",
        ),
        ("main.visits", {**MERGED, "where": WINDOW, "object": "file://a.csv"}, {"target": "LOCAL"}, "would replace"),
        ("main.visits", {"mode": "incremental", "update_key": "at", "where": WINDOW}, {}, "needs a primary_key"),
        ("q", {**MERGED, "sql": "select * from visits", "where": WINDOW}, {}, "ignores `where`"),
        ("file://a.csv", {**MERGED, "where": WINDOW}, {"source": "LOCAL"}, "ignores `where`"),
        ("q", {"mode": "backfill", "update_key": "at", "sql": "select {incremental_value}"}, {}, "load all rows"),
    ],
)
def test_a_stream_that_would_harm_other_partitions_is_refused_before_sling_starts(site, stream, own, ends, why):
    outcome = on(site, "2024-03-02", replication({stream: own}, **ends))
    (error,) = outcome.failed.values()
    assert error.startswith("ValueError")
    assert why in error
    assert "Sling CLI" not in outcome.log


def test_keys_that_sling_would_fold_into_one_object_are_refused(site):
    outcome = on(site, "北", replication("main.log_{partition_key}"), rs.PartitionsDefinition.static_(["北", "南"]))
    assert "would replace" in next(iter(outcome.failed.values()))


def test_a_one_off_full_refresh_of_one_partition_is_refused(site):
    config = replication({"main.visits": {**MERGED, "where": WINDOW}})
    outcome = on(site, "2024-03-02", config, replicate={"mode": "full-refresh"})
    assert "would replace" in outcome.failed["main.visits"]


def test_a_variable_that_the_run_cannot_fill_is_named(site):
    config = replication({"main.visits": {**MERGED, "where": WINDOW}})
    assert "no partition" in site.run(config).failed["main.visits"]
    assert "not windows of time" in on(site, "a", config, rs.PartitionsDefinition.static_(["a"])).failed["main.visits"]


@pytest.mark.parametrize(("key", "found"), [("Howard's End", [(4,)]), ("x' or 'a' = 'a", [])])
def test_a_key_in_sql_stays_a_value(site, key, found):
    site.change("insert into books values (4, 'Howard''s End')")
    config = replication({"main.books": {**MERGED, "where": "title = '{partition_key}'"}})
    assert on(site, key, config, rs.PartitionsDefinition.static_([key])).success
    assert site.copied("select id from books") == found


@pytest.mark.parametrize(
    ("key", "stream", "own"),
    [
        ("1 or 1 = 1", "main.books", {**MERGED, "where": "id = {partition_key}"}),
        ("a\\", "main.books", {**MERGED, "where": "title = '{partition_key}'"}),
        ("{stream_table}", "main.books", {**MERGED, "where": "title = '{partition_key}'"}),
        ("other.books", "main.books", {"object": "{partition_key}"}),
        ("*", "main.log_{partition_key}", {}),
        ("../up", "file://in/{partition_key}/a.csv", {**MERGED, "object": "main.a"}),
    ],
)
def test_a_key_that_could_change_the_meaning_of_its_place_is_refused(site, key, stream, own):
    config = replication({stream: own}, source="LOCAL" if "file" in stream else "LIBRARY")
    (error,) = on(site, key, config, rs.PartitionsDefinition.static_([key])).failed.values()
    assert "cannot safely stand in" in error
