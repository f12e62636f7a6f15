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
os.environ.setdefault("DBT_DISABLE_VERSION_CHECK", "1")
# With this, v2 looks for every driver in ADBC_DRIVER_PATH, and downloads none.
os.environ.setdefault("DBT_LOAD_STANDARD_SNOWFLAKE_DRIVER", "1")
os.environ.setdefault("DBT_ALLOW_EXPERIMENTAL_ADAPTERS", "true")  # PostgreSQL

DBT = str(Path(sys.executable).with_name("dbt"))
# The tests run on the dbt that is installed. Those marked `v1` or `v2` are left out on the other.
VERSION = next(each.version for name in ("dbt-core", "dbt") for each in importlib.metadata.distributions(name=name))
V2 = not VERSION.startswith("1.")
HAS_FUNCTIONS = not VERSION.startswith(("1.9.", "1.10."))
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
    if not V2:
        project.manifest_path.parent.mkdir(parents=True, exist_ok=True)
        project.manifest_path.with_name("partial_parse.msgpack").write_bytes(_parsed_macros())
    project.prepare()
    return project


def with_tests(**tests_by_model):
    """A properties file with these tests on each model's column `id`."""
    models = [{"name": name, "columns": [{"name": "id", "data_tests": on}]} for name, on in tests_by_model.items()]
    return {"version": 2, "models": models}


def generic(name, config=None, **arguments):
    """A generic test. v2 wants its arguments under a key that dbt 1.9 does not know."""
    return {name: ({"arguments": arguments} if V2 else arguments) | ({"config": config} if config else {})}


def refers_to(model):
    return generic("relationships", to=f"ref('{model}')", field="id")


def built(table):
    """What dbt's log says of a table that it has built."""
    return f"OK {'' if V2 else 'created sql table '}model {table}"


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
