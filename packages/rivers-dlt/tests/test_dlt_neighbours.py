"""One resource's failure costs the others no row, even when their source gives each row only once."""

import asyncio
from collections import Counter

import dlt
import pyarrow as pa
import pytest
from dlt_site import Site, plain, rows


class Depot:
    """Queues, and neighbours that break in each place where dlt can notice it."""

    def __init__(self):
        self.newest, self.is_broken, self.calls, self.taken = 0, False, Counter(), Counter()

    def take(self, queue):
        first, self.taken[queue] = self.taken[queue] + 1, self.newest
        return rows(*range(first, self.newest + 1))

    def sound(self):
        @dlt.resource
        def letters():
            yield from (row | {"stamps": [1, 2]} for row in self.take("letters"))

        @dlt.transformer(data_from=letters, write_disposition="merge", primary_key="id")
        def receipts(letter):
            yield {"id": letter["id"]}

        @dlt.resource
        async def telegrams():
            for row in self.take("telegrams"):
                await asyncio.sleep(0.02)
                yield row

        @dlt.resource
        def crates():
            return [pa.Table.from_pylist(self.take("crates"))]

        @dlt.resource(write_disposition="replace")
        def backlog():
            yield rows(1) if self.newest == 1 else []

        @dlt.resource
        def by_cursor(after=dlt.sources.incremental("id")):  # noqa: B008
            yield rows(*range(1, self.newest + 1))

        return [letters, receipts, telegrams, crates, backlog, by_cursor, self.by_source_state("by_source_state")]

    def by_source_state(self, name, breaks=False):
        def read():
            places = dlt.current.source_state().setdefault("places", {})
            first, places[name] = places.get(name, 0) + 1, self.newest
            yield rows(*range(first, self.newest + 1))
            self.check(name, breaks)

        return dlt.resource(read, name=name)

    def check(self, name, breaks=True):
        self.calls[name] += 1
        if breaks and self.is_broken:
            raise OSError(f"{name} broke")

    def flawed(self, name, flaw=dict, **hints):
        def read(after=dlt.sources.incremental("id")):  # noqa: B008
            self.calls[name] += 1
            yield rows(*range(1, self.newest + 1), **(flaw() if self.is_broken else {}))

        return dlt.resource(read, name=name, **hints)

    def failing_in_extraction(self):
        def at_once():
            self.check("at_once")
            return self.take("at_once")

        def in_a_thread():
            self.check("in_a_thread")
            yield self.take("in_a_thread")

        return [
            dlt.resource(at_once),
            dlt.resource(in_a_thread, parallelized=True),
            self.by_source_state("at_the_end", breaks=True),
            self.flawed("in_a_map", lambda: {"zero": 0}).add_map(lambda row: row | {"n": 1 // row.get("zero", 1)}),
            self.flawed("in_a_hint", lambda: {"to": None}, table_name=lambda row: row.get("to", "in_a_hint").lower()),
            self.flawed("not_json", lambda: {"what": object()}),
        ]

    def failing_in_normalization(self):
        return [self.flawed("frozen", lambda: {"extra": 1}, schema_contract={"columns": "freeze"})]


@pytest.mark.parametrize("failing", [Depot.failing_in_extraction, Depot.failing_in_normalization])
def test_queues_beside_failing_resources_lose_no_row_and_nobody_gets_one_twice(site, failing):
    depot = Depot()
    source = dlt.source(lambda: [*failing(depot), *depot.sound()], name="depot")
    broken = {resource.name for resource in failing(depot)}
    sound = {resource.name for resource in depot.sound()} - {"backlog"}
    depot.newest = 1
    site.load(source)

    depot.newest, depot.is_broken, depot.calls = 3, True, Counter()
    outcome = site.run(source, options={"gate": "never"})
    assert set(outcome.failed) == {f"depot_{name}" for name in broken}
    assert {name: depot.calls[name] for name in broken} == dict.fromkeys(broken, 1)
    assert {name: site.column(name) for name in broken} == {name: [1] for name in broken}
    assert {name: site.column(name) for name in sound} == {name: [1, 2, 3] for name in sound}
    assert {plain(outcome.materialized[f"depot_{name}"])["dlt/rows_loaded"] for name in sound} == {2}
    assert plain(outcome.materialized["depot_letters"])["dlt/row_counts"] == {"letters": 2, "letters__stamps": 4}
    assert site.column("backlog") == []

    depot.newest, depot.is_broken = 4, False
    site.on("another machine").load(source)
    assert {name: site.column(name) for name in broken | sound} == {name: [1, 2, 3, 4] for name in broken | sound}
    assert not list(site.folder.glob("another machine/farm/waiting/*"))


def test_resources_that_chose_one_table_keep_only_the_rows_of_the_sound_one(site):
    def marked(name, number, error=None):
        def read():
            yield dlt.mark.with_table_name(rows(number), "mail")
            if error:
                raise error

        return dlt.resource(read, name=name)

    outcome = site.run([marked("sound", 1), marked("broken", 2, OSError())], options={"gate": "never"})
    assert (set(outcome.materialized), site.column("mail")) == ({"sound"}, [1])


@pytest.mark.parametrize("suspect", ["jars", "axes", None])
def test_a_file_that_cannot_be_normalized_fails_only_its_own_table_whichever_dlt_names(tmp_path, monkeypatch, suspect):
    monkeypatch.setattr("rivers_dlt.run.delivery.table_of", lambda error: suspect)
    sound = [dlt.resource([pa.table({"id": [1]})], name=name) for name in ("axes", "lids", "zips")]
    source = [*sound[:2], dlt.resource([pa.table({"photo": [b"\xff\xfe"]})], name="jars"), sound[2]]
    site = Site(tmp_path, destination=dlt.destinations.filesystem(str(tmp_path / "lake")))
    outcome = site.run(source, loader_file_format="csv")
    assert (set(outcome.failed), set(outcome.materialized)) == ({"jars"}, {"axes", "lids", "zips"})
    assert sorted(file.parent.name for file in tmp_path.glob("lake/raw/[a-z]*/*")) == ["axes", "lids", "zips"]


def test_arrow_rows_hold_the_id_of_the_load_that_brought_them_also_when_packed_again(site, monkeypatch):
    monkeypatch.setenv("NORMALIZE__PARQUET_NORMALIZER__ADD_DLT_LOAD_ID", "true")
    broken = dlt.resource(rows(0), name="broken").add_map(lambda row: 1 // row["id"])
    assert set(site.run([dlt.resource([pa.table({"id": [1]})], name="crates"), broken]).failed) == {"broken"}
    assert site.column("crates", "_dlt_load_id") == site.column("_dlt_loads", "load_id") != []
