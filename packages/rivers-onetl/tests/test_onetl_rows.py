import asyncio
import logging
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from unittest import mock

import pytest
import rivers as rs
from etl_entities.hwm import ColumnIntHWM
from onetl._metrics.listener import SparkMetricsListener
from onetl.connection import Hive, SparkLocalFS
from onetl.db import DBReader, DBWriter
from onetl.file import FileDFReader, FileDFWriter
from onetl.file.format import CSV, Parquet
from onetl.strategy import IncrementalBatchStrategy, IncrementalStrategy, SnapshotBatchStrategy, SnapshotStrategy
from onetl_shop import STALLED, Shop
from onetl_site import connect, facts, fill, ids, needs_jdbc, out_of_time_once, resource, run

import rivers_integration_kit as kit
from rivers_integration_kit.testing import materialize, wait_until
from rivers_onetl import OnetlError
from rivers_onetl.compat import writers

pytestmark = needs_jdbc


def in_kit_step(onetl, body, **options):
    def step(context, onetl):
        yield body(context)

    return materialize([kit.multi_asset(step, [rs.AssetDef("copy")], **options)], {"onetl": onetl})


def test_rows_go_from_csv_to_postgres_to_parquet_and_are_counted_in_one_read(shop, onetl, tmp_path):
    files = SparkLocalFS(spark=onetl.spark)
    fill(tmp_path / "csv", {"a.csv": 'id,item\n1,"tea, green"\n2,mate\n', "b.csv": "id,item\n3,café\n", "c.csv": "x"})
    reader = FileDFReader(connection=files, format=CSV(header=True), source_path=tmp_path / "csv")
    writer = shop.writer("replace_entire_table", "public.items")
    loaded = shop.run(None, reader, writer, files=["a.csv", "b.csv"])
    assert facts(loaded)["onetl/rows_written"] == facts(loaded)["table/rows_written"] == 3
    assert shop.sql("SELECT * FROM items ORDER BY id") == [("1", "tea, green"), ("2", "mate"), ("3", "café")]

    shop.sql("CREATE SEQUENCE reads; CREATE VIEW counted AS SELECT id::int, item, nextval('reads') AS n FROM items")
    reader = DBReader(connection=shop.db, source="public.counted", columns=["id", "item", "n"], where="id > 0")
    writer = FileDFWriter(connection=files, format=Parquet(), target_path=tmp_path / "lake")
    context = rs.AssetExecutionContext("copy")
    result = onetl.transfer(context, reader, writer, strategy=SnapshotStrategy(), transform=lambda f: f.where("n > 1"))
    assert result.metadata["onetl/rows_written"] == 2
    assert shop.sql("SELECT last_value FROM reads") == [("3",)]
    assert onetl.spark.read.parquet(str(tmp_path / "lake")).count() == 2
    assert result.metadata["rivers/schema"] == kit.column_schema(
        [kit.Column("id", "int"), kit.Column("item", "string"), kit.Column("n", "bigint")]
    )


def test_an_incremental_run_reads_what_is_new_and_a_reset_starts_again(shop, onetl):
    strategy, reader = IncrementalStrategy(), shop.reader("sold")
    first = facts(shop.run(strategy, reader))
    assert (first["onetl/rows_written"], first["onetl/hwm"]) == (6, "2030-05-07T00:00:00.000001")
    assert facts(shop.run(strategy, reader))["onetl/rows_written"] == 0
    shop.sell(7, 8)
    assert facts(shop.run(strategy, reader))["onetl/rows_written"] == 2
    assert shop.copied() == [1, 2, 3, 4, 5, 6, 7, 8]

    assert "follows sold, not id" in shop.run(strategy, shop.reader("id")).failed["copy"]
    onetl.reset_mark("sales")
    assert facts(shop.run(strategy, shop.reader("id")))["onetl/rows_written"] == 8


def test_an_offset_reads_back_but_never_lowers_the_mark(shop, onetl):
    onetl.set_mark(ColumnIntHWM(name="sales", source="public.sales", expression="id", value=8))
    facts(shop.run(IncrementalStrategy(offset=4)))
    assert (shop.copied(), shop.mark()) == ([5, 6], 8)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_older_hwm_column_gets_a_mark_named_after_the_asset(shop, onetl):
    reader = DBReader(connection=shop.db, source="public.sales", hwm_column="id")
    name = facts(shop.run(IncrementalStrategy(), reader))["onetl/hwm_name"]
    assert name == f"id#public.sales@{shop.db.instance_url}#copy"
    assert onetl.read_mark(name).value == 6


