"""`rivers-integrations init` and `doctor --definitions`, as a user runs them."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import duckdb
import pytest

BIN = Path(sys.executable).parent
PROJECT = "name: {0}\nprofile: {0}\n"
PROFILE = "{0}:\n  target: dev\n  outputs:\n    dev: {1}\n"
REPLICATION = "source: {0}\ntarget: {1}\nstreams:\n  public.{2}:\n    object: raw.{2}\n"


@pytest.fixture
def shell(tmp_path):
    (folder := tmp_path / "work").mkdir()

    def run(program, *arguments, **variables):
        env = os.environ | {"HOME": str(tmp_path), "SLING_HOME_DIR": str(tmp_path / "sling")} | variables
        done = subprocess.run([BIN / program, *arguments], cwd=folder, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout + (done.stderr if done.returncode and "--json" not in arguments else "")

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    run.folder, run.write = folder, write
    return run


def test_init_names_what_is_missing_and_copies_no_secret(shell):
    target = json.dumps({"host": "{{ env_var('MILL_HOST') }}", "port": "{{ env_var('PORT', 1) }}", "pass": "rye-4711"})
    shell.write(
        {
            "mill/dbt_project.yml": PROJECT.format("mill"),
            "mill/dbt_packages/utils/dbt_project.yml": PROJECT.format("utils"),
            "oven/dbt_project.yml": PROJECT.format("oven"),
            "profiles.yml": PROFILE.format("mill", target),
            'loads/it\'s "grain".yaml': REPLICATION.format("FARM", "postgresql://miller:rye-4711@127.0.0.1/a", "grain"),
            "loads/sacks.yml": REPLICATION.format("FARM", "${SILO_URL}", "sacks"),
            "loads/sacks_again.yml": REPLICATION.format("FARM", "BARN", "sacks"),
            "loads/tabs.yaml": "source: A\nstreams:\n\tb:\n",
            "loads/other.yaml": "streams: [a]\n",
            "env/pyvenv.cfg": "",
            "env/lib/dbt_project.yml": PROJECT.format("starter"),
        }
    )
    code, said = shell("rivers-integrations", "init")
    written = (shell.folder / "definitions.py").read_text()
    assert code == 0
    todo = [line.split(": ")[1] for line in said.splitlines() if line.startswith("TODO")]
    assert todo == [
        "connection FARM",
        "loads/sacks.yml",
        "loads/sacks_again.yml",
        "loads/tabs.yaml",
        "MILL_HOST",
        "profile oven",
    ]
    assert "SILO_URL" in said
    assert said.endswith("rivers dev definitions\n")
    assert "rye-4711" not in said + written
    compile(written, "definitions.py", "exec")
    assert (written.count("SlingReplication("), written.count("DbtProject(")) == (2, 2)
    assert 'DbtProject("mill", profiles_dir=".", source_asset_fn=sources_from(loads))' in written


@pytest.mark.parametrize(
    ("files", "arguments", "error"),
    [
        ({"notes.yaml": "a: 1"}, [], "No plugin found a project"),
        ({"definitions.py": "mine", "dbt_project.yml": PROJECT}, [], "definitions.py is already there"),
        ({"analytics/profiles.yml": "mine"}, ["--example"], "analytics/profiles.yml is already there"),
    ],
)
def test_init_overwrites_nothing(shell, files, arguments, error):
    shell.write(files)
    code, said = shell("rivers-integrations", "init", *arguments)
    assert (code, error in said) == (1, True)
    assert {str(p.relative_to(shell.folder)): p.read_text() for p in shell.folder.rglob("*.*")} == files


@pytest.mark.slow
@pytest.mark.parametrize(("without", "table"), [("sling", "tea_totals"), ("dbt", "raw.sales")])
def test_the_example_runs_with_one_plugin_alone(shell, without, table):
    assert shell("rivers-integrations", "init", "--example", RIVERS_INTEGRATIONS_DISABLE=without)[0] == 0
    assert without not in (shell.folder / "definitions.py").read_text().lower()
    assert shell("rivers", "materialize", "definitions")[0] == 0
    with duckdb.connect(shell.folder / "warehouse.duckdb") as warehouse:
        assert warehouse.sql(f"select count(distinct tea) from {table}").fetchall()[0][0] >= 2


@pytest.mark.slow
def test_doctor_tests_the_definitions_connections_and_lists_sources_without_a_loader(shell, postgres):
    shell.write(
        {
            "dbt_project.yml": PROJECT.format("mill"),
            "profiles.yml": PROFILE.format("mill", "{type: duckdb, path: mill.duckdb}"),
            "models/flour.sql": "from {{ source('raw', 'grain') }}, {{ source('raw', 'weather') }}",
            "models/sources.yml": "sources: [{name: raw, tables: [{name: grain}, {name: weather}]}]",
            "grain.yaml": REPLICATION.format("FARM", "SILO", "grain"),
        }
    )
    shell("rivers-integrations", "init")
    code, said = shell(
        "rivers-integrations", "doctor", "dbt", "--definitions", "definitions", "--json", FARM=postgres.url
    )
    found = {each["subject"]: each["ok"] for each in json.loads(said)}
    assert code == 1
    assert (
        found.items() >= {"FARM": True, "connection SILO": False, "dbt connection": True, "raw.weather": False}.items()
    )
    assert "raw.grain" not in found
    assert postgres.password not in said


@pytest.mark.slow
def test_doctor_also_tests_airbyte_and_dlt_and_leaves_other_resources_alone(shell):
    program = """
