"""Every moment of a run, and of the run that cleans up after it, is one that it can be killed at.

A kill leaves the disk as it is. So the disk is copied before each of a run's file operations, with the destination on
it, and a run is then started from each copy. `KILL_KINDS=duckdb,sqlite,files,delta,function` walks more destinations,
and `KILL_WHOLE=1` also the moments that are like others.
"""

import json
import os
import re
import shutil
import sys

import dlt
import pytest
from dlt.sources import incremental
from dlt_estate import is_moment
from dlt_site import LakeSite, Site, SQLiteSite, rows, with_table_formats

import rivers_integration_kit as kit

KINDS, WHOLE = os.environ.get("KILL_KINDS", "duckdb").split(","), "KILL_WHOLE" in os.environ
REFUSALS = {"sqlite": "broke off", "delta": "broke off", "function": "LOAD__RESEND"}
_watchers = []
sys.addaudithook(lambda event, arguments: _watchers and is_moment(event, arguments) and _watchers[0]())


class Walk:
    def __init__(self, tmp_path, kind, monkeypatch):
        self.disk, self.copies, self.kind = tmp_path / "disk", tmp_path / "copies", kind
        self.disk.mkdir()
        self.copies.mkdir()
        monkeypatch.setenv("LOAD__PARALLELISM_STRATEGY", "sequential")  # no thread writes during a copy
        if kind == "delta":
            with_table_formats()
        self.site = {
            "duckdb": lambda: Site(self.disk),
            "sqlite": lambda: SQLiteSite.at(self.disk),
            "function": lambda: self._with_a_function(monkeypatch),
        }.get(kind, lambda: LakeSite.at(self.disk))()

    def _with_a_function(self, monkeypatch):
        def write(items, table):
            with (self.disk / table["name"].replace("▶", "__")).open("a") as file:
                file.writelines(f"{item.get('id') or item['value']}\n" for item in items)

        def entry(output, name):  # rivers' storage cannot be copied halfway, so the journal is on the disk too
            return self.disk / f"{output} {name}".replace("/", " ")

        def read(_, *key):
            return json.loads(entry(*key).read_text()) if entry(*key).exists() else None

        monkeypatch.setattr(kit.Journal, "read", read)
        monkeypatch.setattr(kit.Journal, "write", lambda _, a, b, value: entry(a, b).write_text(json.dumps(value)))
        return Site(self.disk, destination=dlt.destination(write, name="sink", max_table_nesting=1))

    def run(self, newest):
        @dlt.resource(table_format="delta" if self.kind == "delta" else None)
        def orders(after=incremental("id")):  # noqa: B008
            yield [row | {"lines": [row["id"]]} for row in rows(*range(1, newest + 1))]

        return self.site.run(orders)

    def moments_of_a_run(self, newest):
        copies, last = [], []

        def copy():
            _watchers.clear()
            # What is being deleted in the trash, or put together in a package's draft, is never read again.
            paths = [(str(path), path.is_file() and path.stat().st_mtime_ns) for path in self.disk.rglob("*")]
            now = sorted(
                each for each in paths if WHOLE or not re.search(r"trash/|(new|normalize)/[\d.a-f]+/", each[0])
            )
            if now != last:
                last[:] = now
                copies.append(shutil.copytree(self.disk, self.copies / f"{newest}-{len(copies)}"))
            _watchers.append(copy)

        _watchers.append(copy)
        try:
            self.run(newest)
        finally:
            _watchers.clear()
        assert len(copies) > 5
        return copies

    def go_to(self, copy):
        shutil.rmtree(self.disk)
        shutil.copytree(copy, self.disk)

    def check(self, copies, newest):
        """A run may refuse only where rows cannot be taken back."""
        refused = 0
        for copy in copies:
            self.go_to(copy)
            if failure := self.run(newest).failed.get("orders"):
                assert self.kind in REFUSALS and REFUSALS[self.kind] in failure, (copy.name, failure)
                refused += 1
                continue
            found = [self.values("orders", "id"), self.values("orders__lines", "value")]
            assert found == [list(range(1, newest + 1))] * 2, copy.name
        print(f"{self.kind}: {len(copies)} moments, {refused} refused")

    def values(self, table, column):
        if self.kind == "function":
            return sorted(map(int, (self.disk / table).read_text().split()))
        return self.site.column(table, column)


@pytest.fixture(params=KINDS)
def walk(request, tmp_path, monkeypatch):
    yield (walk := Walk(tmp_path, request.param, monkeypatch))
    shutil.rmtree(walk.copies)


def having(copies, pattern):
    return [copy for copy in copies if any(copy.glob(f"here/farm/{pattern}"))]


@pytest.mark.slow
def test_a_first_run_can_be_killed_at_every_moment(walk):
    walk.check(walk.moments_of_a_run(1), 2)


@pytest.mark.slow
def test_a_run_that_cleans_up_after_a_kill_can_be_killed_at_every_moment(walk):
    walk.run(1)
    walk.go_to(having(walk.moments_of_a_run(2), "load/normalized/*/completed_jobs/orders*")[0])
    copies = walk.moments_of_a_run(3)
    walk.check(copies if WHOLE else copies[: copies.index(having(copies, "normalize/extracted/*")[0]) + 1], 4)


@pytest.mark.parametrize("walk", ["duckdb"], indirect=True)
def test_a_package_that_a_kill_left_in_two_states_is_loaded_once(walk):
    copies = walk.moments_of_a_run(1)
    completed = having(copies, "load/normalized/*/package_completed.json")
    half_deleted = having(having(copies, "load/normalized/*"), "normalize/extracted/*")
    walk.check([completed[0], half_deleted[-1]], 2)
