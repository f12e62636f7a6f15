"""What real projects have: vars, variables, a state, functions, copies, and other adapters."""

import json
import shutil
from datetime import date

import pytest
import rivers as rs
from dbt_projects import (
    DBT,
    HAS_FUNCTIONS,
    ONE,
    TABLE,
    V2,
    outputs,
    project_of,
    query,
    step,
    unparsed,
    with_tests,
    write,
)
from dbt_runs import errors, run

from rivers_dbt import DbtError, DbtProject, DbtResource
from rivers_dbt.definition.repeats import fails_late, may_append

pytestmark = pytest.mark.slow


def test_a_copy_of_a_prepared_project_loads_its_own_seeds(tmp_path):
    original = project_of(tmp_path / "original", {"seeds/flour.csv": "id\n1\n"})
    copy = DbtProject(shutil.copytree(original.project_dir, tmp_path / "release"))
    write(original.project_dir, {"seeds/flour.csv": "id\n2\n"})
    assert run(copy, step(copy)).success
    assert query(copy, "from flour") == [(1,)]
    copy.prepare()
    nodes = json.loads(copy.manifest_path.read_bytes())["nodes"]
    assert nodes["seed.bakery.flour"]["root_path"] == str(copy.project_dir)
    assert "Unable to do partial parsing" not in run(copy, step(copy)).log


def test_vars_and_env_count_for_parsing_selections_runs_and_code_versions(tmp_path, monkeypatch):
    monkeypatch.setenv("MILL", 's3cr"et')
    code, shown = ("plain", "plain") if V2 else ("${MILL}", 's3cr"et')  # v2 takes no secret in its vars
    texts = ("var('day')", "var('n')", "var('code')", "env_var('OVEN')", "env_var('OVEN_TOKEN')")
    files = {
        "models/sales_north.sql": ONE,
        "models/sales_south.sql": ONE,
        "models/total.sql": TABLE + "select " + ", ".join(f"'{{{{ {text} }}}}'" for text in texts) + " from "
        "{{ ref('sales_' ~ var('land')) }}",
    }
    given = {"land": "north", "day": date(2024, 3, 1), "n": 1, "code": code}
    north = unparsed(tmp_path, files, vars=given, env={"OVEN": "hot", "OVEN_TOKEN": "s3cr"})
    north.prepare(if_stale=True)
    asset = step(north, ["run", "--vars", "n: 2"], select="+total")
    assert set(outputs(asset)) == {"sales_north", "total"}
    outcome = run(north, asset, DbtResource(tmp_path, env={"OVEN": "hot"}))
    assert query(north, "from total") == [("2024-03-01", "2", shown, "hot", "s3cr")], errors(outcome)
    assert "s3cr" not in outcome.everything + repr(north) + repr(DbtResource(north))
    run(north, asset, config={"resources": {"dbt": {"vars": {"day": "today"}, "env": {"OVEN": "cold"}}}})
    assert query(north, "from total") == [("today", "2", shown, "cold", "s3cr")]

    def versions(**changes):
        project = north.model_copy(update={name: getattr(north, name) | more for name, more in changes.items()})
        project.prepare(if_stale=True)
        return {name: output.code_version for name, output in outputs(step(project, select="+total")).items()}

    before = versions()
    assert versions(env={"OVEN_TOKEN": "rotated", "UNREAD": "1"}) == before
    assert {name for name, _ in versions(env={"OVEN": "cold"}).items() ^ before.items()} == {"total"}
    south = versions(vars={"land": "south"})
    assert set(south) == {"sales_south", "total"}
    assert south["total"] != before["total"]
    with pytest.raises(DbtError, match="--vars holds a secret"):
        DbtResource(north, executable=DBT, vars={"code": "${MILL}"}).cli(["run"]).wait()


def test_a_definition_can_select_against_the_projects_state(tmp_path):
    project = project_of(tmp_path, {"models/rye.sql": ONE, "models/spelt.sql": ONE}, state_path="production")
    shutil.copytree(tmp_path / "target", tmp_path / "production")
    write(tmp_path, {"models/spelt.sql": TABLE + "select 2 as id"})
    project.prepare()
    assert set(run(project, step(project, select="state:modified+")).materialized) == {"spelt"}


