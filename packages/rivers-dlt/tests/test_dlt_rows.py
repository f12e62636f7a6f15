"""No row is lost or doubled: one-shot iterators, transformers, shared tables."""

import csv
import gc
import io
import itertools

import dlt
import pytest
from dlt_site import rows

from rivers_dlt import DltSourceAssets
from rivers_integration_kit.testing import materialize


def hidden_iterator():
    once = iter(rows(1, 2))

    @dlt.resource(write_disposition="replace")
    def eggs():
        yield from once

    return eggs


ONE_SHOTS = {
    "iterator": lambda: dlt.resource(iter(rows(1, 2)), name="eggs", write_disposition="replace"),
    "generator": lambda: dlt.resource((row for row in rows(1, 2)), name="eggs", write_disposition="replace"),
    "closure": hidden_iterator,
    "parent": lambda: (
        dlt.resource(iter(rows(1, 2)), name="nest")
        | dlt.transformer(lambda row: row, name="eggs", write_disposition="replace")
    ),
}


@pytest.mark.parametrize("make", ONE_SHOTS.values(), ids=ONE_SHOTS)
def test_a_second_run_over_a_spent_iterator_does_not_empty_the_table(site, make):
    loader = DltSourceAssets(make())
    site.load(loader)
    assert "used up" in site.run(loader).failed["eggs"]
    assert site.column("eggs") == [1, 2]


def test_a_function_gives_a_fresh_iterator_and_a_counter_is_no_fault(site):
    numbers = itertools.count(1)

    @dlt.resource(write_disposition="replace")
    def tickets():
        yield {"id": next(numbers)}

    loader = DltSourceAssets(lambda: [ONE_SHOTS["iterator"](), tickets])
    for _ in range(2):
        site.load(loader)
    assert (site.column("eggs"), site.column("tickets")) == ([1, 2], [2])


def test_a_failing_resource_costs_its_neighbours_no_row(site):
    @dlt.resource
    def broken():
        yield rows(1)
        raise OSError("the hose burst")

    @dlt.resource
    def steady(after=dlt.sources.incremental("id")):  # noqa: B008
        yield from rows(1, 2, 3)

    outcome = site.run([broken, steady, hidden_iterator()], options={"gate": "never"})
    assert set(outcome.materialized) == {"steady", "eggs"}
    assert "- broken: ResourceExtractionError" in outcome.failed["broken"]
    assert "the hose burst" in outcome.failed["broken"]
    assert (site.column("broken"), site.column("steady"), site.column("eggs")) == ([], [1, 2, 3], [1, 2])


class Flock:
    def __init__(self, **parent_hints):
        self.ids, self.reads = [], 0

        @dlt.resource(**parent_hints)
        def sheep(after=dlt.sources.incremental("id")):  # noqa: B008
            self.reads += 1
            yield from rows(*self.ids)

        def child(name):
            return dlt.transformer(lambda row: row, name=name, data_from=sheep)

        self.source = dlt.source(lambda: [sheep, child("wool"), child("milk")], name="flock")

    def grow(self):
        self.ids.append(len(self.ids) + 1)


def test_a_parent_and_its_transformers_each_get_every_row_once_however_they_are_selected(site):
    flock = Flock()
    for step, selection in enumerate([["wool"], [], ["sheep"], ["milk"], ["wool", "milk"], []]):
        flock.grow()
        site.on(f"machine {step % 2}").load(flock.source, *(f"flock_{name}" for name in selection))
        for table in selection or ("sheep", "wool", "milk"):
            assert site.column(table) == flock.ids
    flock.grow()
    flock.reads = 0
    site.load(flock.source)
    assert flock.reads == 1, "once they agree, one extraction serves them all"
    assert "rivers" not in site.pipeline().state["sources"]["flock"]


def test_transformers_of_an_unselected_parent_do_not_take_rows_from_each_other(site):
    flock = Flock(selected=False)
    for selection in (["flock_milk"], ["flock_wool"], []):
        flock.grow()
        site.load(flock.source, *selection)
    assert (site.column("sheep"), site.column("wool"), site.column("milk")) == ([], [1, 2, 3], [1, 2, 3])


def test_a_place_in_the_sources_state_moves_only_for_a_parent_and_its_transformer_together(site):
    @dlt.resource
    def sheep():
        state = dlt.current.source_state()
        yield from rows(*range(state.get("next", 1), 3))
        state["next"] = 3

    source = [sheep, dlt.transformer(lambda row: row, name="wool", data_from=sheep)]
    for alone in ("wool", "sheep"):
        assert "Select them together" in site.run(source, alone).failed[alone]
    source[1].apply_hints(write_disposition="merge", primary_key="id")
    site.load(source, "wool")
    site.load(source)
    assert site.column("sheep") == site.column("wool") == [1, 2]


def test_a_schema_that_is_passed_to_load_keeps_its_cursors(site):
    flock = Flock()
    for _ in range(2):
        flock.grow()
        site.load(flock.source, schema=dlt.Schema("pasture"))
    assert site.column("sheep") == site.column("wool") == [1, 2]


