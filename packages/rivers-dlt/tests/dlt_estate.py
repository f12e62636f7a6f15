"""A source with every write disposition, and a run of it that is broken at a chosen moment."""

import itertools
import multiprocessing.forkserver
import os
import signal
import sys
from datetime import date, timedelta
from unittest import mock

import dlt
import pyarrow as pa
from dlt.common.storages import FileStorage
from dlt.sources import incremental
from dlt_site import Site


def forking():
    """Processes that start with their imports done. The first caller's settings hold for all later ones."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["dlt", "duckdb", "pyarrow.parquet", "rivers_dlt", "rivers_integration_kit.testing"]
    )
    with mock.patch.dict(os.environ, PYTHONHASHSEED="0"):  # dlt goes through sets of tables
        multiprocessing.forkserver.ensure_running()
    return processes


def is_moment(event, arguments):
    """dlt moves a file at each of its steps, so those moves are the clock. Python's caches and the locks are not."""
    if event not in ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir"):
        return False
    path = os.fsdecode(arguments[0])
    if event == "os.mkdir" and os.path.isdir(path):
        return False
    return not os.path.isabs(path) or any(part in path for part in ("/here", "/lake"))


def events(newest):
    """All that the source has had so far. A later event of an id is its newer version."""
    return [{"id": at % 5, "at": at, "tags": [{"tag": at, "marks": [at]}]} for at in range(1, newest + 1)]


def estate(newest, merges, tick=lambda: None):
    def pages(found):
        for start in range(0, len(found), 2):
            tick()
            yield found[start : start + 2]

    def growing(name, shape=list, **hints):
        def read(after=incremental("at", 0, range_start="open")):  # noqa: B008
            yield from map(shape, pages([row for row in events(newest) if row["at"] > after.start_value]))

        return dlt.resource(read, name=name, **hints)

    def whole(name, disposition):
        return dlt.resource(lambda: pages(events(newest)[-3:]), name=name, write_disposition=disposition)

    appended = growing("appended")
    resources = [
        appended,
        dlt.transformer(lambda page: [{"at": row["at"]} for row in page], name="derived", data_from=appended),
        growing("arrow", lambda page: pa.table({"at": [row["at"] for row in page]})),
        growing("merged", write_disposition="merge", primary_key="id", columns={"at": {"dedup_sort": "desc"}}),
        growing("keyless", write_disposition="merge"),
        whole("replaced", "replace"),
    ]
    if merges:
        resources.append(whole("history", {"disposition": "merge", "strategy": "scd2"}))
    return dlt.source(lambda: resources, name="estate")


def day_of(number):
    return str(date(2025, 3, 1) + timedelta(days=number - 1))


def diary(tick=lambda: None):
    """For daily partitions. Each day has four events."""

    def daily(name):
        def read():
            number = (dlt.current.interval()[0].date() - date(2025, 3, 1)).days + 1
            for row in events(4 * number)[-4:]:
                tick()
                yield [row]

        return dlt.resource(read, name=name)

    appended = daily("appended")
    derived = dlt.transformer(lambda page: [{"at": row["at"]} for row in page], name="derived", data_from=appended)
    return dlt.source(lambda: [appended, derived, daily("other")], name="diary")


def site_of(folder, kind, url):
    if kind == "filesystem":
        return Site(folder, destination=dlt.destinations.filesystem(str(folder / "lake")))
    return Site(folder, destination=dlt.destinations.postgres(url) if kind == "postgres" else None)


def run_broken(folder, kind, url, newest, fault, moment, count, day=None):
    """Runs in a process of its own. Its jobs run one at a time and by name, so a moment is always the same one."""
    os.environ.setdefault("LOAD__PARALLELISM_STRATEGY", "sequential")
    listing = FileStorage.list_folder_files
    FileStorage.list_folder_files = lambda *arguments, **keywords: sorted(listing(*arguments, **keywords))
    clock = itertools.count(1)

    def cut():
        if fault == "cut" and next(clock) == moment:
            raise ConnectionError("the source went away")

    def hook(event, arguments):
        if fault != "cut" and is_moment(event, arguments):
            count.value = now = next(clock)
            if now == moment:
                os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(hook)
    source = diary(cut) if day else estate(newest, kind != "filesystem", cut)
    site_of(folder, kind, url).run(source, partition=day)