@pytest.mark.skipif(not HAS_FUNCTIONS, reason="functions came with dbt 1.11")
def test_the_body_and_the_signature_of_a_function_are_in_the_code_version_of_its_callers(tmp_path):
    def declared(kind):
        function = {"name": "twice", "arguments": [{"name": "x", "data_type": kind}], "returns": {"data_type": kind}}
        return {"functions/twice.yml": {"functions": [function]}}

    files = {"models/caller.sql": "select {{ function('twice') }}(1)", "models/other.sql": ONE}
    project = project_of(tmp_path, {**files, "functions/twice.sql": "x * 2", **declared("int")})
    seen = []
    for edit in ({}, {"functions/twice.sql": "x + x"}, declared("bigint")):
        write(tmp_path, edit)
        project.prepare(if_stale=True)
        seen.append(outputs(step(project)))
    assert [len({each[name].code_version for each in seen}) for name in ("caller", "other")] == [3, 1]


@pytest.mark.parametrize(
    ("adapter", "config", "appends"),
    [
        ("postgres", {}, True),
        ("postgres", {"unique_key": "id"}, False),
        ("postgres", {"unique_key": "id", "incremental_strategy": "append"}, True),
        ("postgres", {"unique_key": "id", "incremental_strategy": "home_made"}, True),
        ("postgres", {"unique_key": "id", "materialized": "insert_by_period"}, True),
        ("snowflake", {"unique_key": "id", "incremental_predicates": ["day > 1"]}, True),
        ("bigquery", {"incremental_strategy": "insert_overwrite"}, False),
        ("bigquery", {"incremental_strategy": "merge"}, True),
        ("spark", {"unique_key": "id"}, True),
        ("trino", {"unique_key": "id"}, True),
        ("spark", {"unique_key": "id", "incremental_strategy": "merge"}, False),
        ("clickhouse", {"unique_key": "id", "incremental_strategy": "delete+insert", "inserts_only": True}, True),
        ("clickhouse", {"unique_key": "id"}, False),
        ("clickhouse", {"incremental_strategy": "microbatch"}, True),
        ("clickhouse", {"materialized": "table"}, False),
        ("clickhouse", {"materialized": "materialized_view"}, True),
        ("bigquery", {"incremental_strategy": "insert_overwrite", "partitions": ["current_date"]}, True),
        ("redshift", {"incremental_strategy": "microbatch", "incremental_predicates": ["day > 1"]}, True),
        ("databricks", {"unique_key": "id"}, False),
        ("databricks", {"unique_key": "id", "incremental_strategy": "replace_where"}, True),
        ("spark", {"materialized": "seed", "location_root": "/lake"}, True),
        ("home_made", {"unique_key": "id", "incremental_strategy": "merge"}, True),
    ],
)
def test_only_what_is_known_to_replace_its_rows_is_safe_to_repeat(adapter, config, appends):
    assert may_append({"materialized": "incremental", **config}, adapter) is appends


def test_a_model_that_fails_has_written_nothing_only_where_it_is_one_transaction():
    adapters = ("duckdb", "postgres", "clickhouse", "snowflake", "home_made")
    assert [each for each in adapters if not fails_late({"materialized": "incremental"}, each)] == [*adapters[:2]]
    assert fails_late({"materialized": "insert_by_period"}, "postgres")


def test_a_strategy_that_the_project_has_rewritten_is_not_trusted(tmp_path):
    macro = "{% macro get_incremental_default_sql(a) %}{{ get_incremental_append_sql(a) }}{% endmacro %}"
    files = {
        "macros/strategy.sql": macro,
        "models/rye.sql": "{{ config(materialized='incremental', unique_key='id') }} select 1 as id",
        "tests/fails.sql": "select * from {{ ref('rye') }}",
    }
    project = project_of(tmp_path, files)
    outcome = run(project, project.model_assets(retry=rs.RetryPolicy(max_retries=1)))
    assert (set(outcome.failed), query(project, "from rye")) == ({"rye"}, [(1,)])


def test_a_merge_is_not_retried_once_a_test_has_found_a_null_in_its_key(tmp_path):
    files = {
        "models/rye.sql": "{{ config(materialized='incremental', unique_key=['id']) }} select null::int as id",
        "models/properties.yml": with_tests(rye=["not_null"]),
    }
    project = project_of(tmp_path, files)
    outcome = run(project, project.model_assets(retry=rs.RetryPolicy(max_retries=1)))
    assert "null key" in outcome.failed["rye"]
    assert query(project, "from rye") == [(None,)]
