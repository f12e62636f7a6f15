"""Small real dbt projects."""

import functools
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

import duckdb
import yaml

from rivers_dbt import DbtProject, DbtResource

os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("DBT_SEND_ANONYMOUS_USAGE_STATS", "false")

DBT = str(Path(sys.executable).with_name("dbt"))
HAS_FUNCTIONS = not importlib.metadata.version("dbt-core").startswith(("1.9.", "1.10."))
DUCKDB = {"type": "duckdb", "path": "wh.duckdb", "threads": 2}
TABLE = "{{ config(materialized='table') }} "
APPEND = "{{ config(materialized='incremental') }} "
ONE = TABLE + "select 1 as id"
BROKEN = "select * from no_such_table"
SLOW = TABLE + "select max(hash(range)) as n from range(1000000000000)"


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_text(content if isinstance(content, str) else yaml.safe_dump(content), encoding="utf-8")


def profiles(**targets):
    return {"bakery": {"target": "dev", "outputs": {"dev": DUCKDB, **targets}}}


def settings(**more):
    return {"name": "bakery", "profile": "bakery", **more}


def unparsed(folder, files, **fields):
    write(folder, {"dbt_project.yml": settings(), "profiles.yml": profiles(), **files})
    return DbtProject(folder, **fields)


@functools.cache
def _parsed_macros():
    """Most of a first parse goes into dbt's own macros, which are the same for every project."""
    with tempfile.TemporaryDirectory() as folder:
        project = unparsed(folder, {})
        project.prepare()
        return project.manifest_path.with_name("partial_parse.msgpack").read_bytes()


def project_of(folder, files, **fields):
    project = unparsed(folder, files, **fields)
    project.manifest_path.parent.mkdir(parents=True, exist_ok=True)
    project.manifest_path.with_name("partial_parse.msgpack").write_bytes(_parsed_macros())
    project.prepare()
    return project


def with_tests(**tests_by_model):
    """A properties file with these tests on each model's column `id`."""
    models = [{"name": name, "columns": [{"name": "id", "data_tests": on}]} for name, on in tests_by_model.items()]
    return {"version": 2, "models": models}


def refers_to(model):
    return {"relationships": {"to": f"ref('{model}')", "field": "id"}}


def step(project, *commands, **options):
    """The project's multi-asset, whose body runs these commands. The default is `build`."""

    @project.assets(**options)
    def models(context, dbt: DbtResource):
        for args in commands or [["build"]]:
            yield from dbt.cli(args, context)

    return models


def query(project, sql, file="wh.duckdb"):
    with duckdb.connect(project.project_dir / file) as connection:
        return connection.execute(sql).fetchall()


def outputs(asset):
    return {output.name: output for output in asset.output_defs}
