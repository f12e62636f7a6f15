"""What must hold on each warehouse. The files `warehouse_*.py` need large adapters, and run only when named."""

import json

import pytest
import rivers as rs
from dbt_projects import APPEND, TABLE, generic, settings, step, unparsed, with_tests, write
from dbt_runs import errors, run, value

from rivers_dbt import DbtResource
from rivers_integration_kit.testing import PluginContract, Scenario

TWICE = rs.RetryPolicy(max_retries=1)


def project_on(target, folder, files):
    project = unparsed(folder, {"profiles.yml": {"bakery": {"target": "dev", "outputs": {"dev": target}}}, **files})
    project.prepare()
    return project


def types_of(outcome, name):
    return {column: about["type"] for column, about in value(outcome.materialized[name], "rivers/schema").items()}


class WarehouseContract(PluginContract):
    """A subclass has a fixture `warehouse`: an empty schema, with its `target` and `count(table)`.

    Attributes:
        model_settings: For the incremental models.
        merges: Whether one with a `unique_key` then replaces its rows.
        types: For some SQL expressions, the types that the warehouse gives them.
    """

    name, module, heavy_modules = "dbt", "rivers_dbt", ("dbt", "dbt_common")
    merges: bool
    counts_rows: bool
    types: dict[str, str]
    model_settings: dict[str, str]

    @pytest.fixture(autouse=True)
    def _connect(self, warehouse):
        self.warehouse = warehouse

    def make_scenario(self, folder, secret):
        fragile = TABLE + "select 1 as id"
        files = {"models/rye.sql": APPEND + "select 1 as id", "models/spelt.sql": fragile}
        project = project_on(self.warehouse.target, folder, files)
        args = ["build", "--vars", json.dumps({"api_token": secret})]
        broken = TABLE + "select cast('{{ var('api_token') }}' as int) as id"
        return Scenario(
            assets=project.assets,
            run=lambda context, dbt: dbt.cli(args, context),
            resource=DbtResource(project_dir=project),
            steady="rye",
            fragile="spelt",
            counts_rows=self.counts_rows,
            writes=self.warehouse.count,
            sabotage=lambda: write(folder, {"models/spelt.sql": broken}),
            repair=lambda: write(folder, {"models/spelt.sql": fragile}),
        )

    def test_a_failed_test_is_retried_only_where_the_model_merges(self, tmp_path):
        files = {
            "dbt_project.yml": settings(models=self.model_settings),
            "models/keyed.sql": "{{ config(materialized='incremental', unique_key='id') }} select 1 as id",
            "models/log.sql": APPEND + "select 1 as id",
            "models/properties.yml": with_tests(
                **{name: [generic("accepted_values", values=[2], quote=False)] for name in ("keyed", "log")}
            ),
        }
        project = project_on(self.warehouse.target, tmp_path, files)
        outcome = run(project, project.model_assets(retry=TWICE))
        assert set(outcome.failed) == {"keyed", "log"}
        assert (self.warehouse.count("keyed"), self.warehouse.count("log")) == (1, 1)
        assert outcome.log.count("OK created sql incremental model") == 2 + self.merges, errors(outcome)

    def test_a_new_table_and_a_view_have_their_exact_columns(self, tmp_path):
        columns = ", ".join(f"{sql} as c{number}" for number, sql in enumerate(self.types))
        files = {"models/rye.sql": f"{TABLE} select {columns}", "models/slice.sql": "select c0 from {{ ref('rye') }}"}
        project = project_on(self.warehouse.target, tmp_path, files)
        outcome = run(project, step(project))
        assert outcome.success, errors(outcome)
        assert list(types_of(outcome, "rye").values()) == list(self.types.values())
        assert list(types_of(outcome, "slice").values()) == list(self.types.values())[:1]