import dlt, os, rivers as rs
from rivers_airbyte import AirbyteResource
from rivers_dlt import DltSourceAssets

class Cheques(rs.Resource):
    def check(self):
        raise AssertionError

closed = os.environ["HTTP_PROXY"]
warehouse = dlt.destinations.postgres(closed.replace("http://", "postgresql://a:b@") + "/c")
pipeline = dlt.pipeline("mill", destination=warehouse)
sacks = DltSourceAssets(dlt.resource([{"id": 1}], name="sacks"), pipeline=pipeline).resource_assets()
airbyte = AirbyteResource(api_url=f"{closed}/api/public/v1", request_max_retries=0)
repo = rs.CodeRepository(sacks, resources={"airbyte": airbyte, "cheques": Cheques()})
"""
    shell.write({"definitions.py": program})
    code, said = shell("rivers-integrations", "doctor", "dlt", "--definitions", "definitions", "--json")
    failed = {each["integration"] for each in json.loads(said) if not (each["ok"] or each["optional"])}
    assert (code, failed) == (1, {"airbyte", "dlt"})


def test_doctor_says_why_the_definitions_do_not_load(shell):
    shell.write({"broken.py": "raise OSError('cannot open postgresql://miller:rye-4711@127.0.0.1/a')"})
    code, said = shell("rivers-integrations", "doctor", "sling", "--definitions", "broken.py")
    assert code == 1
    assert "OSError: cannot open postgresql://miller:***@127.0.0.1/a" in said


@pytest.mark.slow
@pytest.mark.snippets("docs/writing-a-plugin.md")
def test_a_strangers_plugin_takes_part(shell, tmp_path, snippets):
    example = Path(__file__).parents[1] / "examples/rivers-sqlfiles"
    project, commands = snippets("toml")
    plugin, *added, contract = snippets("python")
    project.is_in((example / "pyproject.toml").read_text())
    contract.is_in((example / "test_sqlfiles.py").read_text())
    assert plugin.save(tmp_path / "rivers_sqlfiles.py").read_text() == (example / "rivers_sqlfiles.py").read_text()
    for snippet in added:
        snippet.save(tmp_path / snippet.title.removesuffix(", continued"), "a")
    # What pip would make of the second entry point.
    [(group, points)] = tomllib.loads(commands.save(tmp_path / "more.toml").read_text())["project"][
        "entry-points"
    ].items()
    (installed := tmp_path / "more-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: more\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nsqlfiles = {points['sqlfiles']}\n")

    shell.write({"sql/assays.sql": "select 7 as ph"})
    assert "sqlfiles: sql: a folder of queries" in shell("rivers-integrations", "init", PYTHONPATH=str(tmp_path))[1]
    assert shell("rivers", "materialize", "definitions", PYTHONPATH=str(tmp_path))[0] == 0
    with duckdb.connect(shell.folder / "lab.duckdb") as lab:
        assert lab.sql("from assays").fetchall() == [(7,)]
    assert shell("rivers-integrations", "sqlfiles", "tables", "sql", PYTHONPATH=str(tmp_path)) == (0, "assays\n")
