"""Column lineage of real projects."""

import json
import subprocess
import sys

import pytest
from dbt_projects import APPEND, TABLE, V2, profiles, project_of, query, settings, unparsed, write
from typer.testing import CliRunner

from rivers_dbt import DbtError, DbtResource
from rivers_dbt.definition.manifest import Macro, Manifest
from rivers_dbt.lineage.introspection import Introspection
from rivers_integration_kit.cli.commands import app

SOURCES = {"version": 2, "sources": [{"name": "till", "schema": "raw", "tables": [{"name": "sales"}, {"name": "web"}]}]}
RAW = """
    create schema raw;
    create table raw.sales as select 1 as id, 250 as amount, now()::timestamp as sold_at;
    create table raw.web as select 2 as id, 300 as price;
    create table raw.audit (what text);
"""
AUDIT = "{% macro audit() %}{% do run_query(\"insert into raw.audit values ('ran')\") %}{% endmacro %}"
HOOKED = settings(**{"on-run-start": ["insert into raw.audit values ('hook')"]})
FILES = {
    "dbt_project.yml": settings() if V2 else HOOKED,
    "tests/audit.sql": "{{ audit() }} select 1 from {{ ref('stg_sales') }} where false",
    "macros/audit.sql": AUDIT,
    "models/sources.yml": SOURCES,
    "models/stg_sales.sql": "select * from {{ source('till', 'sales') }}",
    "models/both.sql": (
        "{{ config(materialized='ephemeral') }} with shop as (select id, amount from {{ ref('stg_sales') }}) "
        "select * from shop union all select * from {{ source('till', 'web') }}"
    ),
    "models/revenue.sql": TABLE + "select sum(amount) as cents from {{ ref('both') }}",
    "models/looks_up.sql": (
        "select {% for each in adapter.get_columns_in_relation(source('till', 'web')) %}"
        "{{ each.name }} as web_{{ each.name }}, {% endfor %} 1 as one from {{ source('till', 'web') }}"
    ),
    "models/audited.sql": "{{ audit() }} select cents from {{ ref('revenue') }}",
    "models/report.sql": "select cents / 100 as euros from {{ ref('audited') }}",
    "models/inlined.sql": "{{ config(materialized='ephemeral') }} {{ audit() }} select 1 as id",
    "models/includes.sql": "select id from {{ ref('inlined') }}",
}


def names(columns):
    return [str(column) for column in columns]


def built(folder, files, *selection):
    project = project_of(folder, files)
    query(project, RAW)
    DbtResource(project).cli(["build", *selection]).wait()
    query(project, "delete from raw.audit")
    return project


def test_a_renamed_source_column_leads_to_what_it_fed_and_no_query_of_the_projects_runs(tmp_path):
    project = built(tmp_path, FILES, "--select", "+revenue")
    query(project, "alter table raw.sales rename amount to total")
    tables, manifest = query(project, "show all tables"), project.manifest_path.read_bytes()

    lineage = project.column_lineage()

    assert names(lineage.downstream("till.sales.amount")) == ["stg_sales.amount", "revenue.cents"]
    assert names(lineage.upstream("revenue.cents")) == ["stg_sales.amount", "till.web.price", "till.sales.amount"]
    assert names(lineage.upstream("looks_up.web_price")) == ["till.web.price"]
    assert names(lineage.upstream("report.euros")) == ["audited.cents"]
    assert set(lineage.unknown) == {"audited", "audited.cents", "includes"}
    assert "through `audit`" in lineage.unknown["audited"]
    assert (query(project, "from raw.audit"), query(project, "show all tables")) == ([], tables)
    assert project.manifest_path.read_bytes() == manifest
    assert project.manifest_path.with_name("rivers-lineage.json").exists()


@pytest.mark.slow
@pytest.mark.snippets("docs/dbt-lineage.md")
def test_the_manual_shows_what_the_command_and_the_code_give(tmp_path, monkeypatch, snippets):
    command, printed, code = snippets()
    files = {name: FILES[name] for name in ("models/sources.yml", "models/stg_sales.sql")} | {
        "models/large_sales.sql": "select id from {{ ref('stg_sales') }} where amount > 100",
        "models/revenue.sql": "select sum(amount) as cents from {{ ref('stg_sales') }}",
        "models/report.sql": "select cents / 100 as euros from {{ ref('revenue') }}",
    }
    project = project_of(tmp_path / "bakery", files)
    query(project, RAW.replace("amount", "total"))
    assert command.shell(project.project_dir) == printed.text
    monkeypatch.chdir(tmp_path)
    assert code.execute({})["fed"] == ["stg_sales.amount", "revenue.cents", "report.euros"]


