"""Each mode and kind of source, from PostgreSQL and SQLite into PostgreSQL and DuckDB."""

import pytest
from sling_site import replication, rows_written, value


@pytest.fixture(params=["PG", "DUCK"])
def target(request):
    return request.param


@pytest.fixture
def read(site, postgres, target):
    def read(query):
        rows = postgres.sql(query) if target == "PG" else site.in_duck(query)
        return [tuple("" if cell is None else str(cell) for cell in row) for row in rows]

    return read


@pytest.mark.parametrize("source", ["PG", "LIBRARY"])
@pytest.mark.slow
def test_each_mode_gives_its_rows_after_the_source_changed(site, postgres, source, target, read):
    change, schema = (postgres.sql, "public") if source == "PG" else (site.change, "main")
    keys = {"primary_key": "id", "update_key": "version"}
    modes = {
        "merged": {"mode": "incremental", **keys},
        "history": {"mode": "snapshot"},
        "ranged": {"mode": "backfill", **keys, "source_options": {"range": "2,3"}},
    }
    change("create table stock (id integer, version integer); insert into stock values (1, 1), (2, 2);")
    for table in modes:
        change(f"create table {table} as select * from stock")
    streams = {f"{schema}.{table}": own for table, own in modes.items()}
    streams["total"] = {"sql": "select count(*) as n from stock"}
    config = replication(streams, target, source)
    assert site.run(config, postgres).failed == {}

    for table in ("stock", *modes):
        change(f"update {table} set version = 3 where id = 1; insert into {table} values (3, 4);")
    written = rows_written(site.run(config, postgres))
    assert written == {f"{schema}.merged": 2, f"{schema}.history": 3, f"{schema}.ranged": 2, "total": 1}
    assert read("select id, version from raw.merged order by id") == [("1", "3"), ("2", "2"), ("3", "4")]
    assert read("select id from raw.history order by id") == [("1",), ("1",), ("2",), ("2",), ("3",)]
    assert read("select id, version from raw.ranged order by id") == [("1", "3"), ("2", "2")]
    assert read("select n from raw.total") == [("3",)]


def test_csv_and_json_files_load(site, postgres, target, read):
    (site.folder / "members.csv").write_text('id,name\n1,"Ng, Zoë"\n2,\n', encoding="utf-8")
    (site.folder / "shelves.json").write_text('[{"id": 7, "place": {"floor": 2}}]')
    streams = {
        f"file://{site.folder}/members.csv": None,
        f"file://{site.folder}/shelves.json": {"source_options": {"flatten": True}},
    }
    outcome = site.run(replication(streams, target, "LOCAL", {"object": "raw.{stream_file_name}"}), postgres)
    assert {value(found, "sling/object") for found in outcome.materialized.values()} == {"raw.members", "raw.shelves"}
    assert read("select id, name from raw.members order by id") == [("1", "Ng, Zoë"), ("2", "")]
    assert read("select id, place__floor from raw.shelves") == [("7", "2")]