@pytest.mark.parametrize("kind", ["plain", "kit"])
def test_a_failed_write_leaves_the_mark_and_a_retry_reads_the_same_rows(shop, onetl, kind):
    reader, strategy = shop.reader(hwm=ColumnIntHWM(name="sales", expression="id", value=2)), IncrementalStrategy()
    after_failure = []

    def body(context):
        try:
            return onetl.transfer(context, reader, shop.writer(), strategy=strategy, output="copy")
        except OnetlError as error:
            after_failure.append((shop.mark(), shop.copied(), "picky" in str(error), "\tat " in str(error)))
            shop.accept()
            raise

    shop.refuse(5)
    outcome = (run if kind == "plain" else in_kit_step)(onetl, body, retry=rs.RetryPolicy(max_retries=1))
    assert after_failure == [(None, [], True, False)]
    assert (facts(outcome)["onetl/hwm"], shop.copied(), reader.hwm.value) == (6, [3, 4, 5, 6], 2)


def test_a_mark_of_one_database_is_not_used_for_another(shop, onetl, postgres):
    facts(shop.run(IncrementalStrategy()))
    other = postgres.new_database()
    other.sql("CREATE TABLE sales AS SELECT id, localtimestamp AS sold FROM generate_series(6, 7) id")
    reader = shop.reader(connection=connect(other, onetl))
    assert f"is of {shop.db.instance_url}, not of" in shop.run(IncrementalStrategy(), reader).failed["copy"]
    onetl.set_mark(onetl.read_mark("sales"))
    facts(shop.run(IncrementalStrategy(), reader))
    assert shop.copied() == [1, 2, 3, 4, 5, 6, 7]


def test_a_mark_on_a_timestamp_is_refused_when_spark_has_another_time_zone(shop, onetl):
    zones = onetl.spark._jvm.java.util.TimeZone
    usual = zones.getDefault()
    zones.setDefault(zones.getTimeZone("GMT-11:07"))
    try:
        failure = shop.run(IncrementalStrategy(), shop.reader("sold")).failed["copy"]
    finally:
        zones.setDefault(usual)
    assert "user.timezone is GMT-11:07" in failure
    assert (shop.copied(), shop.mark()) == ([], None)


def test_a_mark_in_the_hour_that_comes_twice_is_refused(shop, onetl, monkeypatch):
    shop.sql("INSERT INTO sales VALUES (7, '2030-10-27 02:30')")
    zones = onetl.spark._jvm.java.util.TimeZone
    usual = zones.getDefault()
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
            time.tzset()
            zones.setDefault(zones.getTimeZone("Europe/Berlin"))
            failure = shop.run(IncrementalStrategy(), shop.reader("sold")).failed["copy"]
    finally:
        time.tzset()
        zones.setDefault(usual)
    assert ("02:30:00, comes twice" in failure, shop.copied()) == (True, [])


@pytest.mark.parametrize("strategy", [IncrementalStrategy(), SnapshotBatchStrategy(step=timedelta(days=9))])
def test_rows_that_no_window_would_hold_are_refused_unless_left_out_on_purpose(shop, strategy):
    shop.sql("INSERT INTO sales VALUES (7, NULL)")
    assert "has rows whose sold is NULL" in shop.run(strategy, shop.reader("sold")).failed["copy"]
    facts(shop.run(strategy, shop.reader("sold", where="sold IS NOT NULL")))
    assert shop.copied() == [1, 2, 3, 4, 5, 6]


def test_a_failed_batch_run_resumes_after_its_last_whole_batch(shop):
    shop.refuse(4)
    assert "The mark sales is at 3." in shop.run(IncrementalBatchStrategy(step=2)).failed["copy"]
    assert shop.copied() == [1, 2, 3]
    shop.accept()
    resumed = facts(shop.run(IncrementalBatchStrategy(step=2)))
    assert (resumed["onetl/rows_written"], resumed["onetl/batches"], resumed["onetl/hwm"]) == (3, 2, 6)
    assert shop.copied() == [1, 2, 3, 4, 5, 6]


def test_a_batch_run_never_moves_the_mark_past_the_last_row(shop):
    facts(shop.run(IncrementalBatchStrategy(step=10, stop=4)))
    assert shop.mark() == 4
    facts(shop.run(IncrementalBatchStrategy(step=10, stop=50)))
    assert (shop.copied(), shop.mark()) == ([1, 2, 3, 4, 5, 6], 6)
    shop.sql("TRUNCATE sales")
    empty = facts(shop.run(IncrementalBatchStrategy(step=10)))
    assert (empty["onetl/batches"], empty["onetl/hwm"]) == (1, 6)


def test_snapshot_batches_replace_the_table_once_and_keep_no_mark(shop):
    shop.sql("INSERT INTO copy VALUES (99)")
    replace = shop.writer("replace_entire_table")
    done = facts(shop.run(SnapshotBatchStrategy(step=timedelta(days=3)), shop.reader("sold"), replace))
    assert (done["onetl/batches"], shop.copied(), shop.mark()) == (2, [1, 2, 3, 4, 5, 6], None)
    facts(shop.run(SnapshotBatchStrategy(step=1, start=4, stop=4), writer=replace))
    assert shop.copied() == [4]


