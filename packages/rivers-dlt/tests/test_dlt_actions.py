"""`full_refresh`, and the columns that the kit compares."""

import dlt
import pyarrow as pa
import pytest
import rivers as rs
from dlt.sources import incremental
from dlt_site import plain, rows

from rivers_dlt import DltSourceAssets
from rivers_dlt.results.columns import Sample, remember
from rivers_integration_kit.testing import materialize


def test_a_full_refresh_reads_only_its_own_table_from_the_start(site):
    ids, word = [1, 2], "old"

    @dlt.resource(primary_key="id")
    def sheep(after=incremental("id")):  # noqa: B008
        yield rows(*ids, word=word, tags=[1])

    source = [sheep, dlt.transformer(lambda page: page, name="wool", data_from=sheep)]
    steps, storage = DltSourceAssets(source, pipeline=site.pipeline()).resource_assets(), rs.Storage.memory()

    def run(*selection, **options):
        outcome = materialize(steps, selection=list(selection) or None, storage=storage, **options)
        assert outcome.failed == {}
        return [site.column(table, "word || id") for table in ("sheep", "wool")]

    run()
    site.sql("CREATE VIEW raw.flock AS SELECT * FROM raw.sheep")
    ids, word = [2, 3], "new"
    assert run("wool", action="full_refresh") == [["old1", "old2"], ["new2", "new3"]]
    assert site.column("sheep__tags", "value") == [1, 1]
    assert run() == [["new3", "old1", "old2"], ["new2", "new3"]]
    ids, word = [3, 4], "last"
    assert run("sheep", action="full_refresh") == [["last3", "last4"], ["new2", "new3"]]
    assert run() == [["last3", "last4"], ["last4", "new2", "new3"]]
    assert site.sql("SELECT count(*) FROM raw.flock") == [(2,)]


def by_source_state():
    dlt.current.source_state()["page"] = 2
    yield rows(1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: dlt.resource(rows(1), name="eggs"), "appends without a cursor"),
        pytest.param(
            lambda: dlt.resource(rows(1), name="eggs", write_disposition={"disposition": "merge", "strategy": "scd2"}),
            "keeps the history",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: dlt.resource(by_source_state, name="eggs", write_disposition="merge", primary_key="id"),
            "the whole source's state",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_full_refresh_wipes_nothing_that_the_source_cannot_give_again(site, make, reason):
    steps = DltSourceAssets(make, pipeline=site.pipeline()).resource_assets()
    assert materialize(steps).success
    before = site.column("eggs", "_dlt_load_id")
    assert reason in materialize(steps, selection=["eggs"], action="full_refresh").failed["eggs"]
    assert site.column("eggs", "_dlt_load_id") == before != []


@pytest.mark.slow
def test_a_full_refresh_of_a_body_that_loads_a_table_twice_fails(site):
    def eggs(number):
        return dlt.resource(rows(number), name="eggs", write_disposition="merge", primary_key="id")

    loader = DltSourceAssets(eggs(0))

    @loader.assets()
    def step(context):
        list(loader.load(context, site.pipeline(), eggs(1)))
        yield from loader.load(context, site.pipeline(), eggs(2))

    assert "more than once" in materialize([step], selection=["eggs"], action="full_refresh").failed["eggs"]
    assert site.column("eggs") == [1]


@pytest.mark.parametrize("shape", [list, pytest.param(pa.Table.from_pylist, marks=pytest.mark.slow)])
def test_a_field_that_is_renamed_upstream_is_a_change_although_the_table_keeps_its_column(site, shape):
    storage = rs.Storage.memory()

    def run(found, **options):
        return site.run(dlt.resource([shape(found)], name="hens"), storage=storage, options=options)

    assert run(rows(*range(100), hatchedOn="May")).success
    change = plain(run(rows(100, born="May")).materialized["hens"])["table/schema_change"]
    assert change == {"added": {"born": "text"}, "removed": {"hatched_on": "text"}}
    assert "table/schema_change" not in run(rows(101, born="June")).materialized["hens"]
    if shape is list:
        failure = run(rows("none", born="May"), on_schema_change="fail").failed["hens"]
        assert "retyped id (bigint to bigint or text)" in failure


def test_a_field_is_gone_only_when_that_is_no_chance():
    def gone(*samples):
        memory = None
        for count, in_any, in_all, declared in samples:
            memory = remember(memory, Sample(count, set(in_any), set(in_all), set(declared)))
        return "".join(memory["gone"])

    assert gone((99, "ab", "ab", ""), (1, "a", "a", "")) == ""
    assert gone((500, "ab", "a", ""), (500, "a", "a", "")) == ""
    assert gone((60, "ab", "ab", "b"), (60, "ab", "ab", "b"), (1, "a", "a", "b"), (1, "a", "a", "b")) == "b"
    assert gone((1, "a", "a", "ab"), (1, "a", "a", "a")) == "b"
    assert gone((1, "a", "a", "ab"), (1, "a", "a", "a"), (1, "a", "a", "ab")) == ""
    assert gone((100, "ab", "ab", ""), (1, "a", "a", ""), (1, "ab", "ab", "")) == ""
    assert gone((100, "a", "a", ""), (100, "b", "b", ""), (1, "c", "c", "")) == "ab"