@pytest.mark.slow
def test_the_command_traces_seeds_snapshots_and_versions_past_a_model_that_does_not_compile(tmp_path, monkeypatch):
    snapshot = {"strategy": "timestamp", "unique_key": "id", "updated_at": "sold_at"}
    files = FILES | {
        "seeds/rates.csv": "id,rate\n1,2\n",
        "snapshots/history.yml": {
            "snapshots": [{"name": "history", "relation": "ref('stg_sales')", "config": snapshot}]
        },
        "models/versions.yml": {"version": 2, "models": [{"name": "taxed", "versions": [{"v": 2}]}]},
        "models/taxed_v2.sql": APPEND
        + "select amount * {{ var('factor', '1') }} as due, dbt_valid_from as since from {{ ref('history') }} "
        "join {{ ref('rates') }} using (id) "
        "{% if is_incremental() %} where sold_at > (select max(since) from {{ this }}) {% endif %}",
    }
    project = built(tmp_path, files, "--select", "+taxed", "+revenue")
    fails = "{% if execute %}{{ exceptions.raise_compiler_error('no flour') }}{% endif %}"
    write(
        tmp_path,
        {
            "models/broken.sql": fails + "select id from {{ ref('rates') }}",
            "models/daily.sql": "select rate, '{{ env_var(\"RIVERS_PARTITION_START\") }}' as d from {{ ref('rates') }}",
        },
    )
    monkeypatch.chdir(project.project_dir)
    words = ["dbt", "lineage", "--format", "json", "--vars", "{factor: rate}", "--run-queries"]
    done = CliRunner().invoke(app, words)

    assert done.exit_code == 0, done.output
    content = json.loads(done.stdout)
    assert {(each["from"], each["to"]) for each in content["links"]} >= {
        ("rates.rate", "taxed_v2.due"),
        ("rates.rate", "daily.rate"),
        ("history.amount", "taxed_v2.due"),
        ("stg_sales.sold_at", "history.dbt_valid_from"),
        ("history.dbt_valid_from", "taxed_v2.since"),
        ("revenue.cents", "audited.cents"),
    }
    assert {"from": "history.sold_at", "to": "taxed_v2"} in content["filters"]
    assert list(content["unknown"]) == ["broken"]
    assert "no flour" in content["unknown"]["broken"]
    assert query(project, "select distinct what from raw.audit") == [("ran",)]


@pytest.mark.slow
def test_on_postgres_a_quoted_column_that_was_renamed_is_traced_through_a_table(tmp_path, postgres):
    login = {key: getattr(postgres, key) for key in ("host", "port", "user", "password")}
    target = {"type": "postgres", "dbname": postgres.database, "schema": "lineage", **login}
    postgres.sql('create schema lineage_raw; create table lineage_raw.sales as select 1 as id, 250 as "Amount"')
    files = {
        "profiles.yml": profiles(dev=target),
        "models/sources.yml": {"sources": [{"name": "till", "schema": "lineage_raw", "tables": [{"name": "sales"}]}]},
        "models/stg.sql": TABLE + "select * from {{ source('till', 'sales') }}",
        "models/revenue.sql": "select sum(\"Amount\"), count(*) from {{ ref('stg') }}",
    }
    project = unparsed(tmp_path, files)
    DbtResource(project).cli(["run"]).wait()
    postgres.sql('alter table lineage_raw.sales rename "Amount" to cents')

    lineage = project.column_lineage()

    assert names(lineage.downstream("till.sales.amount")) == ["stg.Amount", "revenue.sum"]
    assert (names(lineage.missing), lineage.unknown) == (["till.sales.Amount"], {})


@pytest.mark.v2
def test_dbt_v2_is_not_left_to_run_hooks_unless_queries_are_allowed(tmp_path):
    project = project_of(tmp_path, FILES | {"dbt_project.yml": HOOKED})
    query(project, RAW)
    with pytest.raises(DbtError, match=r"hooks.*run_queries"):
        project.column_lineage()
    assert query(project, "from raw.audit") == []
    assert names(project.column_lineage(run_queries=True).upstream("stg_sales.id")) == ["till.sales.id"]
    assert ("hook",) in query(project, "from raw.audit")


@pytest.mark.slow
def test_a_warehouse_that_cannot_be_reached_is_an_error(tmp_path):
    project = project_of(tmp_path, FILES)
    (tmp_path / "wh.duckdb").write_text("This is no database. " * 1000)
    with pytest.raises(DbtError, match="not a valid DuckDB"):
        project.column_lineage()


@pytest.mark.parametrize(
    ("words", "said"), [(["--vars", "[1"], "--vars must be"), ([], "There is no dbt_project.yml in")]
)
def test_the_command_names_what_is_wrong_with_its_input(tmp_path, words, said):
    done = CliRunner().invoke(app, ["dbt", "lineage", "--project-dir", str(tmp_path), *words])
    assert (done.exit_code, said in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("select 'run_query' as statement {# run_query #} from {{ ref('statement') }}", None),
        ("{{ utils.star(ref('a')) }} {{ adapter.quote('a') }}", None),
        ("{% if execute %}{% set rows = run_query('select 1') %}{% endif %}", "run_query"),
        ("{% call statement('a') %}select 1{% endcall %}", "statement"),
        ("{% do adapter . drop_relation(this) %}", "adapter.drop_relation"),
        ("{{ utils.values_of('a') }}", "values_of"),
        ("{{ a ? b }}", "Jinja that cannot be read"),
    ],
)
def test_jinja_that_can_run_a_query_is_found_through_macros_and_dispatch(code, expected):
    bodies = {
        ("dbt", "get_columns_in_relation"): "{% call statement() %}{% endcall %}",
        ("utils", "star"): "{{ adapter.dispatch('star')() }} {{ star() }}",
        ("utils", "default__star"): "{{ get_columns_in_relation(a) }}",
        ("utils", "oracle__star"): "{{ run_query('') }}",
        ("utils", "values_of"): '{{ adapter.dispatch("values_of", "utils")() }}',
        ("utils", "duckdb__values_of"): "{{ run_query('') }}",
    }
    macros = {name: Macro(name, package, sql, []) for (package, name), sql in bodies.items()}
    assert Introspection(Manifest("bakery", "duckdb", "", {}, macros)).query_in(code) == expected


def test_importing_the_plugin_loads_nothing_of_lineage():
    program = "import sys, rivers_dbt; print([name for name in sys.modules if 'lineage' in name or name == 'sqlglot'])"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
