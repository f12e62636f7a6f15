"""An append writes no row twice: the next run finds out what has arrived, or refuses."""

import json
import re
import shutil
import uuid
from datetime import datetime
from pathlib import Path

import pytest
import rivers as rs
from onetl.connection import Postgres, SparkLocalFS
from onetl.file import FileDFWriter
from onetl.file.format import CSV, Parquet
from onetl.strategy import IncrementalBatchStrategy, IncrementalStrategy, SnapshotBatchStrategy
from onetl_shop import Shop
from onetl_site import facts, fill, needs_jdbc, out_of_time_once, resource, run
from rivers.testing import memory_storage

from rivers_integration_kit.testing import wait_until
from rivers_onetl import OnetlError, OnetlResource
from rivers_onetl.compat.versions import SPARK
from rivers_onetl.state.append_notes import Note
from rivers_onetl.state.marks import Mark

pytestmark = [*needs_jdbc, pytest.mark.slow]

ALL = [1, 2, 3, 4, 5, 6]
IN_THREE_TASKS = Postgres.ReadOptions(numPartitions=3, partitionColumn="id", partitioningMode="mod")
DAILY = rs.PartitionsDefinition.daily(start=datetime(2030, 5, 1))


@pytest.fixture
def unsaved(monkeypatch):
    """Runs a transfer whose rows arrive, and whose mark cannot be saved."""

    def lose(*arguments):
        raise ConnectionError("the store is away")

    def attempt(transfer):
        with monkeypatch.context() as patch:
            patch.setattr(Mark, "write", lose)
            assert "the store is away" in transfer().failed["copy"]

    return attempt


def test_the_retry_of_a_parallel_append_writes_only_the_rows_that_are_missing(shop, onetl):
    reader, arrived = shop.reader(options=IN_THREE_TASKS), []

    def body(context):
        try:
            return onetl.transfer(context, reader, shop.writer(), strategy=IncrementalStrategy())
        except OnetlError as error:
            assert "may be half written" in str(error)
            arrived.extend(shop.copied())
            shop.accept()
            raise

    shop.sql("INSERT INTO sales SELECT * FROM sales WHERE id IN (3, 5)")
    shop.refuse(5)  # in the third task, which starts when one of the first two has committed
    done = facts(run(onetl, body, retry=rs.RetryPolicy(max_retries=1)))
    assert (shop.copied(), shop.mark()) == ([1, 2, 3, 3, 4, 5, 5, 6], 6)
    assert 0 < len(arrived) == 8 - done["table/rows_written"]


def test_a_doubt_lasts_until_the_mark_has_passed_it_whatever_the_batches(shop, unsaved):
    unsaved(lambda: shop.run(IncrementalStrategy()))
    facts(shop.run(IncrementalBatchStrategy(step=2, stop=3)))
    shop.sell(7, 8)
    assert facts(shop.run(IncrementalBatchStrategy(step=3)))["table/rows_written"] == 2
    assert shop.copied() == [*ALL, 7, 8]


@pytest.mark.parametrize(
    ("columns", "why"),
    [
        (["id", "now() AS sold"], "the target's rows in that range are not those that this run would write"),
        (["id + 100 AS id", "sold"], "transform changes the values of id"),
        (["sold"], "id is not a column of the target"),
    ],
)
def test_rows_that_cannot_be_recognised_are_refused_until_the_user_has_acted(shop, onetl, unsaved, columns, why):
    def transfer():
        return shop.run(IncrementalStrategy(), transform=lambda frame: frame.selectExpr(*columns))

    def count():
        return int(shop.sql("SELECT count(*) FROM copy")[0][0])

    facts(transfer())
    shop.sql("ALTER TABLE copy ADD n serial")
    shop.sell(7, 8)
    unsaved(transfer)
    advice = "Delete the rows whose id is above 6 there, call the resource's clear_append('sales')"
    assert f"because {why}. {advice}" in transfer().failed["copy"]
    assert count() == 8
    shop.sql("DELETE FROM copy WHERE n > 6")
    onetl.clear_append("sales")
    assert (facts(transfer())["table/rows_written"], count()) == (2, 8)


