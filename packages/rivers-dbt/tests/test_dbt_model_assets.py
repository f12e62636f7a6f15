"""One step for each model."""

import pytest
import rivers as rs
from dbt_projects import BROKEN, ONE, TABLE, V2, outputs, project_of, query, refers_to, with_tests, write
from dbt_runs import deps, errors, run, tables, value

from rivers_dbt import DbtResource
from rivers_integration_kit import testing


def test_python_can_sit_between_models_and_nothing_is_stale_after_a_clean_build(tmp_path):
    meta = {"meta": {"rivers": {"asset": "scored"}}}
    scores = {"name": "scores", **({"config": meta} if V2 else meta)}
    source = {"name": "app", "schema": "main", "tables": [scores]}
    files = {
        "seeds/flour.csv": "id\n1\n",
        "models/loaves.sql": TABLE + "from {{ ref('flour') }}",
        "models/ranking.sql": TABLE + "from {{ source('app', 'scores') }}",
        "models/properties.yml": {**with_tests(loaves=["unique"]), "sources": [source]},
    }
    project = project_of(tmp_path, files)

    @rs.Asset(deps=[rs.AssetDef.dep("loaves")])
    def scored():
        query(project, "create table scores as select id * 10 as score from loaves")
        return rs.Materialization()

    steps = project.model_assets(resource_key="warehouse", group="bakery")
    outcome = testing.materialize([*steps, scored], {"warehouse": DbtResource(project)})
    assert outcome.success, errors(outcome)
    assert sorted(each.name for each in steps) == ["flour", "loaves", "ranking"]
    assert query(project, "from ranking") == [(10,)]
    assert value(outcome.materialized["loaves"], "dbt/tests") == {"unique_loaves_id": "pass"}
    statuses = outcome.repo.storage.compute_staleness()
    assert {status for status, _ in statuses.values()} == {"UpToDate"}


def test_a_failure_skips_exactly_its_dependents(tmp_path, executor):
    files = {
        "models/a_good.sql": ONE,
        "models/bad.sql": TABLE + "select null::int as id",
        "models/after_good.sql": "from {{ ref('a_good') }}",
        "models/after_bad.sql": "from {{ ref('bad') }}",
        "models/properties.yml": with_tests(bad=["not_null"]),
    }
    project = project_of(tmp_path, files)
    outcome = run(project, project.model_assets(), executor=executor)
    assert set(outcome.materialized) == {"a_good", "after_good"}
    assert "not_null_bad_id" in outcome.failed["bad"]
    assert "Skipped" in outcome.failed["after_bad"]
    assert "after_bad" not in tables(project)


def test_no_test_goes_unrun_for_want_of_a_model_of_its_own(tmp_path):
    source = {"name": "till", "schema": "main", "tables": with_tests(sales=["not_null"])["models"]}
    tests = with_tests(orders=[refers_to("shops"), refers_to("totals")], shops=[refers_to("orders")], dough=["unique"])
    files = {
        "models/dough.sql": "{{ config(materialized='ephemeral') }} from {{ source('till', 'sales') }}",
        "models/orders.sql": TABLE + "from {{ ref('dough') }}",
        "models/shops.sql": ONE,
        "models/totals.sql": "from {{ ref('orders') }}",
        "models/properties.yml": {**tests, "sources": [source]},
    }
    project = project_of(tmp_path, files)
    query(project, "create table sales as select 1 as id")
    outcome = run(project, project.model_assets())
    assert outcome.success, errors(outcome)
    ran = [line.split(" PASS ")[1].split()[0] for line in outcome.log.splitlines() if " PASS " in line]
    assert sorted(ran) == [
        "relationships_orders_id__id__ref_shops_",
        "relationships_orders_id__id__ref_totals_",
        "relationships_shops_id__id__ref_orders_",
        "source_not_null_till_sales_id",
        "unique_dough_id",
    ]
    assert deps(outcome) in (
        {"orders": {"shops"}, "totals": {"orders"}},
        {"shops": {"orders"}, "totals": {"orders"}},
    )


def test_two_definitions_agree_on_which_runs_a_test_that_reads_both(tmp_path, caplog):
    files = {"models/orders.sql": ONE, "models/shops.sql": ONE}
    project = project_of(tmp_path, {**files, "models/properties.yml": with_tests(orders=[refers_to("shops")])})
    outcome = run(project, [*project.model_assets(select="orders"), *project.model_assets(select="shops shosp")])
    assert outcome.success, errors(outcome)
    assert deps(outcome) == {"orders": {"shops"}}
    assert outcome.log.count("PASS relationships_orders_id") == 1
    assert V2 or "'shosp' does not match any" in caplog.text


def test_options_and_args_apply_to_each_step(tmp_path):
    project = project_of(tmp_path, {"models/rye.sql": "select {{ var('n', 0) }} as n", "models/spelt.sql": BROKEN})
    steps = project.model_assets(exclude="spelt", args=["run", "--vars", "n: 5"])
    assert run(project, steps).success
    assert query(project, "from rye") == [(5,)]
    with pytest.raises(ValueError, match="every step would run all of `dbt source freshness`"):
        project.model_assets(args=["source", "freshness", "-s", "source:till"])
    with pytest.raises(TypeError, match="list of words"):
        project.model_assets(args="build")
    outcome = testing.materialize(steps, {"dbt": rs.Resource()})
    assert "is a Resource, not a DbtResource" in errors(outcome)


def test_meta_configures_an_output(tmp_path):
    meta = {"rivers": {"name": "rye_bread", "group": "shelf", "pool": "oven", "deps": ["delivery"]}}
    files = {
        "models/rye.sql": ONE,
        "models/toast.sql": "from {{ ref('rye') }}",
        "models/properties.yml": {"models": [{"name": "rye", "config": {"meta": meta}}]},
    }
    project = project_of(tmp_path, files)
    steps = project.model_assets()
    output = {name: each for step in steps for name, each in outputs(step).items()}["rye_bread"]
    assert (output.group, output.pool) == ("shelf", [("oven", 1)])
    delivery = rs.Asset(name="delivery")(lambda: 1)
    outcome = run(project, [*steps, delivery], selection=["delivery"])
    assert deps(outcome) == {"rye_bread": {"delivery"}, "toast": {"rye_bread"}}

    write(tmp_path, {"models/toast.sql": "{{ config(meta={'rivers': {'grop': 'x'}}) }} " + ONE})
    project.prepare()
    with pytest.raises(ValueError, match=r"meta\.rivers of model\.bakery\.toast is not valid \(grop: .*name, group"):
        project.assets()
