import shutil
from datetime import datetime

import pytest
import rivers as rs
from onetl.connection import Hive, SparkLocalFS
from onetl.db import DBReader, DBWriter
from onetl.file import FileDFReader, FileDFWriter
from onetl.file.format import CSV, Parquet
from onetl.strategy import IncrementalStrategy
from onetl_site import connect, facts, fill, ids, needs_jdbc, run

from rivers_onetl import OnetlError
from rivers_onetl.plan.plan import plan

pytestmark = needs_jdbc

DAILY = rs.PartitionsDefinition.daily(start=datetime(2024, 3, 1))
SHOPS = ["north", "o'hara\\' OR '1'='1"]
VISITS = [
    (1, "2024-03-01 00:00:00", SHOPS[0]),
    (2, "2024-03-01 23:59:59.999999", SHOPS[1]),
    (3, "2024-03-02 00:00:00", SHOPS[0]),
    (4, "2024-03-03 00:00:00", SHOPS[1]),
]


@pytest.fixture
def db(postgres, onetl):
    rows = ", ".join(f"({id}, '{seen}', $${shop}$$)" for id, seen, shop in VISITS)
    postgres.sql(f"CREATE TABLE visits (id int, seen timestamp, shop text); INSERT INTO visits VALUES {rows}")
    return connect(postgres, onetl)


def context_of(definition, *keys):
    keys = [rs.PartitionKey.single(key) if isinstance(key, str) else rs.PartitionKey.multi(key) for key in keys]
    return rs.AssetExecutionContext("copy", partition=rs.PartitionContext(keys, definition))


def test_a_row_at_midnight_is_in_one_partition_and_each_partition_has_its_own_mark(db, postgres, onetl):
    hwm = DBReader.AutoDetectHWM(name="visits", expression="id")
    reader = DBReader(connection=db, source="public.visits", columns=["id"], where="id < 0 OR id > 0 -- all", hwm=hwm)
    writer = DBWriter(connection=db, target="public.copy")

    def body(context):
        return onetl.transfer(context, reader, writer, strategy=IncrementalStrategy(), partition_column="seen")

    days = ["2024-03-02", "2024-03-01"]
    assert [facts(run(onetl, body, partition=day, partitions_def=DAILY))["onetl/rows_written"] for day in days] == [
        1,
        2,
    ]
    assert ids(postgres, "copy") == [1, 2, 3]
    assert onetl.read_mark("visits", partition="2024-03-01").value == 2
    with pytest.raises(ValueError, match="multi_run"):
        body(context_of(DAILY, *days))


def test_partitions_that_filter_by_hand_cannot_share_a_mark(db, onetl):
    def body(context):
        hwm = DBReader.AutoDetectHWM(name="visits", expression="id")
        reader = DBReader(
            connection=db, source="public.visits", where=f"seen::date = '{context.partition_key}'", hwm=hwm
        )
        return onetl.transfer(context, reader, DBWriter(connection=db, target="public.copy"), strategy=strategy)

    strategy = IncrementalStrategy()
    facts(run(onetl, body, partition="2024-03-02", partitions_def=DAILY))
    assert "with another `where`" in run(onetl, body, partition="2024-03-01", partitions_def=DAILY).failed["copy"]


def test_a_key_stays_text_and_dimensions_and_backfills_read_exactly_their_rows(db, postgres, onetl):
    shops = rs.PartitionsDefinition.static_(SHOPS)
    both = rs.PartitionsDefinition.multi({"day": DAILY, "shop": shops})
    for number, (context, column, expected) in enumerate(
        [
            (context_of(shops, SHOPS[1]), "shop", [2, 4]),
            (context_of(DAILY, "2024-03-02", "2024-03-01"), "seen", [1, 2, 3]),
            (context_of(both, {"day": "2024-03-01", "shop": "north"}), {"day": "seen", "shop": "shop"}, [1]),
        ]
    ):
        reader, writer = (
            DBReader(connection=db, source="public.visits"),
            DBWriter(connection=db, target=f"public.t{number}"),
        )
        onetl.transfer(context, reader, writer, partition_column=column)
        assert ids(postgres, f"t{number}") == expected
    with pytest.raises(ValueError, match="name a column for each"):
        onetl.transfer(context, reader, writer, partition_column="seen")
    with pytest.raises(ValueError, match="needs a partitioned run"):
        onetl.transfer(rs.AssetExecutionContext("copy"), reader, writer, partition_column="seen")


def test_a_partition_of_files_replaces_only_a_target_of_its_own(onetl, tmp_path):
    fill(tmp_path, {"csv/visits.csv": "".join(f"{id},{seen}\n" for id, seen, _ in VISITS)})
    files = SparkLocalFS(spark=onetl.spark)
    reader = FileDFReader(connection=files, format=CSV(), source_path=tmp_path / "csv")

    def write(folder, if_exists):
        writer = FileDFWriter(connection=files, format=CSV(), target_path=folder, options={"if_exists": if_exists})
        onetl.transfer(context_of(DAILY, "2024-03-01"), reader, writer, partition_column="_c1")

    for if_exists in ("replace_entire_directory", "replace_overlapping_partitions"):
        with pytest.raises(ValueError, match="would delete the others"):
            write(tmp_path / "lake", if_exists)
    for folder in ("lake/2024/01/03", "lake/2024/03/011"):
        with pytest.raises(ValueError, match="would delete the others"):
            write(tmp_path / folder, "replace_entire_directory")
    write(tmp_path / "lake/2024/03/01", "replace_entire_directory")
    [part] = tmp_path.glob("lake/2024/03/01/part-*")
    assert [line[0] for line in part.read_text().splitlines()] == ["1", "2"]


