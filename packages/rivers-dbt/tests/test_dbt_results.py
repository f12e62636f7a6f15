"""A materialization means that the data was written, and passed its tests."""

import inspect
import shutil

import pyarrow
import pytest
import rivers as rs
from dbt_projects import (
    BROKEN,
    DUCKDB,
    ONE,
    TABLE,
    V2,
    profiles,
    project_of,
    query,
    step,
    with_tests,
    write,
)
from dbt_runs import each_dbt, errors, run, tables, value
from rivers.integrations.duckdb import DuckDBIOHandler, DuckDBResource

from rivers_dbt import DbtError, DbtResource

NULLS = TABLE + "select null::int as id from range(3)"
ALL = {"flour", "rye", "spelt"}
SOURCES = """
sources:
  - name: mill
    schema: main
    tables:
      - {name: flour, %s}
"""
FRESHNESS = 'loaded_at_field: "now()::timestamp", freshness: {warn_after: {count: 2, period: day}}'


FILES = {
    "seeds/flour.csv": "id\n1\n",
    "models/rye.sql": ONE + " -- {{ source('mill', 'flour') }}",
    "models/spelt.sql": ONE,
    "models/properties.yml": with_tests(rye=["unique"], spelt=["not_null"]),
    "models/sources.yml": SOURCES % (f"config: {{{FRESHNESS}}}" if V2 else FRESHNESS),
    "macros/greet.sql": "{% macro greet() %}{{ log('good morning', info=true) }}{% endmacro %}",
}


def test_commands_that_write_no_real_data_record_nothing_and_say_why(project):
    asset = step(project, ["compile"], ["parse"], ["build", "--empty"], ["show", *(["-s", "rye"] if V2 else [])])
    outcome = run(project, asset)
    assert outcome.success, errors(outcome)
    assert (outcome.materialized, set(outcome.observed)) == ({}, ALL)
    assert value(outcome.observed["rye"], "reason") == "dbt show builds no model"
    assert "rye: not written: dbt build --empty does not write the real data" in outcome.log
    assert "rye: not written: dbt compile builds no model" in outcome.log


def test_empty_also_counts_when_it_comes_from_the_environment(project, monkeypatch):
    monkeypatch.setenv("DBT_EMPTY", "true")
    built = set(run(project, step(project, ["run"])).materialized)
    assert (built, query(project, "from rye")) == ({"rye", "spelt"}, [(1,)]) if V2 else built == set()  # v2 ignores it


def test_a_clone_that_finds_its_table_there_records_nothing(project):
    assert run(project, step(project), selection=["spelt"]).success
    shutil.copytree(project.manifest_path.parent, project.project_dir / "state")
    write(project.project_dir, {"profiles.yml": profiles(dev={**DUCKDB, "schema": "trial"})})
    asset = step(project, ["clone", "--state", "state"])
    first = run(project, step(project) if V2 else asset, selection=["spelt"])  # v2 cannot clone on DuckDB
    second = run(project, asset, selection=["spelt"])
    assert (set(first.materialized), second.materialized) == ({"spelt"}, {})
    assert "found its table there already" in value(second.observed["spelt"], "reason")


def test_one_body_can_run_every_kind_of_command(project):
    commands = [["deps"], ["seed"], ["source", "freshness"], ["run-operation", "greet"], ["run"], ["test"], ["clean"]]
    outcome = run(project, step(project, *commands))
    assert outcome.success, errors(outcome)
    assert (set(outcome.materialized), outcome.observed) == (ALL, {})
    for line in ("good morning", "PASS freshness of mill.flour", "PASS not_null_spelt_id"):
        assert line in outcome.log


@pytest.mark.parametrize(
    ("args", "env"),
    [
        (["--log-format", "text", "--quiet", "build"], {}),
        (["--log-level", "none", "build"], {"DBT_QUIET": "true", "DBT_LOG_FORMAT": "json", "DBT_WRITE_JSON": "false"}),
        (["build"], {"DBT_LOG_LEVEL": "none"}),
    ],
    ids=["quiet", "none", "variable"],
)
def test_a_failed_test_is_named_with_its_model_and_rows_whatever_the_log_flags(project, monkeypatch, args, env):
    for name, setting in env.items():
        monkeypatch.setenv(name, setting)
    write(project.project_dir, {"models/spelt.sql": NULLS})
    outcome = run(project, step(project, args, gate="never"))
    assert set(outcome.materialized) == {"flour", "rye"}
    assert "- spelt: the test not_null_spelt_id on spelt failed with 3 failing rows" in outcome.failed["spelt"]
    assert "START" not in outcome.log


def test_a_test_that_fails_after_run_fails_the_step(project):
    write(project.project_dir, {"models/spelt.sql": NULLS})
    outcome = run(project, step(project, ["run"], ["test"]), selection=["spelt"])
    assert outcome.materialized == {}
    assert "the test not_null_spelt_id on spelt failed" in outcome.failed["spelt"]