def test_a_target_that_is_left_alone_gets_no_materialization_and_does_not_move_the_mark(shop, onetl, tmp_path):
    ignored = shop.run(IncrementalStrategy(), writer=shop.writer("ignore"))
    assert (ignored.materialized, shop.mark(), shop.copied()) == ({}, None, [])
    assert "leaves an existing target alone" in ignored.failed["copy"]
    assert "half written" not in ignored.failed["copy"]

    options = {"if_exists": "skip_entire_directory"}
    skip = FileDFWriter(connection=SparkLocalFS(spark=onetl.spark), format=CSV(), target_path=tmp_path, options=options)
    outcome = in_kit_step(onetl, lambda context: onetl.transfer(context, shop.reader(None), skip, output="copy"))
    assert (outcome.success, list(outcome.observed), outcome.materialized) == (True, ["copy"], {})


def test_what_would_lose_rows_is_refused_before_anything_is_written(shop, onetl, tmp_path):
    def lake(if_exists):
        files, options = SparkLocalFS(spark=onetl.spark), {"if_exists": if_exists, "partitionBy": "sold"}
        return FileDFWriter(connection=files, format=CSV(), target_path=tmp_path / "lake", options=options)

    shop.sql("INSERT INTO copy VALUES (99)")
    for strategy, writer, message in [
        (IncrementalStrategy(), shop.writer("replace_entire_table"), "would delete the earlier ones"),
        (IncrementalBatchStrategy(step=1), lake("replace_entire_directory"), "would delete the earlier ones"),
        (IncrementalStrategy(), lake("replace_overlapping_partitions"), "would delete the earlier ones"),
        (SnapshotBatchStrategy(step=1), lake("replace_overlapping_partitions"), "replace or skip each other"),
        (SnapshotBatchStrategy(step=1), shop.writer("ignore"), "replace or skip each other"),
        (None, shop.writer("replace_entire_table", "public.sales"), "also the source"),
    ]:
        assert message in shop.run(strategy, writer=writer).failed["copy"]
    assert (shop.copied(), len(ids(shop.postgres, "sales")), (tmp_path / "lake").exists()) == ([99], 6, False)

    fill(tmp_path, {"lake/in/a.csv": "1"})
    for source, files in [(tmp_path / "lake/in", None), (tmp_path, ["lake/in/a.csv"]), (None, tmp_path.glob("lake/*"))]:
        reader = FileDFReader(connection=SparkLocalFS(spark=onetl.spark), format=CSV(), source_path=source)
        assert "or holds it" in shop.run(None, reader, lake("replace_entire_directory"), files=files).failed["copy"]
    assert (tmp_path / "lake/in/a.csv").exists()


def test_files_partitioned_by_the_mark_can_replace_their_partitions(shop, onetl, tmp_path):
    shop.sql("CREATE VIEW days AS SELECT id, sold::date AS day FROM sales")
    options = {"if_exists": "replace_overlapping_partitions", "partitionBy": "day"}
    lake = tmp_path / "lake"
    writer = FileDFWriter(connection=SparkLocalFS(spark=onetl.spark), format=CSV(), target_path=lake, options=options)
    for _ in range(2):
        facts(shop.run(IncrementalStrategy(offset=timedelta(days=2)), shop.reader("day", source="public.days"), writer))
    assert sorted(part.read_text() for part in lake.glob("*/part-*")) == [f"{id}\n" for id in range(1, 7)]
    assert shop.mark() == date(2030, 5, 7)


def test_a_writer_whose_tasks_report_no_rows_is_counted_too(shop, onetl, tmp_path):
    onetl.spark.sql(f"CREATE DATABASE store LOCATION '{tmp_path}/store'")
    hive = Hive(cluster="lab", spark=onetl.spark)
    writer = DBWriter(connection=hive, target="store.sales", options={"format": "parquet", "if_exists": "ignore"})
    assert facts(shop.run(writer=writer))["onetl/rows_written"] == 6
    assert "leaves an existing target alone" in shop.run(writer=writer).failed["copy"]
    assert onetl.spark.table("store.sales").count() == 6
    back = shop.reader(connection=hive, source="store.sales")
    assert facts(shop.run(IncrementalStrategy(), back))["onetl/rows_written"] == 6


def test_a_timeout_cancels_the_job(postgres, tmp_path, monkeypatch):
    shop = Shop(postgres, resource(tmp_path, timeout=600))
    shop.sql("CREATE VIEW slow AS SELECT id, sold FROM sales, pg_sleep(600)")
    with out_of_time_once(lambda: shop.sql(f"SELECT pid {STALLED}"), monkeypatch):
        assert "its timeout of 600 s" in shop.run(reader=shop.reader(None, source="public.slow")).failed["copy"]
    shop.sql(f"SELECT pg_terminate_backend(pid) {STALLED}")
    assert shop.copied() == []


