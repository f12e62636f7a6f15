"""dlt's own features, through the plugin, read back from DuckDB, PostgreSQL and the filesystem."""

import csv
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated
from urllib.parse import parse_qs, urlsplit

import dlt
import pyarrow.parquet
import pydantic
import pytest
from dlt.common.configuration import configspec
from dlt.common.configuration.providers import EnvironProvider
from dlt.common.configuration.specs import BaseConfiguration
from dlt.sources.rest_api import rest_api_source
from dlt_site import Site, rows

from rivers_dlt import DltSourceAssets
from rivers_dlt.compat import memos

pytestmark = pytest.mark.slow


@pytest.fixture(params=["duckdb", "postgres"])
def database(request, site):
    """A site, and a function that gives a query's rows as text."""
    if request.param == "duckdb":
        return site, lambda query: [tuple("" if v is None else str(v) for v in row) for row in site.sql(query)]
    postgres = request.getfixturevalue("postgres")
    return Site(site.folder, destination=dlt.destinations.postgres(postgres.url)), postgres.sql


def test_each_write_disposition_gives_its_table_and_says_what_it_counts(database):
    site, sql = database

    def orchard(data):
        def resource(name, disposition, **hints):
            return dlt.resource(data, name=name, write_disposition=disposition, **hints)

        return [
            resource("appended", "append"),
            resource("replaced", "replace"),
            resource("by_key", "merge", primary_key="id"),
            resource("by_day", "merge", merge_key="day"),
            resource("history", {"disposition": "merge", "strategy": "scd2"}),
            resource("skipped", "skip"),
        ]

    site.load(orchard([*rows(1, 2, day="mon"), *rows(3, day="tue")]))
    second = orchard([*rows(1, day="mon"), *rows(4, day="mon")])
    outcome = site.run(second)
    assert outcome.failed == {}

    def ids(table):
        return [int(number) for (number,) in sql(f"SELECT id FROM raw.{table} ORDER BY id")]

    assert ids("appended") == [1, 1, 2, 3, 4]
    assert ids("replaced") == ids("history WHERE _dlt_valid_to IS NULL") == [1, 4]
    assert ids("by_key") == ids("history") == [1, 2, 3, 4]
    assert ids("by_day") == [1, 3, 4]
    assert sql("SELECT table_name FROM information_schema.tables WHERE table_name = 'skipped'") == []
    assert set(outcome.observed) == {"skipped"} != outcome.observed.keys() & outcome.materialized.keys()
    for name in ("by_key", "history"):
        assert "not rows in the table" in outcome.materialized[name]["dlt/rows_meaning"]
    assert "scd2" in outcome.materialized["history"]["dlt/write_disposition"]


def test_nesting_dynamic_tables_models_and_transformers_arrive(database):
    site, sql = database

    class Tree(pydantic.BaseModel):
        id: int
        height: float | None = None

    @dlt.source(max_table_nesting=1, root_key=True)
    def grove():
        deep = [{"id": 1, "branches": [{"leaves": [1, 2]}]}]
        plots = dlt.resource(rows(1, 2), name="plots", selected=False)

        @dlt.transformer(data_from=plots)
        def fences(plot):
            yield {"id": plot["id"] * 10}

        @dlt.transformer(parallelized=True)
        def gates(plot):
            return {"id": plot["id"] * 100}

        @dlt.resource(parallelized=True)
        def wells():
            yield from rows(1, 2, 3)

        @dlt.resource
        async def ponds():
            yield {"id": 9}

        return [
            dlt.resource(deep, name="shallow"),
            dlt.resource(deep, name="flat", max_table_nesting=0),
            dlt.resource(
                [*rows(1, 2, kind="Pear"), *rows(3, kind="Fig")], name="fruit", table_name=lambda r: r["kind"]
            ),
            dlt.resource([{"id": "7"}], name="trees", columns=Tree),
            *(plots, fences, dlt.resource(rows(3, 4), name="paths") | gates, wells, ponds),
        ]

    found = site.load(grove)
    assert {name.removeprefix("grove_"): each["dlt/row_counts"] for name, each in found.items()} == {
        "shallow": {"shallow": 1, "shallow__branches": 1},
        "flat": {"flat": 1},
        "fruit": {"pear": 2, "fig": 1},
        "trees": {"trees": 1},
        "fences": {"fences": 2},
        "gates": {"gates": 2},
        "wells": {"wells": 3},
        "ponds": {"ponds": 1},
    }
    for metadata in found.values():
        for table, count in metadata["dlt/row_counts"].items():
            assert sql(f"SELECT count(*) FROM raw.{table}") == [(str(count),)]
    assert json.loads(sql("SELECT leaves FROM raw.shallow__branches WHERE _dlt_root_id IS NOT NULL")[0][0]) == [1, 2]
    assert sql("SELECT id + 1, height FROM raw.trees") == [("8", "")]
    assert sql("SELECT sum(id) FROM raw.fences UNION ALL SELECT sum(id) FROM raw.gates") == [("30",), ("700",)]
    assert sql("SELECT table_name FROM information_schema.tables WHERE table_name IN ('plots', 'paths')") == []


