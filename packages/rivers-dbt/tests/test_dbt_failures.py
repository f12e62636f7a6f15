"""A failure says enough to act on it."""

import re

import pytest
from dbt_projects import TABLE, project_of, query, step, with_tests
from dbt_runs import each_dbt, errors, run

import rivers_integration_kit as kit
from rivers_dbt import DbtError, DbtResource
from rivers_dbt.results.explanations import rows_of, without_paths_in
from rivers_dbt.results.failing_rows import with_whole_rows

TILL = {"name": "till", "schema": "main", "tables": with_tests(sales=["not_null"])["models"]}
FILES = {
    "models/dough.sql": "{{ config(materialized='ephemeral') }} select null::int as id, 'Ada' as baker from range(3)",
    "models/loaves.sql": TABLE + "select * from {{ ref('dough') }}",
    "models/shelf/burnt.sql": "select {{ 6 * 7 }} as id, '{{ env_var('MILL_TOKEN', '') }}' from no_such_table",
    "models/takings.sql": "select * from {{ source('till', 'sales') }}",
    "models/properties.yml": {**with_tests(loaves=["not_null"]), "sources": [TILL]},
    "tests/no_ada.sql": "select id, baker from {{ ref('loaves') }} where baker = 'Ada' -- she has left",
}


def sql_of(name, error):
    return re.search(rf"(?s){name} is in \S+, and this finds its failing rows:\n(.*?)(\n; |\n- |\Z)", error)[1]


@each_dbt
def test_an_error_holds_the_file_and_sql_of_what_failed_and_no_row_and_no_deleted_file(project, executable):
    query(project, "create table sales as select null::int as id")
    resource = DbtResource(project, executable=executable, env={"MILL_TOKEN": "s3cr-mill"})
    outcome = run(project, project.model_assets(), resource)
    assert "not_null_loaves_id is in models/properties.yml" in outcome.failed["loaves"]
    assert query(project, sql_of("not_null_loaves_id", outcome.failed["loaves"])) == [(None, "Ada")] * 3
    assert query(project, sql_of("no_ada", outcome.failed["loaves"])) == [(None, "Ada")] * 3
    assert len(query(project, sql_of("source_not_null_till_sales_id", outcome.failed["takings"]))) == 1
    compiled = (
        "burnt is in models/shelf/burnt.sql, and its compiled code is:\nselect 42 as id, '***' from no_such_table"
    )
    assert compiled in outcome.failed["burnt"]
    assert "select 42" not in outcome.failed["loaves"]
    assert "NULL | Ada" not in outcome.everything
    assert re.findall(r".*(?:\brun/|compiled/|temporary file).*", outcome.log + errors(outcome)) == []


@pytest.mark.v2
@pytest.mark.parametrize("ragged", [["rye"], ["rye", "spelt"]], ids=len)
def test_the_error_of_a_seed_that_v2_cannot_read_holds_the_reason(tmp_path, ragged):
    rows = {"rye": "2,3,4", "spelt": "2,3,4,5"}
    files = {f"seeds/{name}.csv": f"id,kilos\n1,1\n{rows[name]}\n" for name in ragged}
    project = project_of(tmp_path, files | {"seeds/wheat.csv": "id,kilos\n1,1\n"})
    outcome = run(project, project.model_assets())
    assert sorted(outcome.failed) == ragged
    for name in ragged:
        assert f"expected 2 got {len(rows[name].split(','))}" in outcome.failed[name]
        assert ("does not say which" in outcome.failed[name]) == (len(ragged) > 1)
    assert query(project, "from wheat") == [(1, 1)]


@pytest.mark.slow
def test_failing_rows_adds_that_many_rows_and_compiled_sql_off_leaves_the_sql_out(project):
    resource = DbtResource(project, failing_rows=2, compiled_sql=False)
    error = run(project, step(project, ["run"], ["test"], select="loaves"), resource).failed["loaves"]
    for where in ("no_ada is in tests/no_ada.sql", "not_null_loaves_id is in models/properties.yml"):
        assert f"{where}\n2 of its failing rows:\nid | baker\nNULL | Ada\nNULL | Ada\n" in error + "\n"
    assert "select" not in error


@pytest.mark.slow
def test_a_command_outside_a_step_explains_too_and_may_point_to_the_files_that_it_keeps(project, caplog):
    with pytest.raises(DbtError, match=r"compiled code is:\nselect 42"), caplog.at_level("INFO"):
        DbtResource(project).cli(["run", "--select", "burnt"], target_path="kept").wait()
    pointers = re.findall(r"[^\s(]*kept/\S+\.sql", caplog.text)
    assert pointers
    assert all((project.project_dir / path).exists() for path in pointers)


def test_only_the_pointers_into_the_temporary_folder_are_left_out():
    v1 = "Database Error in model c (models/c.sql)\n  no table run/x\n  compiled code at /tmp/rivers-1/run/p/c.sql"
    v2 = "Database Error in model c (../rivers-1/run/p/a b/c.sql)\n  no table run/x\n  (in run/p/c.sql:1:4)"
    assert without_paths_in("rivers-1", v1) == "Database Error in model c (models/c.sql)\n  no table run/x"
    assert without_paths_in("rivers-1", v2) == "Database Error in model c\n  no table run/x"
    assert without_paths_in("rivers-1", "Wrote /tmp/rivers-1/catalog.json") == "Wrote (a temporary file)"


@pytest.mark.parametrize(
    "sql",
    [
        'select «"from"» from t where "from" is null',
        "-- select 2 from x\nselect\n  «1»\nfrom t where not(a is distinct from b)",
        "with d as (select id from u) select «d.id» from (select * from d where ok) d where id is null",
        "select id from t group by id having count(*) > 1",
        "select distinct id from t",
        "select count(*) from t",
        "select id as x from t where x is null",
        "select a.id from a join b using (k)",
        "select id from t union select id from u",
        "select 1 where true",
        "select id from",
    ],
)
def test_a_test_that_only_filters_one_relation_is_shown_with_whole_rows(sql):
    assert with_whole_rows(re.sub("[«»]", "", sql), "duckdb") == re.sub("«.*»", "*", sql)


def test_a_long_value_in_a_failing_row_is_masked_before_it_is_cut():
    text = rows_of(["note"], [["x" * 190 + "s3cr-" * 10 + "y" * 50]], kit.Masker(["s3cr-" * 10]))
    assert text.splitlines()[2] == "x" * 190 + "***" + "y" * 7 + "..."
