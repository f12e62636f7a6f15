"""Rows that no cursor guards are appended once, and taking a load back harms no older row."""

import re
import shutil

import dlt
import pyarrow as pa
import pytest
import rivers as rs
from dlt.load import Load
from dlt.sources import incremental
from dlt_site import Site, SQLiteSite, killed_before, rows

from rivers_dlt.results.verdicts import Verdicts
from rivers_integration_kit import multi_asset
from rivers_integration_kit.testing import materialize

DAY = "2025-03-01"


@pytest.fixture
def sqlite(tmp_path):
    return SQLiteSite.at(tmp_path)


def visits(*ids, as_arrow=False):
    @dlt.resource(name="visits")
    def read():
        dlt.current.interval()
        yield pa.table({"id": ids}) if as_arrow else rows(*ids, pages=[1])

    return read


def statement_in(failure):
    return re.search(r"DELETE FROM \S+ WHERE \S+ = '[^']+'", failure)[0]


@pytest.mark.parametrize("kind", ["site", "sqlite"])
def test_a_partition_that_was_killed_before_its_record_is_recorded_and_not_appended_again(request, kind):
    site = request.getfixturevalue(kind)
    with killed_before(Verdicts, "arrived"):
        site.run(visits(1, 2), partition=DAY)
    site.lose_folder()
    assert site.load(visits(1, 2), partition=DAY)["visits"]["table/rows_written"] == 0
    site.load(visits(1, 2), partition="2025-03-02")
    assert (site.column("visits"), site.column("visits__pages", "value")) == ([1, 1, 2, 2], [1] * 4)


@pytest.mark.slow
@pytest.mark.parametrize(("cure", "expected"), [("replace", [1, 2]), ("add", [1, 1, 2]), ("drop", [1])])
def test_a_partition_that_gives_other_rows_is_refused_with_each_way_out(site, cure, expected):
    load_id = site.load(visits(1), partition=DAY)["visits"]["dlt/load_id"]
    for _ in range(2):
        failure = site.run(visits(1, 2), partition=DAY).failed["visits"]
        assert f"1 for {DAY} (load id {load_id})" in failure
    assert site.column("visits") == [1]
    if cure == "drop":
        shutil.rmtree(re.search(r"this reading, delete (\S+)\. ", failure)[1])
    else:
        site.sql(statement_in(failure) if cure == "add" else f"DELETE FROM raw.visits WHERE _dlt_load_id = '{load_id}'")
    site.load(visits(1), partition=DAY)
    assert site.column("visits") == expected


@pytest.mark.slow
@pytest.mark.parametrize("as_arrow", [False, True], ids=["dicts", "arrow"])
def test_a_partition_whose_rows_are_gone_is_loaded_again_and_one_with_a_part_is_refused(site, as_arrow):
    site.load(visits(1, 2, as_arrow=as_arrow), partition=DAY)
    site.sql("DELETE FROM raw.visits")
    site.load(visits(1, 2, as_arrow=as_arrow), partition=DAY)
    site.sql("DELETE FROM raw.visits WHERE id = 1")
    assert "whether all are still there" in site.run(visits(1, 2, as_arrow=as_arrow), partition=DAY).failed["visits"]
    assert site.column("visits") == [2]


@pytest.mark.slow
def test_arrow_rows_with_a_load_id_are_known_again_in_a_partition_that_is_not_of_time(site, monkeypatch):
    monkeypatch.setenv("NORMALIZE__PARQUET_NORMALIZER__ADD_DLT_LOAD_ID", "true")
    regions, source = rs.PartitionsDefinition.static_(["north", "south"]), visits(1, as_arrow=True)
    for region in ("north", "south", "north"):
        site.load(source, partition=region, partitions=regions, source=source)
    assert site.column("visits") == [1, 1]


@pytest.mark.parametrize(("second", "expected"), [(1, [1]), (2, [1, 2])], ids=["the same rows", "other rows"])
def test_a_reading_without_a_cursor_is_not_added_to_a_waiting_one_with_the_same_rows(site, second, expected):
    with killed_before(Load, "complete_package"):
        site.run(visits(1))
    assert site.load(visits(second))["visits"]["table/rows_written"] == len(expected)
    assert site.column("visits") == expected


def gate_is_open(name, storage):
    def body(context):
        yield rs.Materialization(output_name="report")

    report = multi_asset(body, [rs.AssetDef("report", deps=[rs.AssetDef.dep(name)])])
    upstream = rs.Asset(name=name)(lambda: rs.Materialization())
    return materialize([upstream, report], selection=["report"], storage=storage).success


def test_an_append_in_several_parts_closes_the_gate_from_its_kill_until_it_is_loaded(site):
    storage = rs.Storage.memory()
    with killed_before(Load, "complete_package"):
        site.run(orders(1), storage=storage)
    assert not gate_is_open("orders", storage)
    site.load(orders(1), storage=storage)
    assert gate_is_open("orders", storage)


