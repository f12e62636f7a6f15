"""Loads pickled `DltSourceAssets` as a step, and sends itself a signal when dlt moves its nth file."""

import itertools
import os
import pickle
import sys
from pathlib import Path

import dlt
from dlt.common.storages import FileStorage

from rivers_integration_kit.testing import materialize


def load(port, disk, target):
    """`target` is PostgreSQL's URL, or DuckDB's file."""
    destination = (dlt.destinations.postgres if "://" in target else dlt.destinations.duckdb)(target)
    pipeline = dlt.pipeline("port", str(disk), destination=destination, dataset_name="raw")

    @port.assets()
    def step(context):
        yield from port.load(context, pipeline)

    return materialize([step])


def on_each_move(disk, action):
    """dlt records each stage of a package and of its jobs by renaming a file or a folder."""
    sys.addaudithook(lambda event, given: event == "os.rename" and str(disk) in str(given[0]) and action())


if __name__ == "__main__":
    disk, target, signal, nth = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    # Jobs run one at a time and by name, so the nth move is always the same one.
    os.environ["LOAD__PARALLELISM_STRATEGY"], listing = "sequential", FileStorage.list_folder_files
    FileStorage.list_folder_files = lambda *arguments, **keywords: sorted(listing(*arguments, **keywords))
    moves = itertools.count(1)
    on_each_move(disk, lambda: next(moves) == nth and os.kill(os.getpid(), signal))
    load(pickle.load(sys.stdin.buffer), disk, target)
    print(next(moves) - 1)
