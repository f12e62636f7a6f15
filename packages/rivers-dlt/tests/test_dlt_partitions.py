"""A partition loads its window, whole, and touches nothing else."""

import sqlite3
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import dlt
import dlt_farm
import pyarrow as pa
import pytest
import rivers as rs
from dlt.sources import incremental
from dlt.sources.filesystem import filesystem
from dlt.sources.sql_database import sql_table
from dlt_farm import FIRST
from dlt_site import rows

from rivers_dlt import DltSourceAssets

MOMENTS = [FIRST + timedelta(hours=6 * number) for number in range(12)]
REGIONS = rs.PartitionsDefinition.static_(["north", "south"])


def timed(name, spell, cursor):
    @dlt.resource(name=name)
    def resource(at=cursor):
        yield [{"id": number, "at": spell(moment)} for number, moment in enumerate(MOMENTS)]

    return resource


def test_the_window_is_half_open_for_every_kind_of_cursor(site):
    india = timezone(timedelta(hours=5, minutes=30))
    late = datetime(2030, 1, 1, tzinfo=UTC)
    hinted = dlt.resource([{"id": number, "at": moment} for number, moment in enumerate(MOMENTS)], name="hinted")
    in_arrow = dlt.resource([pa.table({"id": range(12), "at": MOMENTS})], name="in_arrow")
    source = [
        timed("aware", lambda at: at, incremental("at", late, range_start="open", range_end="closed", lag=86400)),
        timed("naive", lambda at: at.replace(tzinfo=None), incremental("at", datetime(2020, 1, 1))),
        timed("untyped", lambda at: at, incremental("at")),
        timed("falling", lambda at: at, incremental("at", late, last_value_func=min)),
        timed("days", datetime.date, incremental("at", date(2020, 1, 1))),
        timed("zulu", lambda at: f"{at:%Y-%m-%dT%H:%M:%S}.000Z", incremental("at", "2020-01-01T00:00:00.000Z")),
        timed("offset", lambda at: str(at.astimezone(india)), incremental("at", "2020-01-01 00:00:00+05:30")),
        timed("day_text", datetime.isoformat, incremental("at", "2020-01-01")),
        timed("epoch", lambda at: int(at.timestamp()), incremental("at", 0, allow_external_schedulers=True)),
        hinted.apply_hints(incremental=incremental("at", FIRST)),
        in_arrow.apply_hints(incremental=incremental("at", FIRST)),
    ]

    @dlt.transformer(data_from=dlt.resource(list(enumerate(MOMENTS)), name="pairs"))
    def per_item(pair, at=incremental("at", 0, allow_external_schedulers=True)):  # noqa: B008
        yield {"id": pair[0], "at": int(pair[1].timestamp())}

    source.append(per_item)
    site.load(source, partition="2025-03-02")
    assert {each.name: site.column(each.name) for each in source} == {each.name: [4, 5, 6, 7] for each in source}


@pytest.mark.parametrize("by_hint", [False, True])
def test_a_backfill_loads_its_window_and_leaves_the_live_cursor_alone(site, by_hint):
    known = [{"id": number, "at": moment} for number, moment in enumerate(MOMENTS)]

    @dlt.resource
    def weights(at=incremental("at", MOMENTS[8])):  # noqa: B008
        yield [row for row in known if row["at"] >= at.start_value]

    if by_hint:
        weights.apply_hints(incremental=incremental("at", MOMENTS[8]))
    loader = DltSourceAssets(weights())
    site.load(loader)
    site.load(loader, partition="2025-03-01")
    known.append({"id": 12, "at": FIRST + timedelta(days=9)})
    site.load(loader)
    assert site.column("weights") == [0, 1, 2, 3, 8, 9, 10, 11, 12]


def test_a_cursor_that_the_window_cannot_bound_is_refused_and_one_bounded_by_hand_is_kept(site):
    source = [
        timed("numbered", lambda at: at, incremental("id", 0)),
        timed("odd_text", lambda at: f"{at:%d/%m/%Y}", incremental("at", "01/01/2020")),
        timed("untyped", datetime.isoformat, incremental("at")),
    ]
    outcome = site.run(source, partition="2025-03-02")
    assert outcome.materialized == {}
    for reason in ("allow_external_schedulers", "not an ISO 8601", "initial_value that looks like"):
        assert reason in outcome.failed["numbered"]
    by_hand = timed("numbered", lambda at: at, incremental("id", 2, end_value=4))
    site.load(source[0], partition="2025-03-02", source=by_hand)
    assert site.column("numbered") == [2, 3]


def test_a_partition_never_overwrites_the_others(site):
    source = [
        dlt.resource(rows(1), name="whole", write_disposition="replace"),
        dlt.resource(rows(1), name="chosen", table_name=lambda row: "chosen", write_disposition=lambda row: "replace"),
        dlt.resource(rows(1), name="history", write_disposition={"disposition": "merge", "strategy": "scd2"}),
        dlt.resource(rows(1), name="own", table_name="own_north", write_disposition="replace"),
    ]
    outcome = site.run(source, partition="north", partitions=REGIONS, options={"gate": "never"})
    assert set(outcome.materialized) == {"own"}
    assert outcome.failed["whole"].count("would wipe the other partitions") == 3
    assert [site.column(table) for table in ("whole", "chosen", "history", "own_north")] == [[], [], [], [1]]


