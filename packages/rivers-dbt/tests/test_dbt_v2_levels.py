"""Under `model_assets()`, v2 selects by unique id, and each level's process parses while the level before builds."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import rivers as rs
from dbt_projects import BROKEN, ONE, TABLE, generic, query, refers_to, step, with_tests, write
from dbt_runs import errors, run, tables, v2_processes, value

import rivers_integration_kit as kit
from rivers_dbt import DbtResource
from rivers_integration_kit.testing import still_running, wait_until

pytestmark = pytest.mark.v2

TILL = {"name": "till", "schema": "main", "tables": with_tests(sales=["not_null"])["models"]}
NEVER = generic("accepted_values", {"tags": ["nightly"]}, values=[0])
FILES = {
    "models/flour.sql": ONE,
    "models/salt.sql": ONE,
    "models/dough.sql": TABLE + "select id + {{ var('more', 0) }} as id from {{ ref('flour') }}",
    "models/takings.sql": TABLE + "select s.id from {{ source('till', 'sales') }} s, {{ ref('flour') }}",
    "models/loaves.sql": TABLE + "from {{ ref('dough') }}",
    "models/properties.yml": {**with_tests(dough=["unique", NEVER], loaves=[refers_to("salt")]), "sources": [TILL]},
}
MODELS = {"flour", "salt", "dough", "takings", "loaves"}
KILLED = """
import os, signal, sys
from dbt_runs import run
from test_dbt_v2_levels import waiting, with_pause
from rivers_dbt import DbtProject

def die():
    print(waiting(project)[0].pid, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

project = DbtProject(sys.argv[1])
run(project, with_pause(project, die))
"""


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setenv("RIVERS_DBT_SERVER_IDLE", "3600")
    query(project, "create table sales as select 1 as id")
    return project


@pytest.fixture
def builds(monkeypatch):
    """The words of each `dbt build` that is started."""
    started, popen = [], subprocess.Popen.__init__

    def note(self, command, *args, **options):
        started.extend([command] if "build" in command else [])
        popen(self, command, *args, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", note)
    return started


def waiting(project):
    """The processes of `dbt build` that have parsed the project, once there is one."""

    def has_parsed(words):
        return "build" in words and os.path.exists(f"{after(words, '--target-path')}/semantic_manifest.json")

    return wait_until(lambda: [each for each, words in v2_processes(project).items() if has_parsed(words)])


def after(words, option):
    return words[words.index(option) + 1]


def with_pause(project, action):
    """The project's steps, and one that calls `action` after `dough` and before `loaves`."""

    @rs.Asset(deps=[rs.AssetDef.dep("dough")])
    async def rest():
        action()
        return rs.Materialization()

    def define(node):
        output = node.output_def()
        return kit.complete(output, deps=["rest"]) if node.name == "loaves" else output

    return [rest, *project.model_copy(update={"asset_def_fn": define}).model_assets(exclude="tag:nightly")]


def test_a_waiting_process_has_written_nothing_and_then_builds_its_level_with_its_tests(project, builds):
    seen = []
    assets = with_pause(project, lambda: seen.append((len(waiting(project)), tables(project))))
    outcome = run(project, assets)
    assert outcome.success, errors(outcome)
    assert seen == [(1, MODELS - {"loaves"} | {"sales"})]
    assert [after(words, "--select") for words in builds] == ["result:skipped"] * 3
    assert value(outcome.materialized["dough"], "dbt/tests") == {"unique_dough_id": "pass"}
    assert list(value(outcome.materialized["loaves"], "dbt/tests").values()) == ["pass"]
    assert len({value(outcome.materialized[name], "dbt/invocation_id") for name in MODELS}) == 3
    assert all(list(value(outcome.materialized[name], "rivers/schema")) == ["id"] for name in MODELS)
    assert "dough" in value(outcome.materialized["loaves"], "dbt/compiled_sql")
    assert not v2_processes(project)


def test_the_tests_of_a_source_and_of_two_tables_run_whatever_the_vars(project):
    query(project, "insert into sales values (null)")
    outcome = run(project, project.model_assets(exclude="tag:nightly"), DbtResource(project, vars={"more": 1}))
    assert set(outcome.failed) == {"takings", "loaves"}
    assert "source_not_null_till_sales_id" in outcome.failed["takings"]
    assert "the test relationships_loaves_id" in outcome.failed["loaves"]
    assert "takings" not in tables(project)


def test_an_edit_while_a_process_waits_is_built(project):
    def edit():
        waiting(project)
        write(project.project_dir, {"models/loaves.sql": TABLE + "select id, 7 as n from {{ ref('dough') }}"})

    run(project, with_pause(project, edit))
    assert query(project, "from loaves") == [(1, 7)]


def test_a_waiting_process_that_was_killed_is_replaced(project, builds):
    def kill():
        (process,) = waiting(project)
        process.kill()
        wait_until(lambda: process.status() == "zombie" and process.num_threads() == 1)

    outcome = run(project, with_pause(project, kill))
    assert (outcome.success, len(builds)) == (True, 4), errors(outcome)


def test_a_level_that_a_failure_keeps_away_is_not_built_and_its_process_ends(project, builds, monkeypatch):
    monkeypatch.setenv("RIVERS_DBT_SERVER_IDLE", "1")
    write(project.project_dir, {"models/flour.sql": BROKEN})
    project.prepare()
    outcome = run(project, project.model_assets(select="+dough salt"))
    assert (set(outcome.materialized), len(builds)) == ({"salt"}, 2)
    wait_until(
        lambda: not os.path.exists(after(builds[0], "--state")) and not os.path.exists(after(builds[1], "--state"))
    )
    assert not v2_processes(project)
    assert tables(project) == {"sales", "salt"}


def test_a_waiting_process_ends_with_the_runs_process(project):
    here = os.path.dirname(__file__)
    done = subprocess.run([sys.executable, "-c", KILLED, project.project_dir], cwd=here, capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    (process,) = map(int, done.stdout.split())
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: not still_running([psutil.Process(process)]))
    assert "loaves" not in tables(project)


@pytest.mark.parametrize("why", ["state", "switch", "version"])
def test_each_model_is_named_with_a_state_of_the_users_or_when_turned_off(project, builds, monkeypatch, tmp_path, why):
    if why == "state":
        shutil.copy(project.manifest_path, tmp_path)
        monkeypatch.setenv("DBT_STATE", str(tmp_path))
    elif why == "switch":
        monkeypatch.setenv("RIVERS_DBT_PATCHES", "0")
    else:
        monkeypatch.setattr("rivers_dbt.compat.versions.STANDS_BY", set())
    outcome = run(project, project.model_assets(select="+dough", exclude="tag:nightly"))
    assert set(outcome.materialized) == {"flour", "dough"}
    assert [after(words, "--select") for words in builds] == ["fqn:bakery.flou[r]", "fqn:bakery.doug[h]"]


def test_the_columns_are_those_after_the_build_whether_or_not_all_was_built(project):
    for salt in (ONE, BROKEN):
        query(project, "create or replace table flour as select 'old' as gone")
        write(project.project_dir, {"models/salt.sql": salt})
        project.prepare()
        outcome = run(project, step(project, select="flour salt"))
        assert value(outcome.materialized["flour"], "rivers/schema") == {"id": {"type": "INTEGER"}}
        assert not v2_processes(project)
