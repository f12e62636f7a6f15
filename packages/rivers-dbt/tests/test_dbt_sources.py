"""Sources find their loaders, or become assets of their own."""

import shutil

import pytest
import rivers as rs
from dbt_projects import V2, project_of, query, step, write
from dbt_runs import deps, errors, run, value

from rivers_dbt import DbtNode, DbtProject, DbtResource, sources_from


def set_to(**settings):
    """v2 takes these only under `config`, and dbt 1.9 only outside it."""
    return {"config": settings} if V2 else settings


TABLES = [
    {"name": "sales", "identifier": "Sales_2"},
    {"name": "refunds", "description": "Money given back."},
    {"name": "weather"},
    {"name": "holidays", **set_to(freshness=None)},
]
LIMITS = set_to(loaded_at_field="at_time", freshness={"error_after": {"count": 2, "period": "day"}})
TILL = {"name": "till", "schema": "RAW", **LIMITS, "tables": TABLES}


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    reads = " ".join(f"{{{{ source('till', '{name}') }}}}" for name in ("sales", "refunds", "holidays"))
    files = {"models/sources.yml": {"sources": [TILL]}, "models/takings.sql": f"select 1 as id -- {reads}"}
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
    @rs.Asset.from_multi(
        output_defs=[
            rs.AssetDef("sold", metadata=where("SALES_2")),
            rs.AssetDef("a_file", metadata={"table/none": "files"}),
        ]
    )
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


def test_calling_source_assets_too_late_is_an_error(folder):
    project = DbtProject(folder)
    project.assets()
    with pytest.raises(ValueError, match=r"Call source_assets\(\) before assets\(\).*source.bakery.till.holidays"):
        project.source_assets()


def test_a_source_does_not_take_the_name_of_a_model(folder):
    project = DbtProject(folder, asset_def_fn=lambda node: node.output_def(name="till_sales"))
    outcome = run(project, [*project.source_assets(), step(project), writing("idle")], selection=["idle"])
    assert deps(outcome) == {"till_sales": {"till_sales_source", "till_refunds", "till_holidays"}}


def writing(output, **table):
    return rs.Asset(name=output, metadata={f"table/{key}": text for key, text in table.items()})(lambda: 1)


def source(schema, table):
    props = {"database": "wh", "schema": schema, "identifier": table}
    return DbtNode(unique_id=f"source.bakery.till.{table}", name=table, resource_type="source", props=props)


def test_a_source_depends_on_every_wildcard_that_loads_it_unless_a_loader_names_it(folder):
    loaders = [writing("all", pattern="RAW.*"), writing("some", pattern="far.*\nraw.re*"), loader("sold", "sales_2")]
    project = DbtProject(folder, source_asset_fn=sources_from(loaders))
    assert deps(run(project, [step(project), *loaders], selection=["sold"])) == {"takings": {"all", "some", "sold"}}
    assert project.source_asset_fn(source("raw", "sales_2")) == "sold"


def test_a_nested_table_is_linked_to_its_resource():
    find = sources_from(writing("reviews", schema="raw", name="re[views]", pattern="raw.re[views]__*"))
    found = [find(source("raw", table)) for table in ("re[views]", "re[views]__tags", "rev__tags", "re[views]_old")]
    assert found == ["reviews", "reviews", None, None]


@pytest.mark.parametrize(
    ("known", "doubted", "plainly_not"),
    [
        ({}, ("any", "thing"), None),
        ({"name": "film"}, ("raw", "Film"), ("raw", "actor")),
        ({"schema": "raw"}, ("raw", "film"), ("other", "film")),
        ({"pattern": "raw.f*", "unknown": "A function chooses it."}, ("raw", "film"), ("raw", "actor")),
        ({"name": "film", "pattern": "*.film__*", "unknown": "No schema."}, ("raw", "film"), ("raw", "films")),
    ],
)
def test_a_source_that_a_loader_might_write_is_an_error_that_says_what_to_add(known, doubted, plainly_not):
    find = sources_from(writing("load", **known))
    with pytest.raises(ValueError, match=f"load might load .*{known.get('unknown', 'table/schema')}.*asset: false"):
        find(source(*doubted))
    assert not plainly_not or find(source(*plainly_not)) is None


def test_a_source_can_say_that_nothing_loads_it(folder):
    project = DbtProject(folder, source_asset_fn=sources_from(writing("vague")))
    with pytest.raises(ValueError, match="vague might load raw"):
        project.model_assets()
    write(folder, {"models/sources.yml": {"sources": [TILL | set_to(meta={"rivers": {"asset": False}})]}})
    project.prepare()
    assert len(project.source_assets()) == 4


def test_a_model_names_the_sources_that_nothing_is_known_to_load(folder):
    project = DbtProject(folder, source_asset_fn=sources_from(loader("sold", "sales_2")))
    project.source_assets()
    unloaded = step(project).output_defs[0].metadata["table/reads_unloaded"]
    assert sorted(unloaded.splitlines()) == ["till.holidays", "till.refunds"]