def test_each_partition_that_is_not_of_time_has_a_cursor_of_its_own(site):
    ids = {"north": [10, 11], "south": [1, 2]}

    @dlt.resource
    def sales(region="", after=incremental("id")):  # noqa: B008
        yield rows(*ids[region])

    for region in ("north", "south", "north", "south"):
        ids[region].append(ids[region][-1] + 1)
        site.load(sales, partition=region, partitions=REGIONS, source=sales(region))
    assert site.column("sales") == [1, 2, 3, 4, 10, 11, 12, 13]


@pytest.mark.slow
def test_two_partitions_at_once_with_one_pipeline_name_both_arrive_whole(site):
    program = (
        "import sys, pathlib, dlt_farm, dlt_site; print(flush=True); input();"
        "dlt_site.Site(pathlib.Path(sys.argv[1])).load(dlt_farm.weighings, partition=sys.argv[2])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(dlt_farm.__file__).parent}
    runs = [
        subprocess.Popen([sys.executable, "-c", program, site.folder, f"2025-03-0{day}"], **pipes) for day in (1, 3)
    ]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        run.stdin.write(b"\n")
        run.stdin.flush()
    for run in runs:
        run.communicate()
    assert [run.returncode for run in runs] == [0, 0]
    assert site.column("weighings") == [0, 1, 2, 3, 8, 9, 10, 11]


def test_each_row_is_in_one_partition_however_its_time_is_spelled(site):
    spelled = [
        ("2025-03-01T23:59:59.999Z", 1),
        ("2025-03-02T00:00:00.000Z", 2),
        ("2025-03-02T00:00:00.5Z", 2),
        ("2025-03-02 12:00:00+00:00", 2),
        ("2025-03-02T03:00:00+05:30", 1),
        ("2025-03-02T22:00:00-08:00", 3),
        ("2025-03-03T00:00:00.000Z", 3),
    ]
    data = [{"id": number, "at": text} for number, (text, _) in enumerate(spelled)]

    def resource(name, items, **options):
        cursor = incremental("at", "2020-01-01T00:00:00Z", **options)
        return dlt.resource(items, name=name).apply_hints(incremental=cursor)

    source = [
        resource("dicts", data),
        resource("falling", data, last_value_func=min),
        resource("tables", [pa.Table.from_pylist(data)]),
    ]
    for day in (1, 2, 3):
        site.load(source, partition=f"2025-03-0{day}")
        expected = [number for number, (_, own) in enumerate(spelled) if own <= day]
        assert [site.column(each.name) for each in source] == [expected] * 3


def test_a_resource_that_cannot_know_its_partition_does_not_append_everything_for_each(site):
    sqlite3.connect(site.folder / "in.sqlite").executescript("CREATE TABLE jars (id int); INSERT INTO jars VALUES (1)")
    (site.folder / "in.txt").touch()

    def source():
        return [
            sql_table(f"sqlite:///{site.folder}/in.sqlite", "jars"),
            filesystem(str(site.folder), file_glob="*.txt"),
            dlt.resource(rows(1), name="keyless", write_disposition="merge"),
            dlt.resource(rows(1), name="keyed", write_disposition="merge", primary_key="id"),
            dlt.resource(rows(1), name="own", table_name="own_20250301"),
        ]

    outcome = site.run(source, partition="2025-03-01", options={"gate": "never"})
    assert set(outcome.materialized) == {"keyed", "own"}
    assert outcome.failed["jars"].count("would append all of its rows for every partition") == 3
    assert "Nothing limits keyed to the partition" in outcome.log
    assert [site.column(table) for table in ("jars", "keyless")] == [[], []]
    site.load(source, "jars", partition="2025-03-01", source=source)
    assert site.column("jars") == [1]


def test_a_resource_or_its_source_can_ask_for_the_window(site):
    def within(window):
        return [{"id": number} for number, moment in enumerate(MOMENTS) if window and window[0] <= moment < window[1]]

    @dlt.resource(parallelized=True)
    def asks():
        yield within(dlt.current.interval())

    site.load([asks, dlt.transformer(lambda page: page, name="child", data_from=asks)], partition="2025-03-02")
    site.load(lambda: dlt.resource(within(dlt.current.interval()), name="told"), partition="2025-03-02")
    assert site.column("asks") == site.column("child") == site.column("told") == [4, 5, 6, 7]
    assert dlt.current.interval() is None


@pytest.mark.parametrize(("table", "is_loaded"), [("t_20250301", True), ("t_2025", False)])
def test_a_table_is_a_partitions_own_by_the_kits_rule(site, table, is_loaded):
    outcome = site.run(dlt.resource(rows(1), name=table, write_disposition="replace"), partition="2025-03-01")
    assert (outcome.success, site.column(table)) == (is_loaded, [1] * is_loaded)
