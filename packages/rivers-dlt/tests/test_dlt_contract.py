import functools
import pickle
import subprocess
import sys
from pathlib import Path

import dlt_farm
from dlt_site import Site

import rivers_dlt
from rivers_integration_kit.testing import PluginContract, Scenario


class TestDltContract(PluginContract):
    name = "dlt"
    module = "rivers_dlt"
    heavy_modules = ("duckdb", "pyarrow", "psycopg2")

    def make_scenario(self, folder, secret):
        site = Site(folder)
        return Scenario(
            assets=rivers_dlt.DltSourceAssets(lambda: dlt_farm.coop(str(folder))).assets,
            run=functools.partial(dlt_farm.load_coop, site, secret),
            resource=None,
            steady="coop_calm",
            fragile="coop_moody",
            writes=lambda output: len(site.column(output.removeprefix("coop_"))),
            sabotage=(folder / "broken").touch,
            repair=(folder / "broken").unlink,
        )


def test_the_doctor_finds_dlt_and_its_extras(monkeypatch):
    assert [finding.ok for finding in rivers_dlt.doctor()] == [True] * 4
    monkeypatch.setattr("importlib_metadata.Distribution.discover", lambda **_: iter(()))
    missing = [(finding.ok, finding.optional) for finding in rivers_dlt.doctor()]
    assert missing == [(False, False), *[(False, True)] * 3]


def test_a_script_sends_its_sources_and_its_pipeline_to_the_workers(site):
    subprocess.run([sys.executable, Path(__file__).with_name("dlt_script.py"), site.folder], check=True)
    tables = {table: site.column(table) for table in ("hens", "eggs", "perches", "ducks")}
    assert tables == {"hens": [0, 1], "eggs": [0, 10], "perches": [4], "ducks": [0, 1, 2]}


def test_the_definition_pickles(site):
    loader = rivers_dlt.DltSourceAssets(dlt_farm.weighings)
    assert set(pickle.loads(pickle.dumps(loader)).resources) == {"weighings"}
