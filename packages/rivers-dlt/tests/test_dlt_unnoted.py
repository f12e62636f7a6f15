"""Loads that the destination has no note of: into a function of the user's, and by plain dlt."""

import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import dlt
import pyarrow as pa
import pytest
import rivers as rs
from dlt.common.storages import PackageStorage
from dlt.load import Load
from dlt.sources import incremental
from dlt_site import DAILY, LakeSite, Site, SQLiteSite, killed_before, rows, with_table_formats

from rivers_dlt import DltError, DltSourceAssets


def orders(*ids, **hints):
    return dlt.resource(rows(*ids), name="orders", **hints).apply_hints(incremental=incremental("id"))


def allow(monkeypatch, failure):
    monkeypatch.setenv("LOAD__RESEND", re.search(r"LOAD__RESEND=([\d.]+),", failure)[1])


class Sink:
    def __init__(self, folder):
        self.received, self.storage = [], rs.Storage.memory()
        write = dlt.destination(lambda items, table: self.received.extend(item["id"] for item in items), name="sink")
        self.site = Site(folder, destination=write)

    def failure(self, source, **options):
        return self.site.run(source, storage=self.storage, **options).failed.get("orders")


@pytest.fixture
def sink(tmp_path):
    return Sink(tmp_path)


@pytest.mark.parametrize("is_broken", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_function_is_not_sent_its_rows_again_after_a_lost_folder_until_that_is_allowed(sink, monkeypatch, is_broken):
    assert sink.failure(orders(1)) is None
    if is_broken:
        with killed_before(Load, "complete_package"):
            sink.failure(orders(1, 2))
    else:
        assert sink.failure(orders(1, 2)) is None
    sink.site.lose_folder()
    failure = sink.failure(orders(1, 2, 3))
    assert ("broke off" if is_broken else "in another folder") in failure
    assert sink.received == [1, 2]
    allow(monkeypatch, failure)
    assert sink.failure(orders(1, 2, 3)) is sink.failure(orders(1, 2, 3, 4)) is None
    assert sink.received == [1, 2, 1, 2, 3, 4]


@pytest.mark.slow
def test_a_function_that_merges_gets_its_rows_from_any_folder(sink):
    for _ in range(2):
        assert sink.failure(orders(1, write_disposition="merge", primary_key="id")) is None
        sink.site.lose_folder()
    assert sink.received == [1, 1]


@pytest.mark.slow
def test_a_function_gets_a_partition_once(sink):
    def day(*ids):
        return dlt.resource(lambda: dlt.current.interval() and [rows(*ids)], name="orders")

    for key in ("2025-03-01", "2025-03-02", "2025-03-01"):
        assert sink.failure(day(int(key[-1])), partition=key) is None
        sink.site.lose_folder()
    loader, keys = DltSourceAssets(day(1, 2)), [rs.PartitionKey.single(f"2025-03-0{number}") for number in (1, 2)]
    both = rs.PartitionContext(keys, DAILY)
    context = rs.AssetExecutionContext("orders", partition=both, is_multi_asset=True, output_selection=["orders"])
    with pytest.raises(DltError, match="multi_run"):
        list(loader.load(context, sink.site.pipeline()))
    assert "other rows of this partition" in sink.failure(day(1, 7), partition="2025-03-01")
    assert sink.received == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "sqlite"])
def test_a_job_that_a_kill_has_interrupted_is_not_run_again(sink, monkeypatch, kind):
    monkeypatch.setenv("LOAD__PARALLELISM_STRATEGY", "sequential")
    if kind == "sqlite":
        sink.site = SQLiteSite.at(sink.site.folder)
    source = dlt.resource(rows(1), name="orders")
    assert sink.failure(source) is None  # so the next package has no job for dlt's state
    with monkeypatch.context() as patch, killed_before(PackageStorage, "complete_job"):
        patch.setattr(PackageStorage, "save_pending_transition", lambda *_: None)
        sink.failure(dlt.resource(rows(2), name="orders"))
    failure = sink.failure(dlt.resource(rows(3), name="orders"))
    assert ("broke off" if kind == "sqlite" else "was killed while it wrote to orders") in failure
    assert (sink.site.column("orders") if kind == "sqlite" else sink.received) == [1, 2]
    if kind == "function":
        allow(monkeypatch, failure)
        assert sink.failure(dlt.resource(rows(3), name="orders")) is None
        assert sink.received == [1, 2, 3], "dlt knows which of its calls have returned"


@pytest.mark.parametrize("kind", ["duckdb", pytest.param("files", marks=pytest.mark.slow)])
def test_a_load_that_plain_dlt_left_broken_in_a_lost_folder_is_found_and_refused(tmp_path, kind):
    site = LakeSite.at(tmp_path) if kind == "files" else Site(tmp_path)
    site.pipeline().run(orders(1))
    with killed_before(Load, "complete_package"):
        site.pipeline().run(orders(1, 2))
    site.lose_folder()
    for _ in range(2):
        load_id = re.search(r"of the load ([\d.]+), which never", site.run(orders(1, 2, 3)).failed["orders"])[1]
    if kind == "files":
        next(tmp_path.glob(f"lake/raw/orders/{load_id}*")).unlink()
    else:
        site.sql(f"DELETE FROM raw.orders WHERE _dlt_load_id = '{load_id}'")
    site.load(orders(1, 2, 3))
    assert site.column("orders") == [1, 2, 3]


