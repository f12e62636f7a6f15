"""The options of a write disposition mean what they mean in plain dlt."""

from datetime import UTC, datetime

import dlt
import pytest
from dlt_site import rows

from rivers_dlt import DltSourceAssets

SINCE_1_34 = pytest.mark.skipif(not hasattr(dlt.Pipeline, "schema_dataset_names"), reason="needs dlt 1.34")


def broken():
    return dlt.resource(rows(0), name="broken").add_map(lambda row: 1 // row["id"])


@pytest.mark.parametrize("neighbours", [list, lambda: [broken()]], ids=["alone", "packed again"])
def test_scd2_keeps_its_boundary(site, neighbours):
    boundary = datetime(2024, 5, 6, tzinfo=UTC)
    scd2 = {"disposition": "merge", "strategy": "scd2", "boundary_timestamp": boundary}
    outcome = site.run([dlt.resource(rows(1), name="hens", write_disposition=scd2), *neighbours()])
    assert list(outcome.materialized) == ["hens"]
    assert site.column("hens", "epoch(_dlt_valid_from)") == [boundary.timestamp()]


@SINCE_1_34
def test_a_merge_that_is_packed_again_keeps_its_placeholders(site):
    merge = {"disposition": "merge", "source_filter": "id > {least}", "extra_placeholders": {"least": 1}}
    hens = dlt.resource(rows(1, 2), name="hens", primary_key="id", write_disposition=merge)
    assert list(site.run([hens, broken()]).failed) == ["broken"]
    assert site.column("hens") == [2]


@pytest.mark.parametrize(
    ("disposition", "expected"),
    [
        ("replace", [1, 2, 3]),
        ({"disposition": "replace"}, [3]),
        pytest.param({"disposition": "replace", "exclude_resource_state": False}, [1, 2, 3], marks=SINCE_1_34),
    ],
    ids=["word", "dict", "dict that resets"],
)
def test_a_replace_forgets_its_cursor_when_plain_dlt_does(site, disposition, expected):
    def eggs(name, *ids):
        cursor = dlt.sources.incremental("id")
        return dlt.resource(rows(*ids), name=name, write_disposition=disposition, incremental=cursor)

    for ids in ((1, 2), (1, 2, 3)):
        site.load(eggs("ours", *ids))
        site.pipeline(pipeline_name="plain").run(eggs("plain", *ids))
    assert site.column("ours") == site.column("plain") == expected


def test_a_partition_does_not_delete_the_other_partitions_through_cdc(site):
    def visits():
        cursor = dlt.sources.incremental("at", "2020-01-01T00:00:00Z")
        days = [{"id": day, "at": f"2025-03-0{day}T12:00:00Z"} for day in (1, 2)]
        cdc = {"disposition": "merge", "strategy": "cdc"}
        return dlt.resource(days, name="visits", primary_key="id", write_disposition=cdc, incremental=cursor)

    site.load(visits())
    assert "would wipe the other partitions" in site.run(visits(), partition="2025-03-01").failed["visits"]
    assert site.column("visits") == [1, 2]


@SINCE_1_34
def test_a_schema_with_a_dataset_of_its_own_is_recorded_there_and_keeps_its_cursor(site, monkeypatch):
    make = type(site).pipeline

    def mapped(self):
        pipeline = make(self)
        pipeline.schema_dataset_names = {"coop": "henhouse"}
        return pipeline

    def coop(*ids):
        eggs = dlt.resource(rows(*ids), name="eggs", incremental=dlt.sources.incremental("id"))
        return dlt.source(lambda: eggs, name="coop")()

    site.load(dlt.resource(rows(1), name="hens"))  # the first schema keeps the state, and cannot have one
    monkeypatch.setattr(type(site), "pipeline", mapped)
    site.load(coop(1))
    site.load(coop(1, 2))
    site.lose_folder()
    loader = DltSourceAssets(coop(1, 2, 3), pipeline=site.pipeline())
    site.load(loader)
    assert site.sql("SELECT id FROM henhouse.eggs ORDER BY 1") == [(1,), (2,), (3,)]
    assert [output.metadata["table/schema"] for output in loader.output_defs] == ["henhouse"]
