"""The kit's contract, and each statement of the plugin's reference."""

import asyncio
import importlib.metadata
import json
import logging
import os
import pickle
from pathlib import Path

import pydantic
import pytest
import rivers as rs
from dbt_projects import (
    APPEND,
    BROKEN,
    DBT,
    DUCKDB,
    TABLE,
    V2,
    generic,
    outputs,
    profiles,
    project_of,
    query,
    step,
    unparsed,
    with_tests,
    write,
)
from dbt_runs import deps, errors, run, tables, value

import rivers_dbt
from rivers_dbt import DbtError, DbtProject, DbtResource
from rivers_integration_kit.testing import PluginContract, Scenario


class TestDbt(PluginContract):
    name, module, heavy_modules = "dbt", "rivers_dbt", ("dbt", "dbt_common", "duckdb", "jinja2")

    def make_scenario(self, folder, secret):
        fragile = APPEND + "select 1 as id"
        project = project_of(folder, {"models/rye.sql": APPEND + "select 1 as id", "models/spelt.sql": fragile})
        # v2 would have its vars on its command line.
        args = ["build"] if V2 else ["build", "--vars", json.dumps({"api_token": secret})]
        env, read = ({"API_TOKEN": secret}, "env_var('API_TOKEN', '')") if V2 else ({}, "var('api_token')")
        return Scenario(
            assets=project.assets,
            run=lambda context, dbt: dbt.cli(args, context),
            resource=DbtResource(project_dir=project, env=env),
            steady="rye",
            counts_rows=not V2 and not importlib.metadata.version("dbt-duckdb").startswith("1.9."),
            fragile="spelt",
            writes=lambda name: len(query(project, f"from {name}")) if name in tables(project) else 0,
            sabotage=lambda: write(folder, {"models/spelt.sql": APPEND + f"select '{{{{ {read} }}}}'::int"}),
            repair=lambda: write(folder, {"models/spelt.sql": fragile}),
        )


SNAPSHOT = """{% snapshot flour_history %}
{{ config(schema='past', unique_key='id', strategy='check', check_cols='all') }} select * from {{ ref('flour') }}
{% endsnapshot %}"""
PROPERTIES = """
groups: [{name: ovens, owner: {name: bakery}}]
sources: [{name: till, schema: main, tables: [{name: sales}, {name: refunds}]}]
models:
  - name: loaves
    description: One row for each loaf.
    config: {group: ovens, tags: [daily]}
    columns:
      - name: id
        description: The loaf's number.
        data_tests: [unique, SEVEN]
  - {name: prices, latest_version: 2, versions: [{v: 1}, {v: 2}]}
""".replace("SEVEN", json.dumps(generic("accepted_values", {"severity": "warn"}, values=[7])))


FILES = {
    "seeds/flour.csv": "id,kind\n1,rye\n2,spelt\n",
    "snapshots/flour_history.sql": SNAPSHOT,
    "models/dough.sql": "{{ config(materialized='ephemeral') }}\n"
    "-- {{ source('till', 'sales') }}\nfrom {{ ref('flour') }}",
    "models/loaves.sql": TABLE + "select id, 1.5::decimal(4, 2) as kilos from {{ ref('dough') }}",
    "models/prices_v1.sql": "select 1 as id",
    "models/prices_v2.sql": "select id from {{ ref('loaves') }}",
    "models/properties.yml": PROPERTIES,
    "selectors.yml": {"selectors": [{"name": "daily", "definition": "tag:daily"}]},
}


ALL = {"flour", "flour_history", "loaves", "prices_v1", "prices_v2"}


def test_a_build_records_each_model_seed_and_snapshot_with_its_metadata(project, executor):
    outcome = run(project, step(project), DbtResource(project, row_count=True), executor=executor)
    assert outcome.success, errors(outcome)
    assert set(outcome.materialized) == ALL == tables(project) - {"prices"}
    assert deps(outcome) == {"loaves": {"flour"}, "flour_history": {"flour"}, "prices_v2": {"loaves"}}
    loaves = outcome.materialized["loaves"]
    assert value(loaves, "dbt/tests") == {"unique_loaves_id": "pass", "accepted_values_loaves_id__7": "warn"}
    assert value(loaves, "rivers/schema") == {
        "id": {"type": "INTEGER", "description": "The loaf's number."},
        "kilos": {"type": "DECIMAL(4,2)"},
    }
    assert "__dbt__cte__dough" in value(loaves, "dbt/compiled_sql")
    assert value(loaves, "dbt/row_count") == 2
    assert value(loaves, "dbt/execution_time") > 0
    flour = outcome.materialized["flour"]
    assert (value(flour, "dbt/message"), value(flour, "dbt/rows_affected")) == ("OK" if V2 else "INSERT 2", 2)
    assert value(flour, "dbt/invocation_id") == value(loaves, "dbt/invocation_id") != ""
    assert "5 of 5 done" in outcome.log
    assert ("OK seed main.flour" if V2 else "OK loaded seed file") in outcome.log
    assert not (project.project_dir / "logs").exists()


