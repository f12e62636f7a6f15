"""After a load that broke off, each row arrives once, whether or not the pipeline's folder is still there."""

import subprocess
import sys
from datetime import timedelta

import dlt
import pyarrow as pa
import pytest
from dlt.load import Load
from dlt.sources import incremental
from dlt_farm import FIRST
from dlt_site import Site, killed_before, plain, rows

from rivers_dlt.run import recovery
from rivers_dlt.run.destination import NOTES


class Shop:
    """`refunds` has a column that is too narrow for a large amount."""

    def __init__(self, as_arrow=False):
        self.newest, self.amount, self.reads = 1, 1, 0

        @dlt.resource
        def orders(after=incremental("id")):  # noqa: B008
            self.reads += 1
            ids = range(1, self.newest + 1)
            yield pa.table({"id": ids}) if as_arrow else rows(*ids, lines=[{"parts": [1]}])

        @dlt.resource(columns={"amount": {"data_type": "bigint", "precision": 16}})
        def refunds(after=incremental("id")):  # noqa: B008
            yield rows(*range(1, self.newest + 1), amount=self.amount)

        self.source = dlt.source(lambda: [orders, refunds], name="shop")


def before_the_cursors(call=1):
    return killed_before(Load, "complete_package", call)


@pytest.mark.slow
@pytest.mark.parametrize("as_arrow", [False, True], ids=["dicts", "arrow"])
@pytest.mark.parametrize("cure", ["lose the folder", "follow the advice", "abort the packages"])
def test_a_refused_table_holds_up_no_other_and_doubles_nothing(site, cure, as_arrow):
    shop = Shop(as_arrow)
    site.load(shop.source)
    shop.newest, shop.amount, shop.reads = 3, 99_999, 0
    outcome = site.run(shop.source)
    assert (set(outcome.materialized), shop.reads) == ({"shop_orders"}, 1)
    assert plain(outcome.materialized["shop_orders"])["table/rows_written"] == 2
    shop.newest, shop.amount = 4, 1
    [waiting] = site.folder.glob("here/farm/waiting/*")
    if cure == "lose the folder":
        site.lose_folder()
    else:
        if cure == "abort the packages":
            site.pipeline().abort_packages()
        outcome = site.run(shop.source)
        assert set(outcome.materialized) == {"shop_orders"}
        assert f"delete {waiting}." in outcome.failed["shop_refunds"]
        subprocess.run(["rm", "-r", waiting], check=True)
    site.load(shop.source)
    assert site.column("orders") == site.column("refunds") == [1, 2, 3, 4]
    assert site.column(NOTES, "batch") == []


@pytest.mark.parametrize("is_lost", [False, True], ids=["folder kept", "folder lost"])
@pytest.mark.parametrize("as_arrow", [False, True], ids=["dicts", "arrow"])
def test_a_run_after_a_kill_records_the_rows_that_arrived_and_has_each_once(site, as_arrow, is_lost):
    shop = Shop(as_arrow)
    site.load(shop.source)
    shop.newest = 3
    with before_the_cursors():
        site.run(shop.source)
    assert site.column("orders") == [1, 2, 3]
    if is_lost:
        site.lose_folder()
    shop.newest = 4
    assert [each["table/rows_written"] for each in site.load(shop.source).values()] == [3, 3]
    assert site.column("orders") == site.column("refunds") == [1, 2, 3, 4]
    assert site.column("orders__lines__parts", "value") == ([] if as_arrow else [1] * 4)


def test_arrow_rows_that_have_arrived_are_not_forgotten_when_the_next_run_is_killed_too(site):
    shop = Shop(as_arrow=True)
    with before_the_cursors():
        site.run(shop.source)
    site.lose_folder()
    with killed_before(recovery, "announce"):
        site.run(shop.source)
    site.load(shop.source)
    assert site.column("orders") == [1]


def test_a_source_whose_cursors_travel_in_a_package_of_their_own_is_not_doubled_between_the_two(site):
    site.load(dlt.resource(rows(1), name="first"))
    shop = Shop()
    with before_the_cursors(call=2):
        site.run(shop.source)
    site.lose_folder()
    site.load(shop.source)
    assert site.column("orders") == [1]


def test_arrow_rows_that_may_have_arrived_in_part_are_refused_with_the_way_out(site):
    shop = Shop(as_arrow=True)
    shop.newest = 3
    with before_the_cursors():
        site.run(shop.source)
    site.sql("DELETE FROM raw.orders WHERE id = 2")
    site.lose_folder()
    outcome = site.run(shop.source, options={"gate": "never"})
    assert set(outcome.materialized) == {"shop_refunds"}
    assert "orders (which had 0 rows before it, and has 2)" in outcome.failed["shop_orders"]
    assert site.column("orders") == [1, 3]
    site.load(shop.source, "shop_orders", refresh="drop_data")
    site.load(shop.source)
    assert (site.column("orders"), site.column(NOTES, "batch")) == ([1, 2, 3], [])


def test_a_refresh_that_was_cut_short_must_be_run_again(site):
    shop = Shop()
    site.load(shop.source)
    with killed_before(Load, "start_new_jobs"):
        site.run(shop.source, refresh="drop_data")
    assert site.column("orders") == []
    site.lose_folder()
    assert "Run it again, with the same refresh" in site.run(shop.source).failed["shop_orders"]
    site.load(shop.source, refresh="drop_data")
    site.load(shop.source)
    assert site.column("orders") == [1]


