"""Loads that the destination has no note of: into a function of the user's, and by plain dlt."""

import re

import dlt
import pytest
import rivers as rs
from dlt.common.storages import PackageStorage
from dlt.load import Load
from dlt.sources import incremental
from dlt_site import DAILY, LakeSite, Site, SQLiteSite, killed_before, rows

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
