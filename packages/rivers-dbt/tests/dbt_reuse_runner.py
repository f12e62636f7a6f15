"""A rivers process that can be killed: `dbt_reuse_runner.py FOLDER DATABASE`. Each line of its input asks for a run."""

import json
import os
import sys

import rivers as rs
from dbt_projects import step
from dbt_runs import errors, value

import rivers_integration_kit as kit
from rivers_dbt import DbtProject, DbtResource, sources_from
from rivers_integration_kit import testing
from rivers_integration_kit.testing.servers import Postgres

folder, database = sys.argv[1], Postgres(**json.loads(sys.argv[2]))
storage = rs.Storage.embedded(f"{folder}/storage")


def load(table):
    """Whether there were new rows."""
    moved = f"with new as (delete from inbox.{table} returning *) insert into raw.{table} select * from new returning 1"
    rows = database.sql(moved)
    if order["loaders_fail"]:
        raise ConnectionError("the source hung up")
    return bool(rows)


@rs.Asset(metadata=kit.table_metadata("raw", "a"))
def a():
    load("a")
    return rs.Materialization(data_version=database.sql("select count(*) from raw.a")[0][0])


def load_b(context):
    with kit.Ledger(context, ["b"], title="The load failed") as ledger:
        yield ledger.written("b", changed=load("b"))


b = kit.multi_asset(load_b, [rs.AssetDef("b", metadata=kit.table_metadata("raw", "b"))])

for line in sys.stdin:
    order = json.loads(line)
    project = DbtProject(folder, source_asset_fn=sources_from(a, b))
    project.prepare(if_stale=True)
    models = [step(project)] if order["one_step"] else project.model_assets()
    resources = {"dbt": DbtResource(project, reuse=order["reuse"], vars=order["vars"])}
    outcome = testing.materialize([a, b, *models], resources, storage=storage, selection=order["selection"])
    recorded = outcome.materialized | outcome.observed
    why = {name: value(each, "dbt/reuse") for name, each in recorded.items() if "dbt/reuse" in each}
    with open(f"{folder}/draft.json", "w") as answer:
        json.dump({"success": outcome.success, "errors": errors(outcome), "why": why}, answer)
    os.replace(answer.name, f"{folder}/answer.json")
