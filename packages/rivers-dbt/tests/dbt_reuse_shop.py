"""A project on DuckDB with a loader, which runs again and again on one storage."""

import rivers as rs
from dbt_projects import project_of, query, step, write
from dbt_runs import errors, value
from rivers.testing import memory_storage

from rivers_dbt import DbtResource, sources_from
from rivers_integration_kit import testing

RAW = {"name": "raw", "schema": "raw", "tables": [{"name": "orders"}]}
SOURCES = {"version": 2, "sources": [RAW]}
ORDERS = "{{ source('raw', 'orders') }}"


class Shop:
    """`form` is `steps` for `model_assets()`, and `one` for `assets()`. The loader's data version is its row count."""

    def __init__(self, folder, files, form="steps", *, commands=(), **options):
        self.storage, self.form, self.commands, self.options = memory_storage(), form, commands, options
        self.statements, self.loader_fails = [], False

        @rs.Asset(name="raw_orders", metadata={"table/schema": "raw", "table/name": "orders"})
        def loader():
            while self.statements:
                self.query(self.statements.pop(0))
            if self.loader_fails:
                raise ConnectionError("the source hung up")
            return rs.Materialization(data_version=str(self.query("select count(*) from raw.orders")[0][0]))

        self.loader = loader
        self.project = project_of(
            folder, {"models/sources.yml": SOURCES, **files}, source_asset_fn=sources_from(loader)
        )
        self.query("create schema raw; create table raw.orders as select 1 as id")

    def query(self, sql):
        return query(self.project, sql)

    def load(self, *ids):
        self.statements += [f"insert into raw.orders (id) values ({each})" for each in ids]

    def edit(self, files):
        write(self.project.project_dir, files)
        self.project.prepare()

    def assets(self):
        if self.form == "one":
            return [step(self.project, *self.commands, **self.options)]
        return self.project.model_assets(args=self.commands[0] if self.commands else ["build"], **self.options)

    def run(self, *, fails=False, resource=None, **options):
        """What became of each model, as `dbt/reuse` says."""
        resources = {"dbt": DbtResource(self.project, **{"reuse": True, **(resource or {})})}
        self.outcome = testing.materialize([self.loader, *self.assets()], resources, storage=self.storage, **options)
        assert self.outcome.success != fails, errors(self.outcome)
        recorded = self.outcome.materialized | self.outcome.observed
        self.why = {name: value(each, "dbt/reuse") for name, each in recorded.items() if "dbt/reuse" in each}
        return self.why

    def built(self, **options):
        return {name for name, why in self.run(**options).items() if why.startswith("built")}

    def version(self, name):
        return self.storage.get_asset_record(name).last_data_version