def days(as_arrow=False):
    @dlt.resource(columns={"id": {"data_type": "bigint", "precision": 16}})
    def visits(at=incremental("at", FIRST)):  # noqa: B008
        found = [{"id": day, "at": FIRST + timedelta(days=day - 1)} for day in (1, 2, 3)]
        yield pa.Table.from_pylist(found) if as_arrow else [row | {"pages": [1]} for row in found]

    return visits


@pytest.mark.slow
@pytest.mark.parametrize("is_lost", [False, True], ids=["folder kept", "folder lost"])
@pytest.mark.parametrize(
    ("moment", "as_arrow"),
    [
        (before_the_cursors, False),
        (before_the_cursors, True),
        (lambda: killed_before(recovery, "conclude"), False),
    ],
    ids=["dicts", "arrow", "after the load"],
)
def test_a_backfill_with_one_broken_day_has_each_day_once(site, moment, as_arrow, is_lost):
    with moment():
        site.run(days(as_arrow), partition="2025-03-01")
    if is_lost:
        site.lose_folder()
    for day in (2, 1):
        assert site.load(days(as_arrow), partition=f"2025-03-0{day}")["visits"]["table/rows_written"] == 1
    assert (site.column("visits"), site.column(NOTES, "batch")) == ([1, 2], [])
    assert site.column("visits__pages", "value") == ([] if as_arrow else [1, 1])


def during_the_load(monkeypatch, action):
    complete = Load.complete_package

    def meanwhile(*arguments, **keywords):
        monkeypatch.undo()
        action()
        return complete(*arguments, **keywords)

    monkeypatch.setattr(Load, "complete_package", meanwhile)


@pytest.mark.slow
@pytest.mark.parametrize("other_day", [1, 2])
def test_another_machine_takes_back_a_running_load_only_of_its_own_rows_and_that_is_noticed(
    tmp_path, postgres, monkeypatch, other_day
):
    # Another machine does not have the locks of this one.
    program = (
        "import sys, pathlib, contextlib, dlt, dlt_site, test_dlt_recovery, rivers_integration_kit as kit;"
        "kit.locked = lambda **_: contextlib.nullcontext();"
        "site = dlt_site.Site(pathlib.Path(sys.argv[1]), 'there', dlt.destinations.postgres(sys.argv[2]));"
        "site.load(test_dlt_recovery.days(), partition=sys.argv[3])"
    )
    command = [sys.executable, "-c", program, tmp_path, postgres.url, f"2025-03-0{other_day}"]
    during_the_load(monkeypatch, lambda: subprocess.run(command, check=True, cwd=__file__.rpartition("/")[0]))
    outcome = Site(tmp_path, destination=dlt.destinations.postgres(postgres.url)).run(days(), partition="2025-03-01")
    assert postgres.sql("SELECT id FROM raw.visits ORDER BY id") == [(str(day),) for day in sorted({1, other_day})]
    assert outcome.success if other_day == 2 else "took the load" in outcome.failed["visits"]


@pytest.mark.slow
def test_a_destination_that_cannot_take_rows_back_finishes_its_package_and_records_it_for_its_own_day(tmp_path):
    received, is_up = [], False

    def write(items, table):
        if not is_up:
            raise ConnectionError("down")
        received.extend(item["id"] for item in items)

    site = Site(tmp_path, destination=dlt.destination(write, name="sink"))
    assert "abort-packages" in site.run(days(), partition="2025-03-01").failed["visits"]
    is_up = True
    for day in (2, 1):
        assert site.load(days(), partition=f"2025-03-0{day}")["visits"]["table/rows_written"] == 1
    assert received == [1, 2]


def test_the_notes_that_an_earlier_release_left_in_the_state_still_hold(site):
    ids = [1, 2, 3]

    @dlt.resource
    def sheep(after=incremental("id")):  # noqa: B008
        yield from rows(*ids)

    @dlt.resource
    def earlier():
        def place(value):
            cursor = {"initial_value": None, "last_value": value, "unique_hashes": [], "start_value": None}
            return {"incremental": {"id": cursor}}

        state = dlt.current.source_state()
        state["resources"] = {"sheep": place(2.5)}
        state["rivers"] = {"version": 1, "cursors": {"sheep": {"wool": place(1.5)}}, "writers": {"hay": ["a", "b"]}}
        yield rows(0)

    site.pipeline().run(dlt.source(lambda: earlier, name="flock")())
    site.lose_folder()
    hay = [dlt.resource(rows(1), name=n, table_name=lambda _: "hay", write_disposition="replace") for n in "ab"]
    source = dlt.source(
        lambda: [sheep, dlt.transformer(lambda row: row, name="wool", data_from=sheep), *hay], name="flock"
    )
    outcome = site.run(source, "flock_sheep", "flock_wool", "flock_a")
    assert (site.column("sheep"), site.column("wool")) == ([3], [2, 3])
    assert "wipe the rows of b" in outcome.failed["flock_a"]


def test_a_merge_cleans_its_nested_table_after_a_part_of_the_source_was_loaded_alone_into_a_new_folder(site):
    def coop(**fields):
        merge = {"write_disposition": "merge", "primary_key": "id"}
        return [dlt.resource(rows(1, **fields), name="hens", **merge), dlt.resource(rows(1), name="eggs", **merge)]

    with killed_before(Load, "complete_package"):
        site.run(coop(tags=["brown"]))
    site.lose_folder()
    site.load(coop(tags=["brown"]), "eggs")
    site.load(coop(tags=["brown"]))
    assert site.column("hens__tags", "value") == ["brown"]
    site.lose_folder()
    site.load(coop())
    assert site.column("hens__tags", "value") == []
