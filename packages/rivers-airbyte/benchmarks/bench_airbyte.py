"""Loading a large workspace and noticing a short job, on the tests' stand-in; and the memory that a connector needs."""

import sys
import tempfile
from pathlib import Path

from harness import OURS, PEERS, measure, report, side_by_side

TESTS = Path(__file__).parent.parent / "tests"
sys.path.insert(0, str(TESTS))

from airbyte_stand_in import StandIn  # noqa: E402

ROUND_TRIP = 0.02
PYTHONS = {"ours": (OURS, {}), "bundled": (PEERS, {"RIVERS_INTEGRATIONS_DISABLE": "*"})}

# Each program prints its seconds last. They include importing the integration, but not starting rivers.
WORKSPACE = """
import sys, time, rivers
started = time.perf_counter()
from rivers.integrations.airbyte import AirbyteResource
airbyte = AirbyteResource()
if hasattr(airbyte, "workspace_assets"):
    assets = airbyte.workspace_assets()
else:  # the bundled integration cannot list a workspace, so it is given the ids
    assets = [airbyte.connection_asset(airbyte.get_connection(key)) for key in sys.argv[1:]]
assert len(assets) == len(sys.argv) - 1
print(time.perf_counter() - started)
"""

SHORT_JOB = """
import sys, time, rivers as rs
from rivers.integrations.airbyte import AirbyteResource
airbyte = AirbyteResource()
step = airbyte.connection_asset(airbyte.get_connection(sys.argv[1]))
repo = rs.CodeRepository(assets=[step], resources={"airbyte": airbyte})
repo.resolve()
started = time.perf_counter()
assert repo.materialize().success
print(time.perf_counter() - started)
"""

CONNECTOR = """
import sys, dlt, rivers as rs
from rivers_airbyte import connector_source
from rivers_dlt import DltSourceAssets
fields = {"id": {"type": "integer"}, "port": {"type": "string"}, "tons": {"type": "number"}, "seen": {"type": "string"}}
config = {"count": int(sys.argv[2]), "streams": [{"name": "boats", "json_schema": {"properties": fields}}]}
boats = DltSourceAssets(connector_source([sys.executable, sys.argv[1]], config, name="port"))
pipeline = dlt.pipeline("port", "pipelines", destination="duckdb", dataset_name="raw")
"""

EXTRACT = """
[metrics] = pipeline.extract(boats.source).metrics.values()
assert metrics[0]["table_metrics"]["boats"].items_count == config["count"]
"""

LOAD = """
@boats.assets()
def load(context):
    yield from boats.load(context, pipeline)

assert rs.CodeRepository(assets=[load]).materialize().success
with pipeline.sql_client() as client:
    assert client.execute_sql("SELECT count(*) FROM boats") == [(config["count"],)]
"""


def compare(server, program, arguments, repeats):
    """The seconds that each contender takes, and the requests that it makes."""
    requests = {}
    settings = {f"AIRBYTE_{name.upper()}": value for name, value in server.settings().items()}

    def contender(name):
        def run():
            python, env = PYTHONS[name]
            server.exchanges.clear()
            with tempfile.TemporaryDirectory() as folder:
                done = measure(
                    [python, "-c", program, *arguments], env=settings | env | {"RUST_LOG": "off"}, cwd=folder
                )
            requests[name] = len(server.exchanges)
            return float(done.output.split()[-1])

        return run

    server.latency = ROUND_TRIP
    return side_by_side({name: contender(name) for name in PYTHONS}, repeats), requests


def workspace():
    with StandIn().serving() as server:
        streams = [f"table_{number}" for number in range(10)]
        keys = [server.add_connection(f"Line {number}", streams, prefix=f"l{number}_") for number in range(230)]
        seconds, requests = compare(server, WORKSPACE, keys, repeats=3)
    ours, bundled = seconds["ours"], seconds["bundled"]
    work = f"Loading 230 connections of 10 streams, {ROUND_TRIP * 1000:.0f} ms away"
    yield work, f"{ours:.2f} s", f"bundled {bundled:.2f} s", f"{bundled / ours:.1f}x", "2x", bundled >= 2 * ours
    ours, bundled = requests["ours"], requests["bundled"]
    yield "Requests for that", ours, f"bundled {bundled}", f"{bundled / ours:.0f}x", "at most 20", ours <= 20


def short_job():
    with StandIn().serving() as server:
        server.next_job = {"seconds": 1}
        seconds, _ = compare(server, SHORT_JOB, [server.add_connection()], repeats=1)
    ours, bundled = seconds["ours"], seconds["bundled"]
    work = "A run whose job takes 1 s, default settings"
    yield work, f"{ours:.2f} s", f"bundled {bundled:.2f} s", f"{bundled / ours:.1f}x", "under 2 s", ours < 2


def connector_memory():
    def run(program, count):
        with tempfile.TemporaryDirectory() as folder:
            command = [OURS, "-c", CONNECTOR + program, TESTS / "airbyte_scripted_connector.py", str(count)]
            return measure(command, env={"RUNTIME__DLTHUB_TELEMETRY": "false"}, cwd=folder, memory="own")

    for work, program in (("read from a scripted connector", EXTRACT), ("read and loaded into DuckDB", LOAD)):
        small, large = run(program, 100_000), run(program, 1_000_000)
        growth = large.peak_mb / small.peak_mb
        yield (
            f"Memory for 1,000,000 records {work}",
            f"{large.peak_mb:.0f} MB, {large.seconds:.0f} s",
            f"100,000 records {small.peak_mb:.0f} MB, {small.seconds:.0f} s",
            f"{growth:.2f}x",
            "flat",
            growth < 1.1,
        )


if __name__ == "__main__":
    report([workspace, short_job, connector_memory])
