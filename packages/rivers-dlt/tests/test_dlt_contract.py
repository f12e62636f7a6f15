import functools
import pickle
import sqlite3
import subprocess
import sys
from pathlib import Path

import dlt_farm
import pytest
from dlt.sources.sql_database import sql_database
from dlt_site import Site

import rivers_dlt
from rivers_integration_kit.testing import PluginContract, Scenario


class TestDltContract(PluginContract):
    name = "dlt"
    module = "rivers_dlt"
    heavy_modules = ("duckdb", "pyarrow", "psycopg2")

    def make_scenario(self, folder, secret):
        site = Site(folder)
        loader = rivers_dlt.DltSourceAssets(lambda: dlt_farm.coop(str(folder)))
        return Scenario(
            assets=loader.assets,
            check=lambda: loader.check(site.pipeline()),
            hurried=functools.partial(dlt_farm.load_coop, site, secret, timeout=1e-6),
            run=functools.partial(dlt_farm.load_coop, site, secret),
            resource=None,
            steady="coop_calm",
            fragile="coop_moody",
            writes=lambda output: len(site.column(output.removeprefix("coop_"))),
            sabotage=(folder / "broken").touch,
            repair=(folder / "broken").unlink,
        )


def test_the_doctor_finds_dlt_and_its_extras(monkeypatch):
    assert [finding.ok for finding in rivers_dlt.doctor()] == [True] * 5
    monkeypatch.setattr("importlib_metadata.Distribution.discover", lambda **_: iter(()))
    missing = [(finding.ok, finding.optional) for finding in rivers_dlt.doctor()]
    assert missing == [(False, False), *[(False, True)] * 4]


def test_a_script_sends_its_sources_and_its_pipeline_to_the_workers(site):
    subprocess.run([sys.executable, Path(__file__).with_name("dlt_script.py"), site.folder], check=True)
    tables = {table: site.column(table) for table in ("hens", "eggs", "perches", "ducks")}
    assert tables == {"hens": [0, 1], "eggs": [0, 10], "perches": [4], "ducks": [0, 1, 2]}


def test_the_definition_pickles(site):
    loader = rivers_dlt.DltSourceAssets(dlt_farm.weighings)
    assert set(pickle.loads(pickle.dumps(loader)).resources) == {"weighings"}


@pytest.mark.slow
def test_a_script_sends_dlts_own_sources_to_the_workers(site):
    sqlite3.connect(site.folder / "in.sqlite").executescript("CREATE TABLE jars (id int); INSERT INTO jars VALUES (1)")
    (site.folder / "kinds.json").write_text('[{"id": 2}]')
    (site.folder / "weights.jsonl").write_text('{"id": 3}')
    script = Path(__file__).with_name("dlt_builtin_script.py")
    subprocess.run([sys.executable, script], cwd=site.folder, check=True)
    assert [site.column(table) for table in ("jars", "kinds", "weights")] == [[1], [2], [3]]


def test_a_source_that_holds_a_connection_says_how_to_send_it(site):
    sqlite3.connect(site.folder / "in.sqlite").executescript("CREATE TABLE jars (id int)")
    loader = rivers_dlt.DltSourceAssets(sql_database(f"sqlite:///{site.folder}/in.sqlite"))
    with pytest.raises(pickle.PicklingError, match="must be made inside a function"):
        pickle.dumps(loader)