@each_dbt
def test_dbt_retry_finishes_what_the_same_body_began(project, executable):
    slow_to_pass = "select * from {{ ref('rye') }} where (select count(*) from ovens) = 0"
    write(project.project_dir, {"models/spelt.sql": BROKEN, "tests/has_ovens.sql": slow_to_pass})

    @project.assets()
    def models(context, dbt: DbtResource):
        try:
            yield from dbt.cli(["build"], context)
        except DbtError:
            write(project.project_dir, {"models/spelt.sql": ONE})
            query(project, "create table ovens as select 1")
            again = dbt.cli(["retry"], context)
            yield from again
            assert {result.name for result in again.results} >= {"spelt", "has_ovens"}

    outcome = run(project, models, DbtResource(project, executable=executable))
    assert outcome.success, errors(outcome)
    assert set(outcome.materialized) == ALL
    assert value(outcome.materialized["rye"], "dbt/tests")["has_ovens"] == "pass"


def test_a_model_whose_tests_were_cut_short_is_not_recorded(project):
    never_ends = "select max(hash(range)) from {{ ref('rye') }}, range(1000000000000)"
    fails_later = "select 1 from {{ ref('spelt') }}, range(100000000) having max(hash(range)) > 0"
    write(project.project_dir, {"tests/endless.sql": never_ends, "tests/failing.sql": fails_later})
    write(project.project_dir, {"models/spelt.sql": ONE + " -- {{ ref('flour') }}"})
    outcome = run(project, step(project, ["build", "--fail-fast", "--threads", "4"], gate="never"))
    assert set(outcome.materialized) == {"flour"}
    assert "rye" in tables(project)


def test_an_ephemeral_model_that_does_not_compile_gives_its_reason(project):
    fails = "{% if execute %}{{ exceptions.raise_compiler_error('no yeast') }}{% endif %}"
    files = {
        "models/dough.sql": "{{ config(materialized='ephemeral') }}" + fails,
        "models/spelt.sql": "from {{ ref('dough') }}",
    }
    write(project.project_dir, files)
    outcome = run(project, step(project))
    assert "spelt" not in outcome.materialized
    assert "no yeast" in outcome.failed["spelt"]


def test_a_failing_hook_fails_the_run_although_every_model_was_built(project):
    write(project.project_dir, {"dbt_project.yml": {"name": "bakery", "profile": "bakery", "on-run-end": BROKEN}})
    outcome = run(project, step(project))
    assert not outcome.success
    assert "no_such_table" in errors(outcome)


def test_a_failure_to_fetch_metadata_does_not_fail_the_build(project):
    query(project, "create macro duckdb_columns(denied) as table select 1")  # hides the real one
    uncountable = "select error('cannot count') as id where random() < 2 and error('cannot count')"
    write(project.project_dir, {"models/spelt.sql": uncountable})
    project.prepare()
    outcome = run(project, step(project, ["run"]), DbtResource(project, row_count=True), selection=["rye", "spelt"])
    assert outcome.success, errors(outcome)
    assert value(outcome.materialized["rye"], "dbt/row_count") == 1
    assert not {"rivers/schema", "dbt/row_count"} & set(outcome.materialized["spelt"])
    assert "denied" in outcome.log
    assert "Could not fetch the columns" in outcome.log
    assert "Could not fetch the row count" in outcome.log


def test_duckdb_io_handler_reads_the_right_table_or_raises(tmp_path):
    external = "{{ config(materialized='external', location='PLACE') }} select 'external' as origin"
    files = {
        "profiles.yml": profiles(dev={**DUCKDB, "attach": [{"path": "annex.duckdb"}]}),
        "models/plain.sql": "{{ config(schema='s', alias='t') }} select 'plain' as origin",
        "models/attached.sql": "{{ config(database='annex', materialized='table') }} select 'annex' as origin",
        "models/absolute.sql": external.replace("PLACE", str(tmp_path / "absolute.parquet")),
        "models/relative.sql": external.replace("PLACE", "relative.parquet"),
    }
    project = project_of(tmp_path, files)
    query(project, "create table attached as select 'namesake' as origin")
    handler = DuckDBIOHandler(resource=DuckDBResource(database=str(tmp_path / "wh.duckdb")))
    read = {}

    def reader(name):
        def load(table: pyarrow.Table):
            read[name] = table["origin"].to_pylist()

        load.__signature__ = inspect.Signature([inspect.Parameter(name, 1, annotation=pyarrow.Table)])
        load.__annotations__ = {name: pyarrow.Table}
        return rs.Asset(name=f"read_{name}")(load)

    names = ("plain", "attached", "absolute", "relative")
    outcome = run(project, [step(project, io_handler=handler), *map(reader, names)])
    assert read == {"plain": ["plain"], "absolute": ["external"]}, errors(outcome)
    assert "in an attached database" in outcome.failed["read_attached"]
    assert "relative to the dbt project" in outcome.failed["read_relative"]
    assert "attached" in tables(project, "annex.duckdb")