def test_a_table_that_is_found_half_appended_closes_the_gate(site):
    storage = rs.Storage.memory()
    with killed_before(Load, "complete_package"):
        site.run(visits(1, 2, as_arrow=True))
    site.sql("DELETE FROM raw.visits WHERE id = 2")
    assert "broke off" in site.run(visits(1, 2, as_arrow=True), storage=storage).failed["visits"]
    assert not gate_is_open("visits", storage)


def orders(*ids):
    source = dlt.resource(rows(*ids, lines=[{"parts": [1]}]), name="orders")
    return source.apply_hints(incremental=incremental("id"))


@pytest.mark.parametrize("cure", ["keep the folder", pytest.param("delete", marks=pytest.mark.slow), "refresh"])
def test_another_sql_destination_finishes_a_broken_append_or_refuses(sqlite, cure):
    sqlite.load(orders(1))
    with killed_before(Load, "complete_package"):
        sqlite.run(orders(1, 2))
    if cure != "keep the folder":
        sqlite.lose_folder()
        failure = sqlite.run(orders(1, 2, 3)).failed["orders"]
        assert sqlite.column("orders") == [1, 2]
    if cure == "delete":
        sqlite.sql(f"DELETE FROM raw.orders WHERE _dlt_load_id = '{re.search('The load ([0-9.]+)', failure)[1]}'")
        sqlite.sql(statement_in(failure))
    elif cure == "refresh":
        sqlite.load(orders(1, 2), refresh="drop_data")
    sqlite.load(orders(1, 2, 3))
    assert (sqlite.column("orders"), sqlite.column("_dlt_rivers_notes", "batch")) == ([1, 2, 3], [])
    assert set(sqlite.column("_dlt_version", "schema_name")) == {"farm"}


@pytest.mark.slow
def test_another_sql_destination_goes_on_when_no_row_of_the_broken_load_is_there(sqlite):
    sqlite.load(dlt.resource(rows(1), name="orders"))
    with killed_before(Load, "start_new_jobs"):
        sqlite.run(dlt.resource(rows(2), name="orders"))
    sqlite.lose_folder()
    sqlite.load(dlt.resource(rows(2), name="orders"))
    assert sqlite.column("orders") == [1, 2]


@pytest.mark.slow
def test_a_destination_without_sql_finishes_a_broken_append_or_refuses(tmp_path):
    pytest.importorskip("lancedb")
    site = Site(tmp_path, destination=dlt.destinations.lancedb(lance_uri=str(tmp_path / "lance")))

    def ids(table):
        with site.pipeline().destination_client() as client:
            found = client.db_client.open_table(client.make_qualified_table_name(table))
            return sorted(found.to_arrow()["id"].to_pylist())

    with killed_before(Load, "complete_package"):
        site.run(orders(1))
    site.load(orders(1, 2))
    with killed_before(Load, "complete_package"):
        site.run(orders(1, 2, 3))
    site.lose_folder()
    assert "broke off" in site.run(orders(1, 2, 3)).failed["orders"]
    assert ids("orders") == [1, 2, 3]
    site.load(orders(1, 2, 3), refresh="drop_data")
    site.load(orders(1, 2, 3, 4))
    site.load(visits(1), partition=DAY)
    assert "already appended" in site.run(visits(1), partition=DAY).failed["visits"]
    site.load(visits(2), partition="2025-03-02")
    assert (ids("orders"), ids("visits")) == ([1, 2, 3, 4], [1, 2])


@pytest.mark.parametrize("kind", ["duckdb", "postgres", pytest.param("rewritten", marks=pytest.mark.slow)])
def test_taking_a_load_back_leaves_older_nested_rows_that_have_no_parent(tmp_path, postgres, kind):
    site = Site(tmp_path, destination=None if kind == "duckdb" else dlt.destinations.postgres(postgres.url))
    sql = site.sql if kind == "duckdb" else postgres.sql
    site.load(orders(1, 2))
    sql("DELETE FROM raw.orders WHERE id = 1")
    with killed_before(Load, "complete_package"):
        site.run(orders(3, 4))
    # As if a part of the root rows had not arrived, or someone had changed a type since.
    sql(
        "ALTER TABLE raw.orders__lines ALTER _dlt_list_idx TYPE int"
        if kind == "rewritten"
        else "DELETE FROM raw.orders WHERE id = 3"
    )
    site.lose_folder()
    if kind == "rewritten":  # the old row without a parent can no longer be told from a new one
        sql(statement_in(site.run(orders(3, 4)).failed["orders"]))
    site.load(orders(3, 4))
    tables = ("orders", "orders__lines", "orders__lines__parts")
    assert [int(sql(f"SELECT count(*) FROM raw.{table}")[0][0]) for table in tables] == [3, 4, 4]
