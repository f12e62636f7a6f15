"""The manual's code and the example run as they stand."""

import os
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

DOCS = Path(__file__).parents[3] / "docs"


def run(folder, script):
    env = os.environ | {"DLT_DATA_DIR": str(folder / "dlt"), "RUNTIME__DLTHUB_TELEMETRY": "false"}
    return subprocess.check_output([sys.executable, script], cwd=folder, env=env, text=True)


def query(folder, sql):
    with duckdb.connect(folder / "library.duckdb") as database:
        return database.execute(sql).fetchall()


def test_the_example_loads_its_rows_once(tmp_path):
    for _ in range(2):
        assert "125 cents are owed" in run(tmp_path, DOCS / "examples/dlt_library.py")
    assert query(tmp_path, "SELECT count(*), count(DISTINCT _dlt_load_id) FROM desk.loans") == [(3, 1)]
    assert query(tmp_path, "SELECT count(*) FROM desk._dlt_loads") == [(1,)]


@pytest.mark.snippets("docs/dlt.md")
def test_the_code_in_the_manual_fills_its_table(tmp_path, snippets):
    for block in snippets("python"):
        block.save(tmp_path / "page.py", "a")
    run(tmp_path, "page.py")
    assert query(tmp_path, "SELECT branch FROM desk.loans ORDER BY id") == [("central",), ("east",), ("central",)]


@pytest.mark.snippets("packages/rivers-dlt/README.md")
def test_the_code_in_the_readme_fills_its_table(tmp_path, snippets):
    run(tmp_path, snippets("python")[0].save(tmp_path / "page.py"))
    assert query(tmp_path, "SELECT title FROM desk.books") == [("Kindred",)]
