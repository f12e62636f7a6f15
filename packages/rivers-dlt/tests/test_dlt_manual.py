"""The manual's code and the example run as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

PACKAGE = Path(__file__).parent.parent
DOCS = PACKAGE.parent.parent / "docs"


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


@pytest.mark.parametrize(
    ("page", "sql", "expected"),
    [
        (DOCS / "dlt.md", "SELECT branch FROM desk.loans ORDER BY id", ["central", "east", "central"]),
        (PACKAGE / "README.md", "SELECT title FROM desk.books", ["Kindred"]),
    ],
    ids=["manual", "README"],
)
def test_the_code_on_the_page_fills_its_table(tmp_path, page, sql, expected):
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    run(tmp_path, script)
    assert [value for (value,) in query(tmp_path, sql)] == expected