def test_an_async_body_builds_without_blocking_the_event_loop(project, executor):
    @project.assets(exclude="flour_history")
    async def models(context, *, dbt: DbtResource):
        await dbt.cli(["seed"]).async_wait()
        ticks = asyncio.create_task(asyncio.sleep(0.05))
        async for result in dbt.cli(["build"], context):
            assert ticks.done()
            yield result

    outcome = run(project, models, DbtResource(project, column_schema=False, compiled_sql=False), executor=executor)
    assert outcome.success, errors(outcome)
    assert set(outcome.materialized) == ALL - {"flour_history"}
    assert not {"rivers/schema", "dbt/compiled_sql", "dbt/row_count"} & set(outcome.materialized["loaves"])


@pytest.mark.slow
def test_another_executable_gives_the_same_results_whatever_the_log_flags(project, monkeypatch):
    monkeypatch.setenv("DBT_QUIET", "true")
    write(project.project_dir, {"models/prices_v1.sql": BROKEN, "models/newer.sql": "select 1 as id"})
    asset = step(project, ["--log-format", "text", "--log-level=none", "build", "--no-write-json"])
    outcome = run(project, asset, DbtResource(project, executable=DBT))
    assert set(outcome.materialized) == ALL - {"prices_v1"} == tables(project) - {"prices"}
    assert "no_such_table" in outcome.failed["prices_v1"]
    loaves = outcome.materialized["loaves"]
    assert value(loaves, "dbt/tests") == {"unique_loaves_id": "pass", "accepted_values_loaves_id__7": "warn"}
    assert "__dbt__cte__dough" in value(loaves, "dbt/compiled_sql")
    assert value(loaves, "rivers/schema")["id"]["description"] == "The loaf's number."


def test_the_default_output_describes_its_node(project):
    found = outputs(step(project))
    loaves = found["loaves"]
    assert set(found) == ALL
    assert (loaves.group, loaves.tags, loaves.kinds, found["flour"].tags) == ("ovens", ["daily"], ["dbt"], None)
    assert loaves.metadata == {
        "dbt/unique_id": "model.bakery.loaves",
        "dbt/relation": '"wh"."main"."loaves"',
        "dbt/materialized": "table",
        "dbt/description": "One row for each loaf.",
        "table/description": "One row for each loaf.",
        "table/owner": "bakery",
        "table/reads_unloaded": "till.sales",
        "duckdb/schema": "main",
        "duckdb/table": "loaves",
        "table/database": "wh",
        "table/schema": "main",
        "table/name": "loaves",
    }
    nodes = json.loads(project.manifest_path.read_bytes())["nodes"].values()
    checksums = {node["unique_id"]: node["checksum"]["checksum"] for node in nodes}
    for name in ALL - {"loaves", *(["flour_history"] if V2 else [])}:  # v2 counts a snapshot's block as a macro
        assert found[name].code_version == checksums[found[name].metadata["dbt/unique_id"]]


def test_the_two_functions_name_outputs_and_link_the_sources_that_are_read(project):
    asked = []

    def output(node):
        metadata = {"duckdb/table": "mine"}
        return node.output_def(name=f"x_{node.asset_name}", metadata=metadata, deps=[rs.AssetDef.dep("oven")])

    def loader(node):
        asked.append((node.resource_type, node.props["source_name"], node.name))
        return "till"

    project = DbtProject(project.project_dir, asset_def_fn=output, source_asset_fn=loader)
    asset = step(project, selector="daily")
    others = [rs.Asset(name=name)(lambda: 1) for name in ("oven", "till", "x_flour")]
    assert deps(run(project, [asset, *others], selection=["oven"])) == {"x_loaves": {"oven", "till", "x_flour"}}
    assert asked == [("source", "till", "sales")]
    assert outputs(asset)["x_loaves"].metadata["duckdb/table"] == "mine"
    assert outputs(asset)["x_loaves"].metadata["duckdb/schema"] == "main"


def test_a_wrong_definition_says_what_is_wrong(project, tmp_path):
    folder = project.project_dir
    with pytest.raises(ValueError, match=r"no dbt_project\.yml"):
        DbtProject(tmp_path)
    with pytest.raises(pydantic.ValidationError, match="no_such_field"):
        DbtProject(folder, no_such_field="x")
    with pytest.raises(FileNotFoundError, match=r"elsewhere.manifest\.json.*prepare"):
        DbtProject(folder, target_path="elsewhere").assets()
    with pytest.raises(ValueError, match="selector= cannot be combined"):
        project.assets(selector="daily", exclude="x")
    with pytest.raises(TypeError, match="select= must be one string"):
        project.assets(select=["loaves"])
    with pytest.raises(ValueError, match="selects no model"):
        project.assets(select="dough")
    with pytest.raises(DbtError, match=r"[Pp]rofile (named )?'other'"):
        DbtProject(folder, profile="other").assets(select="loaves")
    with pytest.raises(ValueError, match="has no name"):
        DbtProject(folder, asset_def_fn=lambda node: rs.AssetDef()).assets()
    with pytest.raises(ValueError, match="both get the output name 'prices'"):
        DbtProject(folder, asset_def_fn=lambda node: node.output_def(name=node.name)).assets()
    with pytest.raises(TypeError, match="must be a generator"):
        project.assets()(lambda context, dbt: None)
    project.manifest_path.write_bytes(project.manifest_path.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"not a whole dbt manifest.*prepare"):
        project.assets()


