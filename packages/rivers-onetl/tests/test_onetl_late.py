"""Rows that come at or below a mark after it was saved, and the action that resets a mark."""

import json

import pytest
import rivers as rs
from onetl.db import DBReader, DBWriter
from onetl.strategy import IncrementalBatchStrategy, IncrementalStrategy
from onetl_site import connect, facts, ids, needs_jdbc

from rivers_integration_kit.testing import materialize
from rivers_onetl import OnetlResource, reset_mark_action
from rivers_onetl.run import destination

pytestmark = needs_jdbc


class Copy:
    def __init__(self, postgres, onetl):
        self.postgres, self.onetl, self.storage = postgres, onetl, rs.Storage.memory()
        self.expression, self.options = "id", {"strategy": IncrementalStrategy()}
        postgres.sql("CREATE TABLE sales (id int, day date DEFAULT '2030-05-01')")

    def run(self, *new, **options):
        def copy(context: rs.AssetExecutionContext, onetl: OnetlResource):
            db, hwm = connect(self.postgres, onetl), DBReader.AutoDetectHWM(name="m", expression=self.expression)
            reader = DBReader(connection=db, source="public.sales", hwm=hwm)
            return onetl.transfer(context, reader, DBWriter(connection=db, target="public.copy"), **self.options)

        self.postgres.sql(f"INSERT INTO sales (id) SELECT unnest(ARRAY{list(new)}::int[])")
        asset = rs.Asset(actions=[reset_mark_action()])(copy)
        return materialize([asset], {"onetl": self.onetl}, storage=self.storage, **options)

    @property
    def ids(self):
        return ids(self.postgres, "copy")


@pytest.fixture
def copy(postgres, onetl):
    return Copy(postgres, onetl)


def test_a_row_that_is_committed_below_the_mark_arrives_with_the_next_run(copy):
    facts(copy.run(1, 3))
    found = facts(copy.run(2, 5))
    assert (found["onetl/late_rows"], found["table/rows_written"], copy.ids) == (1, 2, [1, 2, 3, 5])
    assert "onetl/late_rows" not in facts(copy.run())


@pytest.mark.slow
def test_the_rest_of_a_day_arrives_under_a_mark_on_its_date(copy):
    copy.expression = "day"
    copy.options["transform"] = lambda frame: frame.where("id <> 2")
    for new in ([1, 2], [], [3], [], [4]):
        assert facts(copy.run(*new)).get("onetl/late_rows") == (1 if new in ([3], [4]) else None)
    assert copy.ids == [1, 3, 4]


@pytest.mark.slow
def test_late_rows_that_cannot_be_told_from_the_others_are_refused_with_the_way_on(copy):
    copy.options = {
        "strategy": IncrementalBatchStrategy(step=2),
        "transform": lambda frame: frame.selectExpr("*", "current_timestamp() AS loaded"),
    }
    facts(copy.run(1, 3, 5))
    assert "got 1 rows whose id is at most 5 after that range was read" in copy.run(2, 6).failed["copy"]
    assert copy.ids == [1, 3, 5]
    copy.onetl.set_mark(copy.onetl.read_mark("m"))
    facts(copy.run())
    assert copy.ids == [1, 3, 5, 6]


@pytest.mark.slow
def test_a_window_that_has_stood_still_for_days_is_counted_one_last_time(copy, tmp_path, monkeypatch):
    def windows():
        return [json.loads(file.read_text()).get("window") for file in sorted(tmp_path.glob("marks/marks/*/*.json"))]

    facts(copy.run(1, 2))
    monkeypatch.setattr("rivers_onetl.run.late_rows._WATCHED_FOR", -1)
    facts(copy.run())
    assert [window and window["rows"] for window in windows()] == [2, None]


def test_after_the_action_reset_mark_a_run_adds_only_what_the_target_lacks(copy):
    assert "No mark was last moved by copy" in copy.run(action="reset_mark", selection=["copy"]).failed["copy"]
    facts(copy.run(1, 2, 3))
    copy.postgres.sql("DELETE FROM copy WHERE id = 2")
    outcome = copy.run(action="reset_mark", selection=["copy"])
    assert (outcome.failed, outcome.staleness, copy.onetl.read_mark("m")) == ({}, {"copy": "UpToDate"}, None)
    assert facts(copy.run(4))["table/rows_written"] == 2
    assert copy.ids == [1, 2, 3, 4]


@pytest.mark.slow
def test_one_run_can_start_again_by_its_config_with_no_code_in_the_asset(copy):
    facts(copy.run(1, 2, 3))
    copy.onetl.set_mark(copy.onetl.read_mark("m"))
    copy.postgres.sql("DELETE FROM copy WHERE id = 2")
    found = facts(copy.run(4, config={"resources": {"onetl": {"from_start": True}}}))
    assert (found["table/rows_written"], found["onetl/hwm"], copy.ids) == (2, 4, [1, 2, 3, 4])
    copy.postgres.sql("DELETE FROM copy WHERE id = 2")
    facts(copy.run(5))
    assert copy.ids == [1, 3, 4, 5], "the next run goes on from the mark"


@pytest.mark.slow
def test_a_column_that_the_source_has_lost_is_a_change(copy):
    facts(copy.run(1))
    copy.postgres.sql("ALTER TABLE sales DROP day")
    assert json.loads(facts(copy.run(2))["table/schema_change"]) == {"removed": {"day": "date"}}


@pytest.mark.slow
def test_a_row_that_comes_while_the_target_is_compared_is_not_taken_for_read(copy, monkeypatch):
    def compared(*arguments):
        monkeypatch.setattr(destination, "missing_rows", missing_rows)
        missing = missing_rows(*arguments)
        copy.postgres.sql("INSERT INTO sales (id) VALUES (2)")
        return missing

    facts(copy.run(1, 3))
    assert not copy.run(action="reset_mark", selection=["copy"]).failed
    missing_rows = destination.missing_rows
    monkeypatch.setattr(destination, "missing_rows", compared)
    facts(copy.run(4))
    facts(copy.run())
    assert copy.ids == [1, 2, 3, 4]
