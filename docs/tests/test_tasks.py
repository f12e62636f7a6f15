"""Follows the tutorial and each task page as a reader would.

A block with a title is a file to write. A `python` block is a script, and an `sh` block is commands.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

DOCS = Path(__file__).parents[1]
# The tests have their own environment, and `rivers dev` does not end.
NOT_RUN = ("mkdir teashop", "rivers dev")

pytestmark = pytest.mark.slow


def shell(commands, folder):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", commands], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{commands}\n{done.stdout}{done.stderr}"
    return done.stdout


def blocks(page):
    return re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', (DOCS / page).read_text("utf-8"), re.M | re.S)


def follow(blocks, folder):
    said = ""
    for language, title, text in blocks:
        if title or language == "python":
            (folder / (title or "snippet.py")).write_text(text)
        if not title and language in ("python", "sh") and not text.startswith(NOT_RUN):
            said += shell(text if language == "sh" else "python snippet.py", folder)
    return said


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


def test_the_tutorial_shows_what_init_writes(shop):
    assert (shop / "definitions.py").read_text() == next(text for _, title, text in blocks("tutorial.md") if title)


def test_the_tutorial(tmp_path):
    steps = blocks("tutorial.md")
    broken = next(place for place, (*_, text) in enumerate(steps, 1) if text.startswith("echo"))
    assert "sencha" in follow(steps[:broken], tmp_path)
    assert "unique_sales_id" in shell("! rivers materialize definitions 2>&1", tmp_path)
    assert rows(tmp_path, "select sum(sales) from tea_totals") == [(4,)]
    follow(steps[broken:], tmp_path)
    tick = "repo.resolve(); [request] = repo.evaluate_schedule('hourly').run_requests"
    shell(f"""python -c "from definitions import repo; {tick}; repo.get_job('everything').execute()" """, tmp_path)
    assert rows(tmp_path, "select sum(sales) from tea_totals") == [(5,)]


def test_schedules(shop):
    follow(blocks("schedules.md"), shop)
    assert rows(shop, "select sum(sales) from tea_totals") == [(4,)]


def test_partitions(loaded_shop):
    follow(blocks("partitions.md"), loaded_shop)
    assert rows(loaded_shop, "select day(sold_on), grams from daily_grams order by 1") == [(1, 350), (2, 150)]


def test_dev_and_prod(shop):
    assert "WAREHOUSE: connected" in follow(blocks("dev-and-prod.md"), shop)
    assert rows(shop, "from tea_totals order by 1") == rows(shop, "from tea_totals order by 1", "prod.duckdb") != []


def test_slim_ci(loaded_shop):
    follow(blocks("slim-ci.md"), loaded_shop)
    assert rows(loaded_shop, "select table_name from duckdb_tables where schema_name = 'ci'") == [("tea_totals",)]
    assert rows(loaded_shop, "select sum(grams) from main.tea_totals") == [(500,)]


def test_testing(shop):
    assert "2 passed" in follow(blocks("testing.md"), shop)


def test_on_call(loaded_shop):
    assert "sales: the test unique_sales_id failed on 1 row" in follow(blocks("on-call.md"), loaded_shop)
