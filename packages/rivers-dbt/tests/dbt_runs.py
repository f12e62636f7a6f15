"""Runs a project's assets, and reads what the run left."""

import contextlib
import json
import os

import psutil
import pyarrow
import pytest
import rivers as rs
from dbt_projects import DBT, query

from rivers_dbt import DbtResource
from rivers_integration_kit import testing

# Another executable starts cold each time.
each_dbt = pytest.mark.parametrize(
    "executable", [None, pytest.param(DBT, marks=pytest.mark.slow)], ids=["installed", "executable"]
)


def run(project, assets, resource=None, **options):
    assets = assets if isinstance(assets, list) else [assets]
    return testing.materialize(assets, {"dbt": resource or DbtResource(project_dir=project)}, **options)


def tables(project, file="wh.duckdb"):
    return {name for (name,) in query(project, "select table_name from information_schema.tables", file)}


def v2_processes(project, parent=None):
    """The command line of each dbt v2 that is running in this project."""
    found = {}
    for each in psutil.Process(parent).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it can end meanwhile
            if each.name() == "dbt" and each.cwd() == os.path.realpath(project.project_dir):
                found[each] = each.cmdline()
    return {each: words for each, words in found.items() if words}


def deps(outcome):
    """Each asset's deps, as rivers resolved them."""
    found = {}
    for child, parent in json.loads(outcome.repo.storage.kv_get("graph_topology:default"))["edges"]:
        found.setdefault(child, set()).add(parent)
    return found


def value(metadata, key):
    """A metadata value, from the form in which rivers stores it."""
    ((kind, fields),) = json.loads(metadata[key]).items()
    if kind == "Schema":
        schema = pyarrow.schema(rs.Schema.from_ipc(bytes(fields["ipc_bytes"])))
        return {field.name: {k.decode(): v.decode() for k, v in field.metadata.items()} for field in schema}
    return json.loads(fields["value"]) if kind == "Json" else next(iter(fields.values()))


def errors(outcome):
    return "\n".join(sorted(set(outcome.failed.values())))


def publisher(name, *upstream):
    """A Python asset downstream of these."""

    def publish():
        return rs.Materialization()

    return rs.Asset(name=name, deps=[rs.AssetDef.dep(each) for each in upstream])(publish)