def test_a_transform_that_returns_nothing_is_named(shop):
    failure = shop.run(IncrementalStrategy(), transform=lambda frame: None).failed["copy"]
    assert "transform must return a DataFrame, not NoneType" in failure
    assert shop.mark() is None


def test_passwords_in_extra_and_in_debug_logs_are_hidden(postgres, onetl, caplog):
    for name in ("py4j", "onetl"):
        caplog.set_level(logging.DEBUG, name)
    good = connect(postgres, onetl, extra={"sslpassword": "extra-Pa55"})
    bad = connect(postgres, onetl, password="wrong-Pa55")
    findings = onetl.check(good, bad)
    assert [finding.ok for finding in findings] == [True, False]
    assert "password authentication failed" in findings[1].detail
    assert "'sslpassword': '***'" in caplog.text
    assert "Command to send" in caplog.text
    assert "Pa55" not in caplog.text + str(findings)
    assert postgres.password not in caplog.text


def test_a_password_that_the_jvm_prints_is_hidden(shop, capsys):
    outcome = shop.run(
        transform=lambda frame: frame.selectExpr(f"int(raise_error('no {shop.postgres.password}')) AS id")
    )
    assert "no ***" in outcome.failed["copy"]
    printed = [outcome.log]
    wait_until(
        lambda: printed.append(capsys.readouterr().err) or re.search(r"TaskSetManager.*no \*\*\*", "".join(printed))
    )
    assert shop.postgres.password not in outcome.everything + "".join(printed)


def test_resources_share_one_spark_and_keep_their_own_sql_settings(onetl, tmp_path):
    assert resource(tmp_path / "elsewhere").spark is onetl.spark
    other = resource(tmp_path, config={"spark.sql.shuffle.partitions": 3}).spark
    assert other.sparkContext is onetl.spark.sparkContext
    assert [spark.conf.get("spark.sql.shuffle.partitions") for spark in (other, onetl.spark)] == ["3", "2"]
    assert onetl.spark.conf.get("spark.driver.bindAddress") == "127.0.0.1"
    with pytest.raises(OnetlError, match=r"already runs in this process with another spark\.master"):
        _ = resource(tmp_path, master="local[1]").spark


def test_a_listener_that_py4j_drops_does_not_call_spark_which_would_deadlock(shop):
    facts(shop.run())
    spark = mock.Mock()
    SparkMetricsListener(spark=spark)
    assert spark.mock_calls == []


def test_transfers_in_several_threads_leave_stdout_as_it_was(shop, onetl, monkeypatch):
    both_reading, stdout, turns = threading.Barrier(2, timeout=60), sys.stdout, threading.Lock()
    asked = []

    class Turns:
        def __enter__(self):
            asked.append(1)
            turns.acquire()

        def __exit__(self, *error):
            turns.release()

    # onETL redirects stdout around this call. The first thread stays inside until the second waits for its turn.
    monkeypatch.setattr(writers, "_redirecting", Turns())
    monkeypatch.setattr(type(onetl.spark.range(1)), "printSchema", lambda frame: wait_until(lambda: len(asked) == 2))

    def meet(frame):
        both_reading.wait()
        return frame

    def copy(name):
        writer = shop.writer(target=f"public.{name}")
        onetl.transfer(rs.AssetExecutionContext(name), shop.reader(None), writer, transform=meet)

    with ThreadPoolExecutor() as threads:
        list(threads.map(copy, ["one", "two"]))
    assert (asked, sys.stdout) == ([1, 1], stdout)


def test_an_async_body_runs_two_incremental_transfers_at_once(shop, onetl):
    both_reading = threading.Barrier(2, timeout=60)

    def meet(frame):
        both_reading.wait()
        return frame

    async def step(context, onetl):
        def copy(name, follow):
            reader = shop.reader(hwm=DBReader.AutoDetectHWM(name=name, expression=follow))
            writer, strategy = shop.writer(target=f"public.{name}"), IncrementalStrategy()
            return asyncio.to_thread(
                onetl.transfer, context, reader, writer, strategy=strategy, transform=meet, output=name
            )

        for result in await asyncio.gather(copy("by_id", "id"), copy("by_time", "sold")):
            yield result

    outcome = materialize([kit.multi_asset(step, [rs.AssetDef("by_id"), rs.AssetDef("by_time")])], {"onetl": onetl})
    found = [
        (facts(outcome, name)["onetl/rows_written"], facts(outcome, name)["onetl/hwm"]) for name in ("by_id", "by_time")
    ]
    assert found == [(6, 6), (6, "2030-05-07T00:00:00.000001")]