def test_a_row_whose_time_the_target_has_rounded_is_not_taken_for_missing(shop, onetl, tmp_path, unsaved):
    writer = FileDFWriter(connection=SparkLocalFS(spark=onetl.spark), format=CSV(), target_path=tmp_path / "lake")
    reader = shop.reader("sold", where="id = 1")
    unsaved(lambda: shop.run(IncrementalStrategy(), reader, writer))
    assert "cannot be told" in shop.run(IncrementalStrategy(), reader, writer).failed["copy"]


def test_a_commit_whose_answer_is_lost_is_a_doubt(shop, tmp_path):
    shop.sql("""
        CREATE FUNCTION hang_up() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NEW; END';
        CREATE CONSTRAINT TRIGGER hang_up AFTER INSERT ON copy INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION hang_up()
    """)
    assert "may be half written" in shop.run(IncrementalStrategy()).failed["copy"]
    shop.sql("DROP TRIGGER hang_up ON copy; INSERT INTO copy SELECT * FROM sales")  # as if it had gone through
    assert (facts(shop.run(IncrementalStrategy()))["table/rows_written"], shop.copied()) == (0, ALL)


def test_no_run_follows_a_task_that_outlived_its_timeout(postgres, tmp_path, monkeypatch):
    # As in Spark 3, where a cancelled task is not interrupted.
    config = {} if SPARK.installed.startswith("3.") else {"spark.sql.execution.interruptOnCancel": False}
    shop = Shop(postgres, resource(tmp_path, timeout=600, config=config))
    jvm, flag = shop.onetl.spark._jvm, uuid.uuid4().hex

    def stalled(frame):
        calls = (
            f"reflect('java.lang.System', 'setProperty', '{flag}', 'y'), reflect('java.lang.Thread', 'sleep', 99000L)"
        )
        return frame.where(f"id > 1 OR concat({calls}) IS NOT NULL")

    def tasks():
        threads = jvm.Thread.getAllStackTraces().keySet().toArray()
        return [thread for thread in threads if "launch worker for task" in thread.getName()]

    try:
        with out_of_time_once(lambda: jvm.System.getProperty(flag), monkeypatch):
            assert "its timeout" in shop.run(IncrementalStrategy(), transform=stalled).failed["copy"]
        assert "tasks were still writing" in shop.run(IncrementalStrategy()).failed["copy"]
    finally:
        wait_until(lambda: not [thread.interrupt() for thread in tasks()])


@pytest.mark.parametrize("in_batches", [True, False])
def test_a_snapshot_that_broke_off_holds_back_retries_and_later_runs(shop, onetl, in_batches):
    reader = shop.reader() if in_batches else shop.reader(None, options=IN_THREE_TASKS)
    strategy = SnapshotBatchStrategy(step=2) if in_batches else None

    def body(context):
        try:
            return onetl.transfer(context, reader, shop.writer(), strategy=strategy)
        finally:
            shop.sql("ALTER TABLE copy DROP CONSTRAINT IF EXISTS picky")

    shop.refuse(5)
    outcome = run(onetl, body, retry=rs.RetryPolicy(max_retries=1))
    assert "an earlier attempt of this run broke off, and may have left rows in" in outcome.failed["copy"]
    assert re.search("onETL failed.*violates check constraint", outcome.log)
    assert re.search(r"the run \S+ broke off.*clear_append\('copy'\)", run(onetl, body).failed["copy"])
    assert 0 < len(shop.copied()) == len(set(shop.copied()))
    shop.sql("TRUNCATE copy")
    assert (facts(run(onetl, body))["onetl/rows_written"], shop.copied()) == (6, ALL)


def test_the_retry_of_a_plain_asset_does_not_repeat_an_append_that_had_finished(shop, onetl, tmp_path):
    def twice(context):
        onetl.transfer(context, shop.reader(None), shop.writer())
        return onetl.transfer(context, shop.reader(None), shop.writer())

    def then_fails(context):
        onetl.transfer(context, shop.reader(None), shop.writer())
        raise ConnectionError

    outcome = run(onetl, then_fails, retry=rs.RetryPolicy(max_retries=1))
    assert "an earlier attempt of this run has appended its rows to" in outcome.failed["copy"]
    assert len(shop.copied()) == 6
    assert run(onetl, twice).success, "a new run, and a second append of one attempt, are not held back"
    assert len(shop.copied()) == 18
    [notes] = tmp_path.glob("marks/appends/*")
    assert len(json.loads(notes.read_text())["appends"]) == 1