def test_a_body_must_take_its_resource_but_a_plain_asset_need_not(project):
    @project.assets()
    def models(context):
        yield from DbtResource(project).cli(["build"], context)

    @rs.Asset
    def plain(context: rs.AssetExecutionContext):
        assert list(DbtResource(project).cli(["seed"], context)) == []

    outcome = run(project, [models, plain])
    assert "TypeError: 'models' must take its DbtResource as a parameter" in outcome.failed["loaves"]
    assert set(outcome.materialized) == {"plain"}


def test_a_resource_takes_each_field_from_itself_then_the_project_then_the_environment(project, monkeypatch):
    for name in ("PROJECT_DIR", "PROFILES_DIR", "PROFILE", "TARGET", "EXECUTABLE"):
        monkeypatch.setenv(f"DBT_{name}", "env")
    monkeypatch.setenv("DBT_TIMEOUT", "3")
    resource = DbtResource(project_dir=DbtProject(project.project_dir, profile="p", target="p"), target="mine")
    assert (resource.project_dir, resource.profiles_dir) == (project.project_dir, Path.cwd() / "env")
    assert (resource.profile, resource.target, resource.executable, resource.timeout) == ("p", "mine", "env", None)
    assert DbtResource().project_dir == Path.cwd() / "env"
    assert pickle.loads(pickle.dumps(project)).manifest_path == project.project_dir / "target" / "manifest.json"


def test_a_command_outside_a_step_logs_keeps_artifacts_and_has_results(tmp_path, caplog):
    files = {
        "models/good.sql": "select null as id union all select null",
        "models/bad.sql": BROKEN,
        "models/after.sql": "from {{ ref('bad') }}",
        "models/properties.yml": with_tests(good=["not_null"]),
    }
    invocation = DbtResource(unparsed(tmp_path, files)).cli(["build"], target_path="kept")
    with caplog.at_level(logging.INFO, "rivers.integrations.dbt.resource"), pytest.raises(DbtError) as raised:
        invocation.wait()
    lines = str(raised.value).splitlines()
    assert lines[0] == "dbt build failed with exit code 1"
    assert "- after: skipped: something upstream of it failed" in lines
    assert "no_such_table" in str(raised.value)
    assert ("OK model" if V2 else "OK created sql view model") in caplog.text
    assert {"manifest.json", "run_results.json", "dbt.log"} <= set(os.listdir(tmp_path / "kept"))
    results = {result.name: result for result in invocation.results}
    statuses = {name: result.status for name, result in results.items()}
    assert statuses == {"good": "success", "bad": "error", "after": "skipped", "not_null_good_id": "fail"}
    test = results["not_null_good_id"]
    assert (test.resource_type, test.failures, test.tested) == ("test", 2, ("model.bakery.good",))
    with pytest.raises(RuntimeError, match="runs once"):
        invocation.wait()


def test_what_is_missing_is_named_with_its_fix(project, tmp_path, monkeypatch):
    def fails(match, args=("build",), **fields):
        with pytest.raises(Exception, match=match):
            DbtResource(**{"project_dir": project, **fields}).cli(args).wait()

    fails(r"no dbt_project\.yml in .*Point project_dir", project_dir=tmp_path)
    fails("Cannot start dbt.*no-such-dbt", executable="no-such-dbt")
    fails("not set: NO_SUCH_TARGET", target="${NO_SUCH_TARGET}")
    fails("list of words", args="build")
    fails(r"not a dict.*json\.dumps", args=["build", "--vars", {"oven": None}])
    fails(r"(?s)exit code [12].*(No such option|unexpected argument).*--bake", args=["build", "--bake"])
    write(project.project_dir, {"profiles.yml": profiles(dev={**DUCKDB, "path": "{{ env_var('NO_SUCH_PATH') }}"})})
    fails(r"(?s)exit code [12].*'NO_SUCH_PATH'")


def test_doctor_finds_dbt_and_its_adapters(monkeypatch):
    findings = list(rivers_dbt.doctor())
    assert all(finding.ok or finding.optional for finding in findings)
    details = {finding.subject: finding.detail for finding in findings}
    assert details["dbt engine"].startswith(f"v{2 if V2 else 1} (dbt")
    assert V2 or "duckdb" in details["dbt adapter"]
    monkeypatch.setenv("DBT_EXECUTABLE", "no-such-dbt")
    assert [finding.ok for finding in rivers_dbt.doctor()] == [False]
