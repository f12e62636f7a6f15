"""A run builds exactly what it selected."""

import contextlib
import json
import os
import shutil

import psutil
import pytest
import rivers as rs
from dbt_projects import (
    DUCKDB,
    TABLE,
    V2,
    generic,
    outputs,
    profiles,
    project_of,
    query,
    refers_to,
    step,
    with_tests,
    write,
)
from dbt_runs import each_dbt, errors, publisher, run, tables, value
from hypothesis import given, settings
from hypothesis import strategies as st

from rivers_dbt import DbtProject, DbtResource
from rivers_dbt.definition.selection import pattern
from rivers_dbt.plan.args import Args

pytestmark = pytest.mark.slow

ONE = "select 1 as id"
ALL = {"orders", "lines", "rye", "shops"}


def selectors(**definitions):
    return {"selectors": [{"name": name, "definition": definition} for name, definition in definitions.items()]}


ALWAYS_FAILS = generic("accepted_values", {"tags": ["strict"]}, values=[0])
FILES = {
    "models/orders.sql": ONE,
    "models/orders/lines.sql": "from {{ ref('orders') }}",
    "models/odd, [one] out/rye.sql": ONE,
    "models/shops.sql": ONE,
    "models/properties.yml": with_tests(orders=["unique"], lines=[refers_to("orders")], shops=[ALWAYS_FAILS]),
    "selectors.yml": selectors(lenient={"union": ["fqn:*", {"exclude": ["tag:strict"]}]}, few="rye"),
    "profiles.yml": {
        **profiles(other={**DUCKDB, "path": "other.duckdb"}),
        "spare": {"target": "other", "outputs": {"other": {**DUCKDB, "path": "spare.duckdb"}}},
    },
}


@each_dbt
def test_a_subset_is_built_without_its_namesake_folder_or_the_tests_of_its_children(project, executable):
    outcome = run(project, step(project), DbtResource(project, executable=executable), selection=["orders", "rye"])
    assert outcome.success, errors(outcome)
    assert set(outcome.materialized) == tables(project) == {"orders", "rye"}
    assert value(outcome.materialized["orders"], "dbt/tests") == {"unique_orders_id": "pass"}


def test_a_subset_runs_a_test_that_reads_two_of_its_unrelated_outputs(project):
    files = {"models/shops.sql": "select 2 as id", "models/properties.yml": with_tests(shops=[refers_to("orders")])}
    write(project.project_dir, files)
    project.prepare()
    assert run(project, step(project), selection=["shops", "rye"]).success
    outcome = run(project, step(project, gate="never"), selection=["shops", "orders"])
    assert set(outcome.materialized) == {"orders"}
    assert "relationships_shops_id" in outcome.failed["shops"]


def test_a_definition_does_not_run_the_tests_of_tables_that_are_built_after_it(project):
    outcome = run(project, step(project, select="path:models/orders.sql"))
    assert outcome.success, errors(outcome)
    assert set(outcome.materialized) == tables(project) == {"orders"}


def test_an_exclude_in_args_narrows_the_run(project):
    outcome = run(project, step(project, ["build", "--exclude", "rye"]), selection=["orders", "rye"])
    assert outcome.success, errors(outcome)
    assert set(outcome.materialized) == tables(project) == {"orders"}
    outcome = run(project, step(project, ["build", "--exclude=shops", "lines"], selector="lenient"))
    assert set(outcome.materialized) == tables(project) == {"orders", "rye"}
    assert set(outcome.observed) == {"shops", "lines"}


def test_a_selection_in_args_replaces_the_runs(project):
    outcome = run(project, step(project, ["build", "--selector", "few"]), selection=["orders"])
    assert outcome.success, errors(outcome)
    assert (outcome.materialized, tables(project)) == ({}, {"rye"})
    assert "dbt built model.bakery.rye, which is not an output of this run" in outcome.log


def test_a_target_or_profile_in_args_wins(project):
    asset = step(project, ["-t", "other", "run", "--profile=spare"])
    outcome = run(project, asset, DbtResource(project, profile="bakery", target="dev"), selection=["rye"])
    assert outcome.success, errors(outcome)
    assert 'dbt built "spare"."main"."rye", but the asset\'s metadata says "wh"."main"."rye"' in outcome.log
    assert [path.name for path in project.project_dir.glob("*.duckdb")] == ["spare.duckdb"]


@pytest.mark.parametrize("definition", [{"selector": "lenient"}, {"exclude": "tag:strict"}], ids=str)
def test_a_subset_leaves_out_the_tests_that_its_definition_left_out(project, definition):
    outcome = run(project, step(project, **definition), selection=["shops"])
    assert outcome.success, errors(outcome)
    assert set(outcome.materialized) == tables(project) == {"shops"}


def test_what_is_recorded_is_what_is_built_when_selectors_yml_is_edited(project):
    before = step(project, selector="few")
    files = os.listdir(project.manifest_path.parent)
    write(project.project_dir, {"selectors.yml": selectors(few={"union": ["rye", "lines", "orders"]})})
    outcome = run(project, before)
    assert set(outcome.materialized) == tables(project) == {"rye"}
    assert V2 or "Not building model.bakery.lines, model.bakery.orders" in outcome.log
    assert set(outputs(step(project, selector="few"))) == {"rye", "lines", "orders"}
    assert len(os.listdir(project.manifest_path.parent)) == len(files)


