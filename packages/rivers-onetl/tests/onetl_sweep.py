"""Each mode into each target, under a name of its own. As a program, it holds each at a seeded moment, to be killed."""

import itertools
import json
import os
import random
import sys
import threading
import traceback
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
from rivers_onetl.run.row_transfer import RowTransfer
from rivers_onetl.state.append_notes import AppendNotes
from rivers_onetl.state.marks import Mark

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


def moments(seed):
    """For each case, the note, write or mark that it stands still at. And the one that stops inside a write."""
    chance = random.Random(seed)
    stalled = chance.choice(CASES), chance.randint(1, ROWS)
    return {case: chance.randint(1, 10 if case.startswith(("batches", "snapshot")) else 6) for case in CASES}, stalled


def main(folder, postgres, seed):
    onetl, (left, (stalled, _)), still = resource(folder), moments(seed), threading.Semaphore(0)
    db = connect(postgres, onetl)

    def tick():
        if (case := threading.current_thread().name) in left:
            left[case] -= 1
            if not left[case]:
                still.release()
                threading.Event().wait()

    def around(owner, name):
        plain = getattr(owner, name)
        setattr(owner, name, lambda *arguments: (tick(), plain(*arguments), tick())[1])

    def run(case):
        transfer(onetl, db, folder, case)
        still.release()

    threading.excepthook = lambda failure: traceback.print_exception(failure.exc_value) or os._exit(1)
    for each in ((AppendNotes, "write"), (RowTransfer, "_write"), (Mark, "write")):
        around(*each)
    del left[stalled]
    for case in left:
        threading.Thread(target=run, args=(case,), name=case).start()
    for _ in left:
        still.acquire()
    run(stalled)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Postgres(**json.loads(sys.argv[2])), int(sys.argv[3]))