def writers(disposition, table="fruit", **hints):
    return [
        dlt.resource(data, name=name, table_name=table, write_disposition=disposition, **hints)
        for name, data in (("apples", rows(1, 2)), ("pears", rows(3)))
    ]


def test_two_resources_of_one_table_each_get_their_own_count(site):
    found = site.load(writers("append"))
    assert {name: each["dlt/row_counts"] for name, each in found.items()} == {
        "apples": {"fruit": 2},
        "pears": {"fruit": 1},
    }
    assert site.load(writers("append"), "pears")["pears"]["dlt/rows_loaded"] == 1
    assert site.column("fruit") == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("disposition", "table"),
    [("replace", "fruit"), ("replace", lambda row: "fruit"), ({"disposition": "merge", "strategy": "scd2"}, "fruit")],
    ids=["replace", "chosen by the rows", "scd2"],
)
def test_one_writer_of_a_table_does_not_wipe_the_other(site, disposition, table):
    site.load(writers(disposition, table))
    for name, other in (("apples", "pears"), ("pears", "apples")):
        assert f"wipe the rows of {other}" in site.run(writers(disposition, table), name).failed[name]
    site.load(writers(disposition, table))
    assert site.column("fruit") == [1, 2, 3]


def test_a_table_cannot_be_both_replaced_and_appended_to(site):
    mixed = [writers("append")[0], writers("replace")[1]]
    site.load(mixed, "apples")
    assert "wipe the rows of apples" in site.run(mixed).failed["pears"]
    assert site.column("fruit") == [1, 2]


def test_a_refresh_drops_only_what_is_selected(site):
    source = dlt.source(lambda: [dlt.resource(rows(1), name=name) for name in ("figs", "plums")], name="yard")
    site.load(source)
    assert "wipe the rows of plums" in site.run(source, "yard_figs", refresh="drop_sources").failed["yard_figs"]
    site.load(source, "yard_figs", refresh="drop_resources")
    assert (site.column("figs"), site.column("plums")) == ([1], [1])


def test_a_refresh_of_a_parent_or_a_transformer_costs_the_other_nothing(site):
    flock = Flock()
    flock.grow()
    site.load(flock.source)
    outcome = site.run(flock.source, "flock_wool", refresh="drop_resources")
    assert "wipe the rows of sheep" in outcome.failed["flock_wool"]
    site.load(flock.source, "flock_wool", refresh="drop_data")
    flock.grow()
    site.load(flock.source, "flock_sheep", refresh="drop_data")
    site.load(flock.source)
    assert site.column("sheep") == site.column("wool") == [1, 2]


def test_a_replaced_transformer_of_a_replaced_parent_gets_all_rows_each_time(site):
    flock = Flock()
    for _ in range(2):
        flock.grow()
        site.load(flock.source, "flock_wool", write_disposition="replace")
    assert site.column("wool") == [1, 2]


def test_rows_marked_for_a_table_are_not_wiped_by_its_declared_writer(site):
    @dlt.resource(write_disposition="replace")
    def windfall():
        yield dlt.mark.with_table_name({"id": 9}, "fruit")

    source = [writers("replace")[0], windfall]
    site.load(source)
    assert "wipe the rows of windfall" in site.run(source, "apples").failed["apples"]
    assert site.column("fruit") == [1, 2, 9]


def test_a_pipeline_object_that_lives_long_sees_what_other_runs_did(site):
    flock, pipeline = Flock(), site.pipeline()
    loader = DltSourceAssets(flock.source)

    @loader.assets()
    def step(context):
        yield from loader.load(context, pipeline)

    for machine in ("here", "there"):
        flock.grow()
        assert materialize([step]).success
        flock.grow()
        site.on(machine).load(flock.source)
    assert materialize([step]).success
    assert site.column("sheep") == site.column("wool") == [1, 2, 3, 4]


def test_a_pipeline_of_the_same_name_made_meanwhile_does_not_redirect_the_rows(site, monkeypatch):
    normalize = dlt.Pipeline.normalize

    def with_a_neighbour(pipeline):
        site.pipeline(dataset_name="other")
        pipeline.activate()
        return normalize(pipeline)

    monkeypatch.setattr(dlt.Pipeline, "normalize", with_a_neighbour)
    site.load(dlt.resource(rows(1), name="figs"))
    assert site.column("figs") == [1]


def test_a_file_that_a_source_function_opens_is_closed_when_nobody_can_read_it(site):
    closed = []

    class Noted(io.StringIO):
        def __del__(self):
            closed.append(self.name)

    def source():
        (file := Noted("id\n1\n")).name = next(numbers)
        return dlt.resource(csv.DictReader(file), name="eggs", write_disposition="replace")

    numbers = itertools.count()
    loader = DltSourceAssets(source)
    for _ in range(3):
        site.load(loader)
        gc.collect()
    assert 1 in closed
