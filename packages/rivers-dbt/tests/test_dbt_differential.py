"""The same project goes through us and through the plain `dbt` command, and must come out the same."""

import contextlib
import json
import re
import subprocess
import sys

import pytest
from dbt_projects import DBT, DUCKDB, profiles, project_of, query, write
from dbt_speed_project import FILES, LOAVES, MACROS

from rivers_dbt import DbtError, DbtProject, DbtResource
from rivers_dbt.definition.manifest import manifest_at
from rivers_dbt.definition.selection import Selection, pattern
from rivers_dbt.run.listing import selected_ids

pytestmark = pytest.mark.v1

# Names of temporary tables, which differ between any two runs.
TEMPORARY = re.compile(rb"__dbt_tmp[\w-]*")


class Twins:
    def __init__(self, folder):
        self.plain, self.ours = folder / "plain", folder / "ours"
        self.write(FILES)
        (self.ours / "target").mkdir()

    def write(self, files):
        for folder in (self.plain, self.ours):
            write(folder, files)

    def run(self, *args):
        """Run the command on both, compare all that it leaves, and return each node's status."""
        quiet = ["--log-level-file", "none"]  # with a debug log, every event is heard
        with subprocess.Popen([DBT, *args, *quiet, "--target-path", self.plain / "out"], cwd=self.plain) as plain:
            invocation, failed = DbtResource(self.ours).cli([*args, *quiet], target_path="out"), True
            with contextlib.suppress(DbtError):
                invocation.wait()
                failed = False
        assert failed == bool(plain.returncode)
        for read in (outcomes, sql_files, nodes, graph, contents):
            ours, theirs = read(self.ours), read(self.plain)
            for key in {*ours, *theirs}:
                assert ours[key] == theirs[key], (read.__name__, key)
        statuses = {key: status for key, (status, *_) in outcomes(self.plain).items()}
        assert {result.unique_id: result.status for result in invocation.results}.items() >= {
            key: status for key, status in statuses.items() if not key.startswith("operation.")
        }.items()
        return {key.split(".")[2]: status for key, status in statuses.items()}


def artifact(folder, name):
    return json.loads((folder / "out" / name).read_text(encoding="utf-8").replace(str(folder), "PROJECT"))


def outcomes(folder):
    results = artifact(folder, "run_results.json")["results"]
    return {r["unique_id"]: (r["status"], r["failures"], r["message"], r["compiled_code"]) for r in results}


def sql_files(folder):
    files = {str(file.relative_to(folder)): file for file in folder.glob("out/*/**/*") if file.is_file()}
    assert files
    return {
        name: file.read_bytes()
        if "compiled" in name
        else TEMPORARY.sub(b"", file.read_bytes()).replace(bytes(folder), b"")
        for name, file in files.items()
    }


def nodes(folder):
    manifest = artifact(folder, "manifest.json")
    found = {key: node for kind in ("nodes", "sources", "macros", "unit_tests") for key, node in manifest[kind].items()}
    return {key: {**node, "created_at": None} for key, node in found.items()}


def graph(folder):
    summary = artifact(folder, "graph_summary.json")["with_test_edges"]
    names = {int(number): node["name"] for number, node in summary.items()}
    return {node["name"]: (node["type"], {names[each] for each in node.get("succ", ())}) for node in summary.values()}


def contents(folder):
    project = DbtProject(folder)
    listed = query(project, "select table_schema, table_name, table_type from information_schema.tables")
    return {table: query(project, f'select * from "{table[0]}"."{table[1]}" order by all') for table in listed}


