import functools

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


def test_the_doctor_finds_dlt_and_its_extras():
    findings = list(rivers_dlt.doctor())
    assert [finding.ok for finding in findings] == [True] * 4
    assert [finding.optional for finding in findings] == [False, True, True, True]
