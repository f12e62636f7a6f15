"""What one run leaves for the next: the gate, data versions, and the address that is locked."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import rivers as rs
from etl_entities.hwm import FileListHWM
from onetl.db import DBWriter
from onetl.file import FileDownloader
from onetl.strategy import IncrementalBatchStrategy, IncrementalStrategy
from onetl_site import as_asset, connect, fill, needs_jdbc
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_integration_kit.testing import materialize
from rivers_onetl.definition.tables import table_address

pytestmark = needs_jdbc


def pipeline(onetl, copy, report=lambda context: rs.Materialization(), executor=None):
    """Two plain assets, of which the second reads the first, on one storage."""
    storage = memory_storage()
    assets = [as_asset(copy), as_asset(report, "report", deps=[rs.AssetDef.dep("copy")])]
    return lambda *names: materialize(
        assets, {"onetl": onetl}, selection=list(names), storage=storage, executor=executor
    )


def test_a_transfer_that_finds_no_new_row_keeps_its_version(shop, onetl):
    run = pipeline(onetl, lambda c: onetl.transfer(c, shop.reader(), shop.writer(), strategy=IncrementalStrategy()))
    run("copy", "report")
    assert run("copy").staleness == {"copy": "UpToDate", "report": "UpToDate"}
    shop.sell(7, 7)
    assert run("copy").staleness == {"copy": "UpToDate", "report": "Stale"}


def test_a_replacement_with_no_rows_gets_a_new_version(shop, onetl):
    run = pipeline(onetl, lambda c: onetl.transfer(c, shop.reader(None), shop.writer("replace_entire_table")))
    run("copy", "report")
    shop.sql("TRUNCATE sales")
    assert run("copy").staleness["report"] == "Stale"


def fetch(onetl, ftp, source, target, **options):
    def body(context):
        places = {"source_path": source, "local_path": target}
        download = FileDownloader(connection=ftp.connection(), **places, hwm=FileListHWM(name=target.name))
        return onetl.transfer_files(context, download, strategy=IncrementalStrategy(), **options)

    return body


def test_a_download_that_finds_no_new_file_keeps_its_version(onetl, ftp, tmp_path, executor):
    fill(ftp.root, {"a.csv": "1"})
    run = pipeline(onetl, fetch(onetl, ftp, "/", tmp_path / "in"), executor=executor)
    run("copy", "report")
    assert run("copy").staleness == {"copy": "UpToDate", "report": "UpToDate"}
    fill(ftp.root, {"b.csv": "2"})
    assert run("copy").staleness == {"copy": "UpToDate", "report": "Stale"}


@pytest.mark.parametrize("gate", [None, "never"])
def test_a_half_written_target_stops_the_plain_assets_of_later_runs(onetl, ftp, tmp_path, executor, gate):
    fill(ftp.root, {"one/a.csv": "12", "one/b.csv": "34", "two/c.csv": "56"})
    first, second = fetch(onetl, ftp, "/one", tmp_path / "in"), fetch(onetl, ftp, "/two", tmp_path / "out", gate=gate)
    run = pipeline(onetl, first, second, executor)
    ftp.broken.add("b.csv")
    assert not run("copy").success
    held = run("report").failed.get("report", "")
    assert ("b.csv" in held, (tmp_path / "out").exists()) == (gate is None, gate == "never")
    ftp.broken.clear()
    assert (run("copy").success, run("report").success) == (True, True)


def gated(context):
    kit.check_gate(context)
    return rs.Materialization()


@pytest.mark.parametrize("mode", ["replace_entire_table", "append", "ignore", "download"])
def test_a_target_is_bad_data_while_it_is_written_so_that_a_kill_leaves_the_gate_closed(
    request, onetl, tmp_path, monkeypatch, mode
):
    if mode == "download":
        ftp, tool = request.getfixturevalue("ftp"), FileDownloader
        fill(ftp.root, {"a.csv": "1"})
        copy = fetch(onetl, ftp, "/", tmp_path / "in")
    else:
        shop, tool = request.getfixturevalue("shop"), DBWriter

        def copy(context):
            return onetl.transfer(context, shop.reader(None), shop.writer(mode, "public.new"))

    run, write, meanwhile = pipeline(onetl, copy, gated), tool.run, []
    with ThreadPoolExecutor() as other:
        monkeypatch.setattr(
            tool, "run", lambda *given: meanwhile.append(other.submit(run, "report").result()) or write(*given)
        )
        assert run("copy").success
    assert "is being written, or was left half written" in meanwhile[0].failed["report"]
    assert run("report").success


def test_a_failure_after_whole_batches_leaves_the_gate_open(shop, onetl):
    batches = IncrementalBatchStrategy(step=3)
    run = pipeline(onetl, lambda c: onetl.transfer(c, shop.reader(), shop.writer(), strategy=batches), gated)
    shop.refuse(6)
    assert (run("copy").success, shop.copied(), run("report").success) == (False, [1, 2, 3, 4], True)


def test_a_table_that_is_left_alone_stays_fresh(shop, onetl):
    def copy(context, onetl):
        yield onetl.transfer(context, shop.reader(None), shop.writer("ignore", "public.new"), output="copy")

    assets = [kit.multi_asset(copy, [rs.AssetDef("copy")]), as_asset(gated, "report", deps=[rs.AssetDef.dep("copy")])]
    storage = memory_storage()
    *_, last = (materialize(assets, {"onetl": onetl}, storage=storage) for _ in range(2))
    assert (last.failed, list(last.observed), last.staleness["copy"]) == ({}, ["copy"], "UpToDate")


def test_a_folder_that_an_empty_source_left_alone_is_no_bad_data(onetl, ftp, tmp_path):
    fill(tmp_path / "in", {"old.csv": "1"})

    def copy(context, onetl):
        places = {"source_path": "/", "local_path": tmp_path / "in"}
        download = FileDownloader(
            connection=ftp.connection(), **places, options={"if_exists": "replace_entire_directory"}
        )
        yield onetl.transfer_files(context, download, output="copy")

    report = as_asset(fetch(onetl, ftp, "/", tmp_path / "out"), "report", deps=[rs.AssetDef.dep("copy")])
    outcome = materialize([kit.multi_asset(copy, [rs.AssetDef("copy")]), report], {"onetl": onetl})
    assert (outcome.failed, list(outcome.observed)) == ({}, ["copy"])


def test_a_table_is_locked_under_the_address_that_the_other_plugins_use(postgres, onetl):
    theirs = kit.TableAddress("Sales", None, postgres.database, "postgresql", "127.0.0.1", postgres.port)
    assert str(table_address(connect(postgres, onetl, host="localhost"), 'public."sales"')) == str(theirs)