@pytest.mark.slow
def test_a_varied_project_comes_out_the_same_through_edits_and_changes_of_settings(tmp_path, monkeypatch):
    twins = Twins(tmp_path)
    ours = DbtProject(twins.ours)
    statuses = twins.run("build")
    unusual = {name: status for name, status in statuses.items() if status not in ("success", "pass", "no-op")}
    assert unusual == {
        "unique_doubled_id": "fail",
        "after_doubled": "skipped",
        "broken": "error",
        "refused": "error",
        "at_most_ledger_id___var_most_2_": "warn",
    }
    assert (twins.plain / "patched.txt").read_text() == "False"
    assert (twins.ours / "patched.txt").read_text() == "True", "this dbt runs unpatched: see compat/versions.py"

    # The server has now compiled the macros, and a parse is cached.
    loaves = LOAVES.replace("650,2024-03-02", "700,2024-03-05") + "4,oat,900,2024-03-05\n"
    twins.write({"seeds/loaves.csv": loaves, "macros/all.sql": MACROS.replace("'root'", "'edited'")})
    monkeypatch.setenv("OVEN", "hot")
    twins.run("build")
    assert query(ours, "select bare, setting from lookups") == [("edited", "hot dev main")]
    assert query(ours, "select count(*) from past.history") == [(5,)]

    twins.write({"seeds/loaves.csv": loaves + "5,corn,333,2024-03-06\n"})
    monkeypatch.delenv("OVEN")
    chosen = [["shop", "lookups"], ["back room", "ledger"], ["shop", "weighed"], ["price", "v2"], ["loaves"]]
    selection = [pattern(["bakery", *fqn]) for fqn in chosen]
    statuses = twins.run(
        "build", "--vars", "{round: 2, digits: 2}", "--indirect-selection", "buildable", "--select", *selection
    )
    assert {"lookups", "ledger", "none_is_empty", "price"} <= set(statuses)
    assert "by_kind" not in statuses
    assert query(ours, "select kilos, round from ledger where id = 5") == [(0.33, 2)]
    assert query(ours, "select setting from lookups") == [("cold dev main",)]

    twins.write({"profiles.yml": profiles(prod={**DUCKDB, "schema": "moved"})})
    twins.run("build", "--target", "prod", "--select", "+tag:shop")
    assert query(ours, "select setting, sign from moved.lookups") == [("cold prod moved", "prod")]


@pytest.mark.slow
def test_it_is_also_the_same_with_no_patches_and_no_server(tmp_path, monkeypatch):
    monkeypatch.setenv("RIVERS_DBT_PATCHES", "0")
    monkeypatch.setenv("RIVERS_DBT_SERVER_IDLE", "0")
    twins = Twins(tmp_path)
    twins.run("build")
    assert (twins.ours / "patched.txt").read_text() == "False"


@pytest.mark.slow
def test_a_metric_that_dbt_refuses_is_refused_through_us(tmp_path):
    sales = {
        "name": "sales",
        "model": "ref('days')",
        "defaults": {"agg_time_dimension": "date_day"},
        "entities": [{"name": "sale", "type": "primary", "expr": "date_day"}],
        "dimensions": [{"name": "date_day", "type": "time", "type_params": {"time_granularity": "day"}}],
        "measures": [{"name": "sold", "agg": "count", "expr": "1"}],
    }
    days = {"name": "days", "time_spine": {"standard_granularity_column": "date_day"}}
    days["columns"] = [{"name": "date_day", "granularity": "day"}]

    def with_metric(name):
        metric = {"name": name, "label": "Sold", "type": "simple", "type_params": {"measure": "sold"}}
        return {"models/sales.yml": {"models": [days], "semantic_models": [sales], "metrics": [metric]}}

    project = project_of(tmp_path, {"models/days.sql": "select date '2024-03-01' as date_day", **with_metric("sold")})
    DbtResource(project).cli(["build"]).wait()
    write(tmp_path, with_metric("sold__twice"))
    with pytest.raises(DbtError, match="Semantic Manifest validation failed"):
        DbtResource(project).cli(["build"]).wait()


LIST = """
import json, sys
from dbt.cli.main import dbtRunner
runner = dbtRunner(dbtRunner().invoke(["parse", "-q"]).result)
found = [runner.invoke(["ls", "--output", "json", *words]).result for words in json.loads(sys.argv[1])]
print(json.dumps([sorted(json.loads(line)["unique_id"] for line in lines) for lines in found]))
"""


@pytest.mark.slow
def test_selections_hold_what_dbt_ls_lists(tmp_path):
    selections = [
        Selection("@weighed", "test_type:generic"),
        Selection("+exposure:board source:till+ package:flour"),
        Selection("path:models/shop,config.materialized:table group:counter+ version:latest"),
        Selection("1+dated test_name:unique file:custom.sql", "resource_type:seed"),
        Selection(f"{pattern(['bakery', 'back room', 'ledger'])}+ off"),
        Selection(selector="front"),
    ]
    write(tmp_path, FILES)
    program = [sys.executable, "-c", LIST, json.dumps([selection.words() for selection in selections])]
    expected = json.loads(subprocess.check_output(program, cwd=tmp_path).splitlines()[-1])
    assert all(expected)
    project = DbtProject(tmp_path)
    manifest = manifest_at(project.manifest_path)
    assert [sorted(selected_ids(each, manifest, project._settings())) for each in selections] == expected