def test_a_new_machine_takes_the_cursor_from_the_destination_and_so_does_a_stale_one(database):
    site, sql = database
    ids = [1]

    @dlt.resource
    def hives(after=dlt.sources.incremental("id")):  # noqa: B008
        yield rows(*ids)

    for machine in ("here", "there", "here"):
        ids.append(len(ids) + 1)
        site.on(machine).load(hives)
    assert sql("SELECT id FROM raw.hives ORDER BY id") == [("1",), ("2",), ("3",), ("4",)]


def test_the_filesystem_gets_each_file_format_with_true_counts(tmp_path):
    site = Site(tmp_path, destination=dlt.destinations.filesystem(str(tmp_path / "lake")))
    kinds = ("jsonl", "csv", "parquet")
    source = [
        dlt.resource(rows(1, 2, a="x"), name=f"as_{kind}", file_format=kind, write_disposition="replace")
        for kind in kinds
    ]
    site.load(source)
    assert {each["dlt/rows_loaded"] for each in site.on("there").load(source).values()} == {2}
    [as_jsonl], [as_csv], [as_parquet] = ((tmp_path / "lake/raw" / f"as_{kind}").iterdir() for kind in kinds)
    assert [json.loads(line)["id"] for line in gzip.decompress(as_jsonl.read_bytes()).splitlines()] == [1, 2]
    assert [row["id"] for row in csv.DictReader(gzip.decompress(as_csv.read_bytes()).decode().splitlines())] == [
        "1",
        "2",
    ]
    assert pyarrow.parquet.read_table(as_parquet)["id"].to_pylist() == [1, 2]


def test_a_destination_of_your_own_gets_the_rows(tmp_path):
    received = []
    sink = dlt.destination(lambda items, table: received.extend(items), name="sink")
    found = Site(tmp_path, destination=sink).load(dlt.resource(rows(1, 2), name="eggs"))
    assert (found["eggs"]["dlt/rows_loaded"], received) == (2, rows(1, 2))


@configspec
class BarnSettings(BaseConfiguration):
    stalls: int = None


def test_config_and_secrets_are_injected_and_a_resource_needs_them_only_when_it_runs(site, monkeypatch):
    monkeypatch.setenv("SOURCES__BUILDINGS__STALLS", "2")
    schema = dlt.Schema("barn")

    @dlt.source(section="buildings", spec=BarnSettings, schema=schema)
    def barn(stalls=dlt.config.value):
        dlt.current.source_schema().merge_hints({"not_null": ["door"]})
        return horses(stalls)

    @dlt.resource(standalone=True, section="buildings")
    def horses(count, key: str = dlt.secrets.value):
        yield rows(*range(count), door=key[::-1], source=dlt.current.source().name)

    loader = DltSourceAssets(barn)
    monkeypatch.setenv("SOURCES__BUILDINGS__KEY", "rusty-key")
    site.load(loader)
    assert site.sql("SELECT id, door, source FROM raw.horses") == [(0, "yek-ytsur", "barn"), (1, "yek-ytsur", "barn")]
    assert ("door", "VARCHAR", "NO") in [column[:3] for column in site.sql("DESCRIBE raw.horses")]