def test_a_model_that_is_gone_or_no_longer_a_table_says_that_the_manifest_is_out_of_date(project):
    asset = step(project, ["run"])
    ephemeral = "{{ config(materialized='ephemeral') }} " + ONE
    write(project.project_dir, {"models/odd, [one] out/rye.sql": None, "models/shops.sql": ephemeral})
    outcome = run(project, asset)
    assert set(outcome.materialized) == tables(project) == {"orders", "lines"}
    for line in ("- rye: models/odd, [one] out/rye.sql is gone. ", "- shops: dbt found no such node to build. "):
        assert line + "The manifest is out of date: run DbtProject.prepare()" in errors(outcome)


def test_relative_directories_work_from_a_worker_that_is_somewhere_else(project, monkeypatch, executor):
    write(project.project_dir.parent, {"keys/profiles.yml": profiles()})
    write(project.project_dir, {"profiles.yml": None})
    monkeypatch.chdir(project.project_dir.parent)
    relative, resource = DbtProject("bakery", profiles_dir="keys"), DbtResource("bakery", profiles_dir="keys")
    monkeypatch.chdir(project.project_dir / "models")
    outcome = run(relative, step(relative), resource, selection=["rye"], executor=executor)
    assert set(outcome.materialized) == {"rye"}, errors(outcome)


def test_only_what_was_modified_is_built_against_a_deferred_state(project):
    assert run(project, step(project, ["run"])).success
    shutil.copytree(project.manifest_path.parent, project.project_dir / "state")
    changes = {
        "models/orders/lines.sql": TABLE + "select id + 1 as id from {{ ref('orders') }}",
        "profiles.yml": profiles(dev={**DUCKDB, "schema": "trial"}),
    }
    write(project.project_dir, changes)
    project.prepare()
    outcome = run(project, step(project, ["run", "--select", "state:modified+", "--defer", "--state", "state"]))
    assert outcome.success, errors(outcome)
    assert (set(outcome.materialized), set(outcome.observed)) == ({"lines"}, ALL - {"lines"})
    assert query(project, "from trial.lines") == [(2,)]


@pytest.mark.v1
def test_nearly_all_of_many_outputs_are_selected_off_the_command_line(tmp_path):
    names = [f"loaf_{number}" for number in range(30)]
    project = project_of(tmp_path, {f"models/{'long_' * 40}/{name}.sql": ONE for name in names})
    command_lines = []

    @project.assets()
    def models(context, dbt: DbtResource):
        for result in dbt.cli(["run"], context):
            for child in [] if command_lines else psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    command_lines.append(" ".join(child.cmdline()))
            yield result

    outcome = run(project, models, DbtResource(project, column_schema=False, compiled_sql=False), selection=names[1:])
    assert set(outcome.materialized) == tables(project) == set(names[1:])
    assert command_lines
    assert not any("loaf_" in line for line in command_lines)


def test_an_asset_between_two_outputs_of_one_step_is_refused(project):
    write(project.project_dir, {"models/shops.sql": "{{ config(meta={'rivers': {'deps': 'geocoded'}}) }} " + ONE})
    project.prepare()

    @rs.Asset
    def addresses(orders): ...

    with pytest.raises(ValueError, match=r"geocoded comes after orders and before shops.*model_assets\(\)"):
        rs.CodeRepository(assets=[step(project), addresses, publisher("geocoded", "addresses")])
    with pytest.raises(ValueError, match="two definitions"):
        rs.CodeRepository([step(project), publisher("geocoded", "lines")])

    @rs.Asset.from_graph()
    def composed(shops): ...

    outside = rs.Asset.external(name="geocoded", io_handler=rs.InMemoryIOHandler())
    rs.CodeRepository([step(project), outside, composed, publisher("report", "shops")])
    rs.CodeRepository([*project.model_assets(), publisher("geocoded", "lines")])


def test_rivers_still_runs_such_an_asset_out_of_order():
    ran = []

    @rs.Asset.from_multi(output_defs=[rs.AssetDef("first"), rs.AssetDef("last", deps=[rs.AssetDef.dep("between")])])
    def both():
        ran.append("both")
        yield from (rs.Materialization(output_name=name) for name in ("first", "last"))

    assert rs.CodeRepository([both, publisher("between", "first")]).materialize().success
    assert ran == ["both"]


PART = st.text("ab_1 ,*?[]!-+@:é", min_size=1, max_size=4)


@pytest.mark.v1
@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(PART, min_size=1, max_size=3), PART)
def test_a_pattern_selects_its_node_and_nothing_in_a_folder_of_that_name(parts, inner):
    from dbt.graph.selector_methods import is_selected_node
    from dbt.graph.selector_spec import RAW_SELECTOR_PATTERN

    fqn = ["bakery", *parts]
    assert not set(pattern(fqn)) & set(" ,")
    spec = RAW_SELECTOR_PATTERN.match(pattern(fqn))
    assert (spec["method"], spec["children"]) == ("fqn", None)
    assert is_selected_node(fqn, spec["value"], False)
    assert not is_selected_node([*fqn, inner], spec["value"], False)


@pytest.mark.v1
def test_the_command_is_found_after_any_of_dbts_global_options():
    from dbt.cli.main import cli

    for option in (option for option in cli.params if "deprecated" not in option.name):
        for name in option.opts:
            words = [name] if option.is_flag else [name, "test"]
            assert Args.parse([*words, "source", "freshness", "-s", "x"], {}).command == "source freshness", name
    assert Args.parse(["run-operation", "build", "--args", json.dumps({"a": "=b"})], {}).command == "run-operation"
