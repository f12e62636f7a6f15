"""Outputs: their names, lineage and metadata."""

import json

import dlt
import pyarrow as pa
import pytest
import rivers as rs
from dlt.common.configuration.exceptions import ConfigFieldMissingException
from dlt_site import rows
from rivers.integrations.duckdb import DuckDBIOHandler, DuckDBResource

from rivers_dlt import DltSourceAssets, output_def
from rivers_integration_kit.testing import materialize


@dlt.source(name="Dairy")
def dairy():
    @dlt.resource(name="OrderLines", columns={"id": {"data_type": "bigint", "description": "The line"}})
    def order_lines():
        yield rows(1, 2, tags=["fresh"])

    @dlt.transformer(data_from=order_lines, selected=False)
    def relay(lines):
        yield lines

    @dlt.transformer(data_from=relay, table_name="Crates")
    def packing(lines):
        yield lines

    return order_lines, relay, packing


def test_outputs_are_named_as_in_the_bundled_integration_and_say_where_their_table_is(site):
    lines, packing = DltSourceAssets(dairy, pipeline=site.pipeline(dataset_name="RawData")).output_defs
    assert (lines.name, packing.name, lines.kinds) == ("Dairy_OrderLines", "Dairy_packing", ["dlt"])
    assert packing.metadata == {
        "dlt/parent": "Dairy_OrderLines",
        "dlt/resource": "packing",
        "dlt/table": "Crates",
        "table/database": "farm",
        "table/schema": "raw_data",
        "table/name": "crates",
        "table/pattern": "raw_data.crates__*",
        "duckdb/schema": "raw_data",
        "duckdb/table": "crates",
    }
    assert not site.file.exists()


def test_a_postgres_pipeline_needs_no_credentials_to_name_its_tables(site):
    long = dlt.resource(rows(1), name="x" * 80)
    [output] = DltSourceAssets(long, pipeline=site.pipeline(destination="postgres")).output_defs
    assert (output.metadata["table/schema"], len(output.metadata["table/name"])) == ("raw", 63)
    assert "duckdb/table" not in output.metadata


def test_a_transformer_depends_on_its_nearest_ancestor_with_an_output(site):
    def renamed(resource):
        return output_def(resource, name=resource.name.lower(), metadata={"table/name": "mine"})

    loader = DltSourceAssets(dairy, renamed)
    assert loader.output_defs[0].metadata["table/name"] == "mine"
    for _ in range(2):
        topology = json.loads(site.run(loader).repo.storage.kv_get("graph_topology:default"))
        assert [sorted(edge) for edge in topology["edges"]] == [["orderlines", "packing"]]


def test_a_downstream_asset_reads_the_table_with_no_keys_set_by_hand(site):
    handler = DuckDBIOHandler(resource=DuckDBResource(database=str(site.file)))
    loader, pipeline, seen = DltSourceAssets(dairy), site.pipeline(dataset_name="RawData"), []

    @loader.assets(io_handler=handler)
    def raw(context):
        yield from loader.load(context, pipeline)

    @rs.Asset
    def report(Dairy_OrderLines: pa.Table):
        seen.extend(Dairy_OrderLines["id"].to_pylist())
        return rs.Materialization()

    assert materialize([raw, report]).failed == {}
    assert seen == [1, 2]


def test_a_materialization_has_the_load_its_counts_and_its_columns(site):
    outcome = site.load(dairy, "Dairy_OrderLines")["Dairy_OrderLines"]
    assert [(outcome["dlt/load_id"],)] == site.sql("SELECT load_id FROM raw._dlt_loads")
    assert (outcome["dlt/dataset"], outcome["dlt/table"], outcome["dlt/rows_loaded"]) == ("raw", "order_lines", 2)
    assert outcome["dlt/row_counts"] == {"order_lines": 2, "order_lines__tags": 2}
    assert outcome["dlt/columns"]["order_lines"] == {"id": "bigint", "_dlt_load_id": "text", "_dlt_id": "text"}
    assert b"The line" in bytes(outcome["rivers/schema"]["ipc_bytes"])
    assert site.column("crates") == []