def test_a_broken_contract_names_resource_and_column_and_blocks_nothing(site):
    goats = rows(1)

    @dlt.source(schema_contract={"columns": "freeze"})
    def herd():
        @dlt.resource(table_name="animals")
        def kids(after=dlt.sources.incremental("id")):  # noqa: B008
            yield goats

        loose = dlt.resource(goats, name="loose", schema_contract={"columns": "discard_row"})
        return kids, loose

    site.load(dlt.resource(rows(1), name="first"))  # so that the herd's state goes into a package of its own
    site.load(herd)
    goats += rows(2, horns=True)
    outcome = site.run(herd, options={"gate": "never"})
    assert set(outcome.materialized) == {"herd_loose"}
    assert "- herd_kids: " in outcome.failed["herd_kids"]
    assert "horns" in outcome.failed["herd_kids"]
    assert '"value":1}' in outcome.materialized["herd_loose"]["dlt/rows_loaded"]
    assert list((site.folder / "here/farm/rejected").glob("*/animals.*"))
    del goats[1]["horns"]
    site.load(herd, "herd_kids")
    assert site.column("animals") == [1, 2]


def test_a_row_that_fails_its_model_names_resource_and_column(site):
    class Goat(pydantic.BaseModel):
        weight: int

    failure = site.run(dlt.resource([{"weight": "heavy"}], name="goats", columns=Goat)).failed["goats"]
    assert "- goats: " in failure
    assert "weight" in failure


def test_single_rows_keep_their_order_and_their_table(site):
    @dlt.resource
    def moving():
        yield from rows(*range(1500))
        yield dlt.mark.with_table_name({"id": -1}, "marked")
        yield from rows(1500, 1501)
        dlt.current.resource().apply_hints(table_name="moved")
        yield from rows(1, 2)
        yield rows(3)

    assert site.load(moving)["moving"]["dlt/row_counts"] == {"moving": 1502, "marked": 1, "moved": 3}
    assert site.sql("SELECT id FROM raw.moving") == [(number,) for number in range(1502)]
    assert site.column("moved") == [1, 2, 3]


def test_a_rest_api_is_paged_authenticated_and_bounded_to_the_partition(site, monkeypatch):
    harvests = [{"id": day * 3 + n, "at": f"2025-03-0{day}T0{n}:00:00Z"} for day in (1, 2, 3) for n in range(3)]
    asked = []

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            query = {key: value for key, [value] in parse_qs(urlsplit(self.path).query).items()}
            asked.append((self.headers["Authorization"], query["since"]))
            found = [row for row in harvests if row["at"] >= query["since"]][int(query["offset"]) :][:2]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": found}).encode())

        def log_message(self, *_):
            pass

    def source():
        endpoint = {
            "params": {"since": "{incremental.start_value}"},
            "incremental": {"cursor_path": "at", "initial_value": "2025-01-01T00:00:00Z"},
            "paginator": {"type": "offset", "limit": 2, "total_path": None},
            "data_selector": "data",
        }
        client = {"base_url": f"http://127.0.0.1:{server.server_port}", "auth": {"token": dlt.secrets["field_token"]}}
        resource = {"name": "harvests", "endpoint": endpoint, "primary_key": "id", "write_disposition": "merge"}
        return rest_api_source({"client": client, "resources": [resource]}, name="field")

    monkeypatch.setenv("FIELD_TOKEN", "open-sesame")
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site.load(source, partition="2025-03-02")
        assert site.column("harvests") == [6, 7, 8]
        assert set(asked) == {("Bearer open-sesame", "2025-03-02T00:00:00Z")}
        site.load(source)
        server.shutdown()
    assert site.column("harvests") == list(range(3, 12))


def test_a_setting_whose_type_cannot_be_hashed_is_still_looked_up(monkeypatch):
    memos.install()
    monkeypatch.setenv("FARM__GATE", "north")
    assert EnvironProvider().get_value("gate", Annotated[str, []], None, "farm") == ("north", "FARM__GATE")