def weights(*ids, table_format=None):
    """Arrow data, newest first, with a transformer whose table lacks the cursor."""
    first = datetime(2025, 3, 1, tzinfo=UTC)
    table = {
        "id": ids[::-1],
        "at": [first + timedelta(seconds=number) for number in ids[::-1]],
        "kg": pa.array([number / 10 for number in ids[::-1]], pa.float32()),
        "price": [Decimal("1.10")] * len(ids),
        "day": [date(2025, 3, 1)] * len(ids),
        "sold": [True] * len(ids),
        "note": ["it's 5%s"] * len(ids),
        "none": pa.nulls(len(ids), pa.string()),
    }
    parent = dlt.resource([pa.table(table)], name="weights", table_format=table_format)
    parent.apply_hints(incremental=incremental("at", range_start="open"))
    child = dlt.transformer(lambda page: page.select(["id"]), name="tags", data_from=parent, table_format=table_format)
    return dlt.source(lambda: [parent, child], name="farm")()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["duckdb", "postgres", "sqlite", "delta", "iceberg"])
def test_arrow_rows_that_plain_dlt_left_without_a_load_id_are_found_and_refused(tmp_path, kind, request, monkeypatch):
    table_format = kind if kind in ("delta", "iceberg") else None
    if table_format:
        with_table_formats()
        site = LakeSite.at(tmp_path)
    elif kind == "postgres":
        site = Site(tmp_path, destination=dlt.destinations.postgres(request.getfixturevalue("postgres").url))
    else:
        site = SQLiteSite.at(tmp_path) if kind == "sqlite" else Site(tmp_path)
    site.pipeline().run(weights(1, table_format=table_format))
    site.lose_folder()
    assert site.load(weights(1, 2, table_format=table_format))["farm_weights"]["table/rows_written"] == 1
    with killed_before(Load, "complete_package"):
        site.pipeline().run(weights(1, 2, 3, table_format=table_format))
    site.lose_folder()
    newest = range(1, 100)
    for table, allowed in (("weights", "tags"), ("tags", "weights")):
        monkeypatch.setenv("LOAD__RESEND", allowed)
        failure = site.on(table).run(weights(*newest, table_format=table_format)).failed["farm_weights"]
        assert f"{table} already has rows of this reading" in failure
    monkeypatch.setenv("LOAD__RESEND", "weights,tags")
    assert site.load(weights(*newest, table_format=table_format))["farm_weights"]["table/rows_written"] == 97


def test_arrow_rows_that_repeat_in_a_table_of_our_own_are_not_taken_for_plain_dlts(site):
    storage = rs.Storage.memory()

    def deliveries(*days):
        files = dlt.resource(rows(*days), name="files").apply_hints(incremental=incremental("id"))
        return files | dlt.transformer(lambda _: pa.table({"id": [7]}), name="readings")

    site.on("pod 1").load(deliveries(1), storage=storage)
    site.on("pod 2").load(deliveries(1, 2), storage=storage)
    assert site.column("readings") == [7, 7]


@pytest.mark.slow
@pytest.mark.parametrize("table_format", [None, "delta"])
def test_a_broken_load_is_also_found_after_another_resource_has_run_in_the_new_folder(tmp_path, table_format):
    if table_format:
        with_table_formats()
    site = LakeSite.at(tmp_path) if table_format else Site(tmp_path)
    with killed_before(Load, "complete_package"):
        site.pipeline().run(orders(1, table_format=table_format))
    site.lose_folder()
    site.load(dlt.resource(rows(1), name="other"))
    assert "which never finished" in site.run(orders(1, 2, table_format=table_format)).failed["orders"]


@pytest.mark.slow
def test_files_that_show_no_load_id_are_taken_over_only_when_that_is_allowed(tmp_path, monkeypatch):
    def lake(name):
        files = dlt.destinations.filesystem(str(tmp_path / name / "lake"), layout="{table_name}/{file_id}.{ext}")
        return Site(tmp_path / name, destination=files)

    ours, theirs, storage = lake("ours"), lake("theirs"), rs.Storage.memory()
    for newest in (1, 2):
        ours.on(f"pod {newest}").load(orders(1, newest), storage=storage)
    theirs.pipeline().run(orders(1))
    theirs.lose_folder()
    assert "LOAD__RESEND=orders," in theirs.run(orders(1, 2)).failed["orders"]
    monkeypatch.setenv("LOAD__RESEND", "orders")
    assert theirs.load(orders(1, 2))["orders"]["table/rows_written"] == 1


@pytest.mark.slow
def test_a_function_gets_a_partition_once_also_when_only_the_folder_lasts(sink):
    for _ in range(2):
        sink.site.load(
            dlt.resource(lambda: dlt.current.interval() and [rows(1)], name="orders"), partition="2025-03-01"
        )
    assert sink.received == [1]
