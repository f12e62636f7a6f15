"""Follows the tutorial and each task page as a reader would.

A block with a title is a file to write. A `python` block is a script, and an `sh` block is commands.
"""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import psutil
import pytest

from rivers_integration_kit.testing import free_port, listens, still_running, wait_until

pytestmark = pytest.mark.slow


def shell(commands, folder):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", commands], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{commands}\n{done.stdout}{done.stderr}"
    return done.stdout


def follow(snippets, folder):
    said = ""
    for snippet in snippets:
        if snippet.title:
            snippet.save(folder / snippet.title)
        elif snippet.language == "python":
            snippet.save(folder / "snippet.py")
            said += shell("python snippet.py", folder)
        elif snippet.text.startswith("rivers dev"):
            serve(snippet, folder)
        elif snippet.language == "sh":
            said += snippet.shell(folder)
    return said


def serve(snippet, folder):
    """`rivers dev` opens its second port once it has loaded the definitions."""
    web, code = free_port(), free_port()
    started = snippet.shell(folder, then=f"--port {web} --grpc-port {code} > dev.log 2>&1 & echo $!")
    server = psutil.Process(int(started))
    try:
        wait_until(lambda: (listens(web) and listens(code)) or not still_running([server]), 300)
        assert still_running([server]), (folder / "dev.log").read_text()
    finally:
        for process in still_running([server]) and [server, *server.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def rows(folder, query, database="warehouse.duckdb"):
    with duckdb.connect(folder / database, read_only=True) as warehouse:
        return warehouse.sql(query).fetchall()


@pytest.fixture
def shop(tmp_path):
    shell("rivers-integrations init --example", tmp_path)
    return tmp_path


@pytest.fixture
def loaded_shop(shop):
    shell("rivers materialize definitions", shop)
    return shop


def test_the_tutorial_shows_what_init_writes(shop, all_snippets):
    shown = next(each for each in all_snippets if (each.page, each.title) == ("docs/tutorial.md", "definitions.py"))
    assert (shop / "definitions.py").read_text() == shown.text


@pytest.mark.snippets("docs/tutorial.md")
def test_the_tutorial(tmp_path, snippets):
    steps = snippets()
    broken = next(place for place, step in enumerate(steps, 1) if step.text.startswith("echo"))
    assert "sencha" in follow(steps[:broken], tmp_path)
    assert "unique_sales_id" in shell("! rivers materialize definitions 2>&1", tmp_path)
    assert rows(tmp_path, "select sum(sales) from tea_totals") == [(4,)]
    follow(steps[broken:], tmp_path)
    tick = "repo.resolve(); [request] = repo.evaluate_schedule('hourly').run_requests"
    shell(f"""python -c "from definitions import repo; {tick}; repo.get_job('everything').execute()" """, tmp_path)
    assert rows(tmp_path, "select sum(sales) from tea_totals") == [(5,)]


@pytest.mark.snippets("docs/schedules.md")
def test_schedules(shop, snippets):
    follow(snippets(), shop)
    assert rows(shop, "select sum(sales) from tea_totals") == [(4,)]


@pytest.mark.snippets("docs/partitions.md")
def test_partitions(loaded_shop, snippets):
    follow(snippets(), loaded_shop)
    assert rows(loaded_shop, "select day(sold_on), grams from daily_grams order by 1") == [(1, 350), (2, 150)]


@pytest.mark.snippets("docs/dev-and-prod.md")
def test_dev_and_prod(shop, snippets):
    assert "WAREHOUSE: connected" in follow(snippets(), shop)
    assert rows(shop, "from tea_totals order by 1") == rows(shop, "from tea_totals order by 1", "prod.duckdb") != []


@pytest.mark.snippets("docs/slim-ci.md")
def test_slim_ci(loaded_shop, snippets):
    follow(snippets(), loaded_shop)
    assert rows(loaded_shop, "select table_name from duckdb_tables where schema_name = 'ci'") == [("tea_totals",)]
    assert rows(loaded_shop, "select sum(grams) from main.tea_totals") == [(500,)]


@pytest.mark.snippets("docs/testing.md")
def test_testing(shop, snippets):
    assert "2 passed" in follow(snippets(), shop)


@pytest.mark.snippets("docs/on-call.md")
def test_on_call(loaded_shop, snippets):
    assert "sales: the test unique_sales_id failed on 1 row" in follow(snippets(), loaded_shop)


@pytest.mark.snippets("docs/promises.md")
def test_promises(loaded_shop, snippets):
    follow(snippets(), loaded_shop)
    program = """
from pathlib import Path
import rivers as rs
from definitions import loads, models, project
from gated import report
from locking import tidy
from retried import raw
from rivers_dbt import DbtResource
from rivers_integration_kit.testing import materialize
from rivers_sling import SlingResource

resources = {"sling": SlingResource(), "dbt": DbtResource(project)}
first = materialize([raw, *models, report, tidy], resources)
assert {"raw.sales", "report", "tidy"} < set(first.materialized), first.failed
Path("sales.csv").write_text(Path("sales.csv").read_text() + "1,Assam,50,2024-03-03")
everything, storage = [*loads, *models, report], first.repo.storage
materialize(everything, resources, selection=["raw.sales", "sales"], storage=storage)
print(materialize(everything, resources, selection=["report"], storage=storage).failed["report"])
"""
    (loaded_shop / "program.py").write_text(program)
    said = shell("python program.py", loaded_shop)
    [shown] = snippets("text")
    assert [part for part in re.split("…|\n", shown.text) if part.strip() not in said] == []


@pytest.mark.snippets("docs/deploying.md", "Kubernetes")
def test_deploying(shop, snippets):
    follow(snippets(), shop)
