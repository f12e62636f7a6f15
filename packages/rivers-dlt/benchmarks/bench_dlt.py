"""Whole-process time and memory of loading into DuckDB, beside the integration that rivers bundles."""

import functools
import tempfile

from harness import OURS, PEERS, REPEATS, measure, report, side_by_side

# dlt imports SQLAlchemy wherever it is installed, which takes a while, and only the tests' environment has it.
SAME_IMPORTS = "import sys; sys.modules['sqlalchemy'] = None"
# The same program runs on both. It checks the table, in a connection that costs both the same.
PROGRAM = """
import sys
from datetime import UTC, datetime, timedelta

import dlt, duckdb, rivers as rs
from rivers.integrations.dlt import DltSourceAssets
from rivers.testing import memory_storage

shape, count, expected = sys.argv[1], int(sys.argv[2]), sys.argv[3]
assert (DltSourceAssets.__module__.split(".")[0] == "rivers_dlt") == (expected == "ours")


def dicts():
    first = datetime(2025, 1, 1, tzinfo=UTC)
    for n in range(count):
        at = (first + timedelta(seconds=n)).isoformat()
        yield {"id": n, "site": f"site {n % 977}", "kwh": n * 0.25, "valid": n % 3 == 0, "read_at": at}


def arrow():
    import pyarrow as pa

    for start in range(0, count, 50_000):
        ids = range(start, min(count, start + 50_000))
        yield pa.table({"id": pa.array(ids), "site": [f"site {n % 977}" for n in ids], "kwh": [n * 0.25 for n in ids]})


@dlt.source
def meters():
    return dlt.resource(globals()[shape], name="readings")


loader = DltSourceAssets(meters())


@loader.assets()
def raw(context):
    pipeline = dlt.pipeline("meters", pipelines_dir="state", destination="duckdb", dataset_name="raw")
    yield from loader.load(context, pipeline)


repo = rs.CodeRepository(assets=[raw])
repo.resolve(memory_storage())
repo.materialize()
with duckdb.connect("meters.duckdb") as database:
    assert database.sql("SELECT count(*), sum(id) FROM raw.readings").fetchall() == [(count, sum(range(count)))]
"""

# Many small resources, each with a cursor. `form` says how they become steps.
MANY = """
import sys

import dlt, duckdb, rivers as rs
from rivers.integrations.dlt import DltSourceAssets
from rivers.testing import memory_storage

form, count, expected = sys.argv[1], int(sys.argv[2]), sys.argv[3]
assert (DltSourceAssets.__module__.split(".")[0] == "rivers_dlt") == (expected == "ours")
if form == "no memos":
    import rivers_dlt.compat.memos

    rivers_dlt.compat.memos.install = lambda: None


@dlt.source
def meters():
    def readings(after=dlt.sources.incremental("id")):
        yield [{"id": n, "kwh": n * 0.25} for n in range(10)]

    return [dlt.resource(readings, name=f"meter_{n}") for n in range(count)]


pipeline = dlt.pipeline("meters", pipelines_dir="state", destination="duckdb", dataset_name="raw")
if form == "steps":
    assets = DltSourceAssets(meters(), pipeline=pipeline).resource_assets()
else:
    loader = DltSourceAssets(meters())

    @loader.assets()
    def raw(context):
        yield from loader.load(context, pipeline)

    assets = [raw]

repo = rs.CodeRepository(assets=assets)
repo.resolve(memory_storage())
repo.materialize()
with duckdb.connect("meters.duckdb") as database:
    tables = " UNION ALL ".join(f"FROM raw.meter_{n}" for n in range(count))
    assert database.sql(f"SELECT count(*) FROM ({tables})").fetchall() == [(10 * count,)]
"""


def load(who, shape, count, memory=None, program=PROGRAM):
    env = {"RUNTIME__DLTHUB_TELEMETRY": "false", "RIVERS_INTEGRATIONS_DISABLE": "" if who == "ours" else "*"}
    with tempfile.TemporaryDirectory() as folder:
        command = [OURS if who == "ours" else PEERS, "-c", SAME_IMPORTS + program, shape, str(count), who]
        return measure(command, env=env, cwd=folder, memory=memory)


def compare(work, shape, count, target, repeats=REPEATS):
    def seconds(who):
        return load(who, shape, count).seconds

    times = side_by_side({who: functools.partial(seconds, who) for who in ("ours", "bundled")}, repeats)
    gain = times["bundled"] / times["ours"]
    cells = f"{times['ours']:.2f} s", f"bundled {times['bundled']:.2f} s", f"{gain:.2f}x", f"{target}x"
    yield f"dlt: {work} into DuckDB", *cells, gain >= target


def small():
    yield from compare("10 dict rows", "dicts", 10, 1, repeats=max(REPEATS, 7))
    yield from compare("1,000 dict rows", "dicts", 1000, 1, repeats=max(REPEATS, 3))


def arrow():
    return compare("1,000,000 Arrow rows", "arrow", 1_000_000, 1, repeats=max(REPEATS, 5))


def dicts():
    return compare("100,000 dict rows", "dicts", 100_000, 3)


def million():
    return compare("1,000,000 dict rows", "dicts", 1_000_000, 5, repeats=1)


def of_many(**forms):
    def seconds(who, form):
        return load(who, form, 100, program=MANY).seconds

    return side_by_side({name: functools.partial(seconds, *form) for name, form in forms.items()})


def resources():
    times = of_many(one=("ours", "one"), steps=("ours", "steps"), bundled=("bundled", "one"))
    for form, work in (("one", "in one step"), ("steps", "with `resource_assets()`")):
        gain = times["bundled"] / times[form]
        cells = f"{times[form]:.2f} s", f"bundled {times['bundled']:.2f} s", f"{gain:.2f}x", "1x"
        yield f"dlt: 100 resources of 10 rows, {work}", *cells, gain >= 1
    cost = times["steps"] / times["one"]
    cells = f"{times['steps']:.2f} s", f"our one step {times['one']:.2f} s", f"{cost:.2f}x the time", "under 1.2x"
    yield "dlt: the cost of a step for each of those", *cells, cost < 1.2


def memos():
    times = of_many(on=("ours", "one"), off=("ours", "no memos"))
    saved = 1 - times["on"] / times["off"]
    cells = f"{times['on']:.2f} s", f"without {times['off']:.2f} s", f"{saved:.0%} saved", "5%"
    yield "dlt: 100 resources, with pure functions of dlt remembering their answers", *cells, saved >= 0.05


def memory():
    fewer, more = (load("ours", "dicts", count, memory="own").peak_mb for count in (100_000, 1_000_000))
    cells = f"{more:.0f} MB", f"100,000 rows {fewer:.0f} MB", f"{more / fewer:.2f}x", "flat (under 1.25x)"
    yield "dlt: memory at 1,000,000 dict rows", *cells, more / fewer < 1.25


if __name__ == "__main__":
    report([small, arrow, dicts, million, resources, memos, memory])
