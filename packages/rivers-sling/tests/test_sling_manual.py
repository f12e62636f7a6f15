"""The code in the manual's page and its example runs, from PostgreSQL into DuckDB."""

import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "sling.md").read_text("utf-8")
RUN = """
repo = rs.CodeRepository(assets=ASSETS, resources=RESOURCES)
result = repo.materialize({arguments})
for event in repo.storage.get_events_for_run(result.run_id):
    if event.event_type == "Materialization":
        print(event.asset_key, *(text for key, text in event.metadata if key in ("readers", "titles")))
"""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


def python(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_every_block_of_the_page_runs_as_a_script(tmp_path, postgres, monkeypatch):
    monkeypatch.setenv("LIBRARY_URL", postgres.url)
    postgres.sql("""
        create table books as select generate_series(1, 3) as id;
        create table members as select generate_series(1, 2) as id;
        create table loans (id integer, lent_at timestamp, returned_at timestamp);
        insert into loans values (1, '2024-03-01 10:00', '2024-03-02'), (2, '2024-03-02', '2024-03-03');
    """)
    for block in blocks("yaml"):
        (tmp_path / block.split()[1]).write_text(block)
    script = ""
    for block in blocks("python")[1:]:
        code, _, given = block.partition("repo = rs.CodeRepository(")
        script += code
        if given:
            day = "partition_key=rs.PartitionKey.single('2024-03-02')" if "days" in given else ""
            script += RUN.format(arguments=day).replace(
                "assets=ASSETS, resources=RESOURCES", given.strip().removesuffix(")")
            )
    (tmp_path / "page.py").write_text(script)

    printed = python("page.py", tmp_path).splitlines()
    assert (printed.count("public.books"), printed.count("raw.readers"), printed.count("public.loans")) == (4, 3, 1)
    assert 'reader_count {"Int":{"value":2}}' in printed
    assert 'title_count {"Int":{"value":3}}' in printed
    assert printed[-2:] == ["LIBRARY True connected", "DEPOT True connected"]
    with duckdb.connect(tmp_path / "depot.duckdb") as depot:
        tables = ("loans", "returns", '"loans_2024-03-02"')
        assert [depot.sql(f"select id from raw.{table}").fetchall() for table in tables] == [[(2,)], [(1,)], [(2,)]]


@pytest.mark.slow
def test_the_first_block_runs_as_it_is_in_an_empty_folder(tmp_path):
    (tmp_path / "first.py").write_text(block := blocks("python")[0])
    assert python("first.py", tmp_path).strip() == block.rpartition("# ")[2].strip()


def test_the_daily_example_loads_each_day_alone(tmp_path):
    printed = python(DOCS / "examples/sling_daily.py", tmp_path)
    assert printed.splitlines() == ["After 2024-03-02: [2]", "After 2024-03-01: [1, 2]"]
