"""`resource_assets()`: a step for each resource, and one load for those that are ready together."""

import dlt
import pytest
import rivers as rs
from dlt_site import DAILY, rows

from rivers_dlt import DltSourceAssets, output_def
from rivers_integration_kit.testing import materialize


class Yard:
    def __init__(self, site, failures=0):
        self.reads = []

        def resource(name):
            def read():
                self.reads.append(name)
                dlt.current.interval()
                if name == "geese" and self.reads.count(name) <= failures:
                    raise ConnectionError("the geese got out")
                yield rows(1)

            return dlt.resource(read, name=name)

        hens = resource("hens")
        eggs = dlt.transformer(lambda page: page, name="eggs", data_from=hens)
        self.loader = DltSourceAssets([eggs, hens, resource("ducks"), resource("geese")], pipeline=site.pipeline())


def reader(name):
    return rs.Asset(name=f"after_{name}", deps=[rs.AssetDef.dep(name)])(lambda: rs.Materialization())


def test_each_resource_has_a_step_with_its_transformers_and_they_share_one_load(site, executor):
    yard = Yard(site)
    steps = yard.loader.resource_assets()
    assert [[each.name for each in step.output_defs] for step in steps] == [["hens", "eggs"], ["ducks"], ["geese"]]
    outcome = materialize(steps, executor=executor)
    assert (outcome.failed, sorted(yard.reads)) == ({}, ["ducks", "geese", "hens"])
    assert [site.column(table) for table in ("hens", "eggs", "ducks", "geese")] == [[1]] * 4
    assert len(site.column("_dlt_loads", "load_id")) == 1


def test_a_transformer_is_fresh_after_its_load_and_stale_when_its_parents_input_is_new(site):
    hens = dlt.resource(rows(1), name="hens")
    source = [hens, dlt.transformer(lambda page: page, name="eggs", data_from=hens)]

    def define(resource):
        return output_def(resource, deps=[rs.AssetDef.dep("feed")] if resource.name == "hens" else [])

    feed = rs.Asset(name="feed")(lambda: rs.Materialization())
    steps = DltSourceAssets(source, define, pipeline=site.pipeline()).resource_assets()
    storage, repo = rs.Storage.memory(), rs.CodeRepository(assets=[feed, *steps, reader("eggs")])
    repo.resolve(storage=storage)
    for selection, expected in [(None, "UpToDate"), (None, "UpToDate"), (["feed"], "Stale")]:
        assert repo.materialize(selection=selection).success
        assert {str(storage.compute_staleness()[name][0]) for name in ("hens", "eggs", "after_eggs")} == {expected}


def test_a_failure_skips_exactly_its_own_dependents(site):
    outcome = materialize([*Yard(site, failures=1).loader.resource_assets(), *map(reader, ("eggs", "ducks", "geese"))])
    assert set(outcome.materialized) == {"hens", "eggs", "ducks", "after_eggs", "after_ducks"}
    assert "the geese got out" in outcome.failed["geese"]


def test_a_retry_reads_only_its_own_resource_and_options_reach_dlt(site):
    yard = Yard(site, failures=1)
    steps = yard.loader.resource_assets(
        retry=rs.RetryPolicy(max_retries=1), partitions_def=DAILY, run_options={"loader_file_format": "jsonl"}
    )
    assert materialize(steps, partition="2025-03-01").failed == {}
    assert sorted(yard.reads) == ["ducks", "geese", "geese", "hens"]
    assert (site.column("ducks"), site.column("geese"), site.formats("geese")) == ([1], [1], {"jsonl"})


def test_it_needs_the_pipeline_and_known_options(site):
    with pytest.raises(ValueError, match="needs the pipeline"):
        DltSourceAssets(dlt.resource(rows(1), name="hens")).resource_assets()
    with pytest.raises(TypeError, match="dataset_nmae"):
        Yard(site).loader.resource_assets(run_options={"dataset_nmae": "x"})