def test_a_bare_resource_or_a_list_continues_where_plain_dlt_stopped(site):
    ids = [1]

    @dlt.resource
    def hens(after=dlt.sources.incremental("id")):  # noqa: B008
        yield rows(*ids)

    site.pipeline().run(hens)
    ids.append(2)
    assert set(site.load(hens)) == {"hens"}
    ids.append(3)
    assert set(site.load([hens, dlt.resource(rows(7), name="ducks")])) == {"hens", "ducks"}
    assert (site.column("hens"), site.column("ducks")) == ([1, 2, 3], [7])


def test_load_takes_another_source_and_the_arguments_of_run(site):
    other = dlt.resource(rows(5), name="hens")
    found = site.load(dlt.resource(rows(1), name="hens"), source=other, dataset_name="spare", table_name="birds")
    assert site.sql("SELECT id FROM spare.birds") == [(5,)]
    assert (found["hens"]["dlt/dataset"], found["hens"]["dlt/table"]) == ("spare", "birds")
    assert "no resource geese" in site.run(dlt.resource(rows(1), name="geese"), source=other).failed["geese"]
    assert "dataset_nmae" in site.run(other, dataset_nmae="x").failed["hens"]


def test_what_cannot_be_defined_is_refused_with_its_cause(site):
    @dlt.source
    def locked(password=dlt.secrets.value):
        return dlt.resource(rows(1), name="hens")

    with pytest.raises(TypeError, match=r"Wrap plain data in dlt\.resource"):
        DltSourceAssets(rows(1))
    with pytest.raises(ValueError, match="OrderLines and the resource packing both get"):
        DltSourceAssets(dairy, lambda resource: output_def(resource, name="same"))
    with pytest.raises(ValueError, match="no selected resource"):
        DltSourceAssets(dairy().with_resources())
    with pytest.raises(TypeError, match=r"dlt\.pipeline"):
        DltSourceAssets(dairy, pipeline="farm")
    with pytest.raises(TypeError, match="by name, as pipeline="):
        DltSourceAssets(dairy, site.pipeline())
    with pytest.raises(ConfigFieldMissingException) as missing:
        DltSourceAssets(locked)
    assert "argument of the resource" in missing.value.__notes__[0]


def test_a_load_into_another_dataset_than_the_outputs_name_is_refused(site):
    loader = DltSourceAssets(dlt.resource(rows(1), name="hens"), pipeline=site.pipeline(dataset_name="planned"))
    assert "defined for the dataset farm.planned, but this load would go to farm.raw" in site.run(loader).failed["hens"]
    seen, pipeline = DltSourceAssets(dlt.resource(rows(1), name="hens")), site.pipeline()

    @seen.assets()
    def step(context):
        yield from seen.load(context, pipeline, dataset_name="spare")

    assert "would go to farm.spare" in materialize([step]).failed["hens"]
    assert site.sql("SELECT count(*) FROM duckdb_tables()") == [(0,)]
    site.load(loader, partition="2025-03-01", dataset_name="day_20250301")
    assert site.sql("SELECT id FROM day_20250301.hens") == [(1,)]


def test_an_output_says_when_a_function_chooses_its_tables_until_they_are_listed(site):
    events = dlt.resource(rows(1), name="events", table_name=lambda row: "clicks")
    [unknown] = DltSourceAssets(events, pipeline=site.pipeline()).output_defs
    assert (unknown.metadata["table/pattern"], "table/name" in unknown.metadata) == ("raw.*", False)
    assert "A function chooses the tables of events" in unknown.metadata["table/unknown"]
    listed = DltSourceAssets(events, lambda each: output_def(each, metadata={"table/pattern": "raw.clicks"}))
    assert listed.output_defs[0].metadata == {"table/pattern": "raw.clicks"}
    [homeless] = DltSourceAssets(dlt.resource(rows(1), name="hens")).output_defs
    assert (homeless.metadata["table/pattern"], "pipeline=" in homeless.metadata["table/unknown"]) == (
        "*.hens__*",
        True,
    )