def test_a_table_that_a_failed_write_has_made_is_not_ignored_as_loaded(shop):
    shop.sql("CREATE VIEW odd AS SELECT id, 1 / (id - 5) AS part FROM sales")
    writer = shop.writer("ignore", "public.fresh")
    assert "division by zero" in shop.run(None, shop.reader(None, source="public.odd"), writer).failed["copy"]
    assert "Drop the target" in shop.run(writer=writer).failed["copy"]
    shop.sql("DROP TABLE fresh")
    assert facts(shop.run(writer=writer))["table/rows_written"] == 6


def test_a_partition_that_runs_again_gets_only_its_new_rows(shop, onetl):
    def day(key):
        context = rs.AssetExecutionContext("copy", partition=rs.PartitionContext([rs.PartitionKey.single(key)], DAILY))
        result = onetl.transfer(context, shop.reader(None), shop.writer(), partition_column="sold")
        return result.metadata["table/rows_written"]

    assert [day("2030-05-02"), day("2030-05-03")] == [1, 1]
    shop.sql("INSERT INTO sales VALUES (7, '2030-05-02 12:00')")
    assert (day("2030-05-02"), shop.copied()) == (1, [1, 2, 7])


def test_files_that_a_killed_job_had_staged_are_not_committed_by_the_next(shop, onetl, tmp_path):
    fill(tmp_path / "lake", {"_temporary/0/task_203005010000001_0001_m_000000/part-00000-old.csv": "1\n"})
    writer = FileDFWriter(connection=SparkLocalFS(spark=onetl.spark), format=CSV(), target_path=tmp_path / "lake")
    facts(shop.run(None, shop.reader(None, columns=["id"]), writer))
    assert sorted(int(id) for part in tmp_path.glob("lake/part-*") for id in part.read_text().split()) == ALL


def test_marks_that_are_lost_with_their_disk_double_no_row(shop, onetl, tmp_path):
    writer = FileDFWriter(connection=SparkLocalFS(spark=onetl.spark), format=Parquet(), target_path=tmp_path / "lake")
    storage = memory_storage()

    def body(context):
        return onetl.transfer(context, shop.reader(), writer, strategy=IncrementalStrategy())

    facts(run(onetl, body, storage=storage))
    shutil.rmtree(tmp_path / "marks")
    shop.sell(7, 7)
    facts(run(onetl, body, storage=storage))
    assert sorted(row.id for row in onetl.spark.read.parquet(str(tmp_path / "lake")).collect()) == [*ALL, 7]


def test_in_a_pod_an_append_needs_a_lasting_store_and_a_replacement_none(shop, onetl, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    shop.onetl = OnetlResource(master=onetl.master, config=onetl.config)
    assert "Set hwm_store_url" in shop.run().failed["copy"]
    facts(shop.run(writer=shop.writer("replace_entire_table")))
    assert shop.copied() == ALL


def test_the_notes_of_the_first_release_still_count(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "marks")
    own = Note("run-2", "now", "db.example.com:5432/shop/public.copy", "read")
    found = resource(tmp_path)._store().format_1_notes(own, "sales_copy", ["2030-05-07"])
    assert [(note.run, note.state) for note in found] == [("run-2", "begun"), ("run-1", "finished")]


@pytest.mark.parametrize(("content", "message"), [("", "call clear_append"), ('{"format": 3}', "Upgrade rivers-onetl")])
def test_damaged_or_newer_notes_are_never_taken_for_none(shop, onetl, tmp_path, content, message):
    onetl.clear_append("copy")
    [notes] = tmp_path.glob("marks/appends/*")
    notes.write_text(content)
    assert (message in shop.run().failed["copy"], shop.copied()) == (True, [])