@pytest.mark.parametrize("column", ["id", None])
def test_a_key_that_is_only_a_part_of_a_word_does_not_name_the_target(db, onetl, tmp_path, column):
    files, options = SparkLocalFS(spark=onetl.spark), {"if_exists": "replace_entire_directory"}
    writer = FileDFWriter(connection=files, format=CSV(), target_path="/data/v1/sales", options=options)
    context, reader = context_of(rs.PartitionsDefinition.static_(["1"]), "1"), DBReader(connection=db, source="a.b")
    with pytest.raises(ValueError, match="would delete the others"):
        onetl.transfer(context, reader, writer, partition_column=column)


@pytest.mark.parametrize("kept", ["seen", "1 AS one"])
@pytest.mark.parametrize("kind", ["files", "hive"])
def test_an_hour_does_not_replace_its_day_but_a_day_replaces_itself(db, onetl, tmp_path, kind, kept):
    options = {"if_exists": "replace_overlapping_partitions", "partitionBy": "day"}
    if kind == "hive":
        name = f"lake_{len(kept)}"
        onetl.spark.sql(f"CREATE DATABASE {name} LOCATION '{tmp_path}'")
        hive = Hive(cluster="lab", spark=onetl.spark)
        writer = DBWriter(connection=hive, target=f"{name}.lake", options=options | {"format": "parquet"})
    else:
        files = SparkLocalFS(spark=onetl.spark)
        writer = FileDFWriter(connection=files, format=Parquet(), target_path=tmp_path / "lake", options=options)

    def write(definition, key):
        onetl.transfer(
            context_of(definition, key),
            DBReader(connection=db, source="public.visits"),
            writer,
            partition_column="seen",
            transform=lambda frame: frame.selectExpr("id", kept, "date(seen) AS day"),
        )
        return sorted(row.id for row in onetl.spark.read.parquet(str(tmp_path / "lake")).collect())

    hourly = rs.PartitionsDefinition.hourly(start=datetime(2024, 3, 1))
    assert write(hourly, "2024-03-01T00:00") == [1]
    with pytest.raises(OnetlError, match="lake/day=2024-03-01, which may hold rows of other partitions"):
        write(hourly, "2024-03-01T23:00")
    assert write(hourly, "2024-03-02T00:00") == [1, 3]
    assert write(DAILY, "2024-03-01") == [1, 2, 3]


def test_a_partition_replaces_partitions_in_iceberg_only_in_a_table_of_its_own(onetl):
    from onetl.connection import Iceberg  # onETL cannot import it on our lowest pydantic

    # Iceberg's jar is not installed, so its connection is only declared. The refusal comes before any use of it.
    lake = Iceberg.model_construct(catalog_name="lake")
    reader = DBReader(connection=Hive(cluster="lab", spark=onetl.spark), source="raw.visits")
    options = Iceberg.WriteOptions(if_exists="replace_overlapping_partitions")
    shared, own = (
        DBWriter.model_construct(connection=lake, target=t, options=options) for t in ("a.t", "a.t_20240301")
    )
    day = context_of(DAILY, "2024-03-01")
    with pytest.raises(ValueError, match="in Iceberg it cannot be told"):
        onetl.transfer(day, reader, shared)
    assert plan(day, reader, own, None, None, None).replaces
    assert plan(rs.AssetExecutionContext("copy"), reader, shared, None, None, None).replaces


@pytest.mark.slow
def test_a_folder_whose_rows_the_source_has_lost_is_not_kept_in_silence(db, postgres, onetl, tmp_path):
    options = {"if_exists": "replace_overlapping_partitions", "partitionBy": ["day", "id"]}
    files, storage = SparkLocalFS(spark=onetl.spark), rs.Storage.memory()
    writer = FileDFWriter(connection=files, format=Parquet(), target_path=tmp_path / "lake", options=options)

    def write(name, where):
        def body(context):
            reader = DBReader(connection=db, source="public.visits", where=where)
            typed = lambda frame: frame.selectExpr("id", "seen", "date(seen) AS day")  # noqa: E731
            return onetl.transfer(context, reader, writer, partition_column="seen", transform=typed)

        return run(onetl, body, name=name, partition="2024-03-01", partitions_def=DAILY, storage=storage).failed

    assert write("first", "id = 1") == write("second", "id = 2") == {}
    postgres.sql("DELETE FROM visits WHERE id = 1")
    assert "no longer has rows for " + str(tmp_path / "lake/day=2024-03-01/id=1,") in write("first", "id = 1")["first"]
    shutil.rmtree(tmp_path / "lake/day=2024-03-01/id=1")
    assert write("first", "id = 1") == {}


@pytest.mark.slow
def test_a_day_that_is_selected_by_hand_is_not_appended_twice(db, postgres, onetl):
    def body(context):
        reader = DBReader(connection=db, source="public.visits", where=f"seen::date = '{context.partition_key}'")
        return onetl.transfer(context, reader, DBWriter(connection=db, target="public.copy"))

    for day in ("2024-03-01", "2024-03-02"):
        facts(run(onetl, body, partition=day, partitions_def=DAILY))
    assert "has appended its rows" in run(onetl, body, partition="2024-03-01", partitions_def=DAILY).failed["copy"]
    assert ids(postgres, "copy") == [1, 2, 3]
