"""Sources find their loaders, or become assets of their own."""

import shutil

import pytest
import rivers as rs
from dbt_projects import project_of, query, step
from dbt_runs import deps, errors, run, value

from rivers_dbt import DbtProject, DbtResource, sources_from

SOURCES = """
sources:
  - name: till
    schema: RAW
    loaded_at_field: at_time
    freshness: {error_after: {count: 2, period: day}}
    tables:
      - {name: sales, identifier: Sales_2}
      - {name: refunds, description: Money given back.}
      - {name: weather}
      - {name: holidays, freshness: null}
"""


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    reads = " ".join(f"{{{{ source('till', '{name}') }}}}" for name in ("sales", "refunds", "holidays"))
    files = {"models/sources.yml": SOURCES, "models/takings.sql": f"select 1 as id -- {reads}"}
    project = project_of(tmp_path_factory.mktemp("sources"), files)
    query(project, "create schema raw; create table raw.refunds as select now()::timestamp as at_time")
    query(project, "create table raw.weather as select timestamp '2020-03-04 05:06:07' as at_time")
    return project


@pytest.fixture
def folder(parsed, tmp_path):
    return shutil.copytree(parsed.project_dir, tmp_path / "bakery")


def where(table, database=None):
    return {"table/schema": "raw", "table/name": table} | ({"table/database": database} if database else {})


def loader(name, table, database=None):
    return rs.Asset(name=name, metadata=where(table, database))(lambda: rs.Materialization())


def test_sources_from_matches_schema_and_identifier_ignoring_case(folder):
    @rs.Asset.from_multi(output_defs=[rs.AssetDef("sold", metadata=where("SALES_2")), rs.AssetDef("a_file")])
    def load(): ...

    others = [loader("given_back", "refunds", "WH"), loader("far", "refunds", "far"), loader("namesake", "sales")]
    project = DbtProject(folder, source_asset_fn=sources_from(load, others))
    outcome = run(project, [step(project), load, *others], selection=["far"])
    assert deps(outcome) == {"takings": {"sold", "given_back"}}


def test_two_loaders_for_one_table_are_an_error(folder):
    with pytest.raises(ValueError, match=r"one and two both load raw\.sales"):
        sources_from(loader("one", "sales"), loader("two", "Sales", "wh"))
    elsewhere = sources_from(loader("one", "refunds", "east"), loader("two", "refunds", "west"))
    with pytest.raises(ValueError, match=r"one and two all load a table raw\.refunds"):
        DbtProject(folder, source_asset_fn=elsewhere).assets()
    with pytest.raises(TypeError, match="not a str"):
        sources_from("one")


def test_sources_that_nothing_loads_become_external_assets_upstream_of_their_models(folder, executor):
    sold = loader("sold", "sales_2")
    project = DbtProject(folder, source_asset_fn=sources_from(sold))
    sources = project.source_assets(group="outside")
    assert sorted(each.name for each in sources) == ["till_holidays", "till_refunds", "till_weather"]
    assert {each.group for each in sources} == {"outside"}

    outcome = run(project, [*sources, sold, step(project)], executor=executor)
    assert outcome.success, errors(outcome)
    assert deps(outcome) == {"takings": {"sold", "till_refunds", "till_holidays"}}
    assert value(outcome.observed["till_refunds"], "dbt/freshness") == "pass"
    assert value(outcome.observed["till_weather"], "dbt/freshness") == "error"
    assert value(outcome.observed["till_weather"], "dbt/max_loaded_at") == "2020-03-04T05:06:07+00:00"


def test_an_observation_gives_the_newest_row_as_the_data_version_or_fails(folder):
    project = DbtProject(folder)
    repo = rs.CodeRepository(project.source_assets(resource=DbtResource(project, timeout=120)))
    repo.observe(["till_weather"])
    assert repo.storage.get_asset_record("till_weather").last_data_version == "2020-03-04T05:06:07+00:00"
    with pytest.raises(Exception, match=r"(?s)dbt source freshness failed.*Sales_2"):
        repo.observe(["till_sales"])


def test_calling_source_assets_too_late_warns(folder):
    project = DbtProject(folder)
    project.assets()
    with pytest.warns(UserWarning, match=r"Call source_assets\(\) before assets\(\)"):
        project.source_assets()
