"""Data versions and code versions stay true from one run to the next."""

import json

import pytest
import rivers as rs
from rivers.testing import memory_storage
from sling_site import replication, rows_written, step, value

from rivers_integration_kit.testing import materialize
from rivers_sling import SlingReplication


def after(name):
    return rs.Asset(name=f"after_{name}", deps=[rs.AssetDef.dep(f"main.{name}")])(lambda: rs.Materialization())


@pytest.mark.parametrize("target", ["PG", "DUCK"])
def test_a_load_keeps_its_data_version_exactly_when_it_changed_no_row(site, postgres, target):
    resumed = {"mode": "incremental", "update_key": "id"}
    streams = {"main.books": resumed, "main.loans": resumed, "main.log_north": {"mode": "truncate"}}
    names = [name.removeprefix("main.") for name in streams]
    assets = [*SlingReplication(replication(streams, target)).stream_assets(), *map(after, names)]
    resources, storage = {"sling": site.resource(postgres)}, memory_storage()
    assert materialize(assets, resources, storage=storage).success

    site.change("insert into loans values (3, 2); delete from log_north")
    outcome = materialize(assets, resources, storage=storage, selection=list(streams))
    assert rows_written(outcome) == {"main.books": 0, "main.loans": 1, "main.log_north": 0}
    assert value(outcome.materialized["main.loans"], "table/rows_written") == 1
    assert [outcome.staleness[f"after_{name}"] for name in names] == ["UpToDate", "Stale", "Stale"]


def test_what_is_recorded_belongs_to_the_code_that_ran(site, executor):
    query, path = site.folder / "one.sql", site.folder / "library.json"
    query.write_text("select 'old' as n")
    config = replication({"main.filed": {"sql": f"file://{query}"}, "main.inline": {"sql": "select 'old' as n"}})
    path.write_text(json.dumps(config))
    load, storage = step(SlingReplication(path)), memory_storage()

    def run():
        outcome = materialize([load], {"sling": site.resource()}, storage=storage, executor=executor)
        assert outcome.success
        return site.copied("select * from filed, inline"), outcome.staleness

    # The replication runs as it was loaded. An SQL file is read by the run, as in Sling.
    for file in (query, path):
        file.write_text(file.read_text().replace("'old'", "'new'"))
    assert run() == ([("new", "old")], {"main.filed": "Missing", "main.inline": "UpToDate"})
    query.write_text("select 'old' as n")
    assert run() == ([("old", "old")], {"main.filed": "UpToDate", "main.inline": "UpToDate"})
