"""Tide readings from CSV to Parquet, one day at a time. It needs Spark and Java, and no server.

Run `python onetl_tides.py`. It works in `.demo/` under the working directory.
"""

from datetime import datetime
from pathlib import Path

import rivers as rs
from onetl.connection import SparkLocalFS
from onetl.file import FileDFReader, FileDFWriter
from onetl.file.format import CSV, Parquet

from rivers_onetl import OnetlResource

FOLDER = Path(".demo").resolve()


@rs.Asset(partitions_def=rs.PartitionsDefinition.daily(start=datetime(2025, 1, 1)))
def tides(context: rs.AssetExecutionContext, onetl: OnetlResource):
    files = SparkLocalFS(spark=onetl.spark)
    reader = FileDFReader(connection=files, format=CSV(header=True), source_path=FOLDER / "gauges")
    writer = FileDFWriter(
        connection=files,
        format=Parquet(),
        target_path=FOLDER / "tides",
        options=FileDFWriter.Options(if_exists="replace_overlapping_partitions", partition_by="day"),
    )

    def typed(frame):
        return frame.selectExpr("harbour", "timestamp(taken) AS taken", "int(cm) AS cm", "date(taken) AS day")

    return onetl.transfer(context, reader, writer, transform=typed, partition_column="taken")


onetl = OnetlResource()
repo = rs.CodeRepository(assets=[tides], resources={"onetl": onetl})

if __name__ == "__main__":
    (FOLDER / "gauges").mkdir(parents=True, exist_ok=True)
    readings = ["Brest,2025-01-01 05:10:00,668", "Brest,2025-01-01 17:32:00,651", "Brest,2025-01-02 00:00:00,160"]
    (FOLDER / "gauges/brest.csv").write_text("\n".join(["harbour,taken,cm", *readings]))
    for day in ("2025-01-01", "2025-01-02"):
        repo.materialize(partition_key=rs.PartitionKey.single(day))
    onetl.spark.read.parquet(str(FOLDER / "tides")).groupBy("day").count().orderBy("day").show()
