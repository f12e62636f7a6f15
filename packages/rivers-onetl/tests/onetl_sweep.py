"""Each mode into each target, under a name of its own. As a program, it runs them all at once, to be killed."""

import itertools
import json
import random
import sys
import threading
from datetime import datetime
from pathlib import Path

import rivers as rs
from onetl.connection import SparkLocalFS
from onetl.db import DBReader, DBWriter
from onetl.file import FileDFWriter
from onetl.file.format import Parquet
from onetl.strategy import IncrementalBatchStrategy, IncrementalStrategy, SnapshotBatchStrategy
from onetl_site import connect, resource

from rivers_integration_kit.testing import Postgres

ROWS = 90
MODES = {
    "incremental": {"strategy": IncrementalStrategy()},
    "batches": {"strategy": IncrementalBatchStrategy(step=45)},
    "partition": {"partition_column": "sold"},
    "snapshot": {"strategy": SnapshotBatchStrategy(step=45)},
    "replace": {},
}
CASES = [f"{mode}_{target}" for mode, target in itertools.product(MODES, ["table", "files"])]
DAY = rs.PartitionContext([rs.PartitionKey.single("2030-05-01")], rs.PartitionsDefinition.daily(datetime(2030, 5, 1)))


def transfer(onetl, db, folder, case):
    mode, target = case.split("_")
    hwm = DBReader.AutoDetectHWM(name=case, expression="id") if "strategy" in MODES[mode] else None
    tasks = {"numPartitions": 3, "partitionColumn": "id", "partitioningMode": "mod"}
    reader = DBReader(connection=db, source=f"public.of_{case}", hwm=hwm, options=tasks)
    if target == "table":
        options = {"if_exists": "replace_entire_table" if mode == "replace" else "append"}
        writer = DBWriter(connection=db, target=f"public.{case}", options=options)
    else:
        files = SparkLocalFS(spark=onetl.spark)
        options = {"if_exists": "replace_entire_directory" if mode == "replace" else "append"}
        writer = FileDFWriter(connection=files, format=Parquet(), target_path=folder / case, options=options)
    context = rs.AssetExecutionContext(case, partition=DAY if mode == "partition" else None)
    onetl.transfer(context, reader, writer, **MODES[mode])


if __name__ == "__main__":
    folder, postgres, seed = Path(sys.argv[1]), Postgres(**json.loads(sys.argv[2])), int(sys.argv[3])
    onetl = resource(folder)
    db = connect(postgres, onetl)

    def run(case):
        transfer(onetl, db, folder, case)
        (folder / f"{case}.done").touch()

    for case in random.Random(seed).sample(CASES, len(CASES)):
        threading.Thread(target=run, args=(case,)).start()
    sys.stdin.read()
