"""The code in the manual's page and its example runs, from PostgreSQL into DuckDB."""

import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

DOCS = Path(__file__).parents[3] / "docs"
RUN = """
result = repo.materialize({arguments})
for event in repo.storage.get_events_for_run(result.run_id):
    if event.event_type == "Materialization":
        print(event.asset_key, *(text for key, text in event.metadata if key in ("readers", "titles")))
"""


def python(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.snippets("docs/sling.md")
def test_every_block_of_the_page_runs_as_a_script(tmp_path, postgres, monkeypatch, snippets):
    first, *others = snippets("python")
    (empty := tmp_path / "empty").mkdir()
    assert python(first.save(empty / "first.py"), empty).strip() == first.text.rpartition("# ")[2].strip()

    monkeypatch.setenv("LIBRARY_URL", postgres.url)
    postgres.sql("""
        create table books as select generate_series(1, 3) as id;
        create table members as select generate_series(1, 2) as id;
        create table loans (id integer, lent_at timestamp, returned_at timestamp);
        insert into loans values (1, '2024-03-01 10:00', '2024-03-02'), (2, '2024-03-02', '2024-03-03');
    """)
    for block in snippets("yaml"):
        block.save(tmp_path / block.text.split()[1])
    for block in others:
        block.save(tmp_path / "page.py", "a")
        if "repo = " in block.text:
            day = "partition_key=rs.PartitionKey.single('2024-03-02')" if "=days" in block.text else ""
            with open(tmp_path / "page.py", "a") as script:
                script.write(RUN.format(arguments=day))

    printed = python("page.py", tmp_path).splitlines()
    assert (printed.count("public.books"), printed.count("raw.readers"), printed.count("public.loans")) == (4, 3, 1)
    assert 'reader_count {"Int":{"value":2}}' in printed
    assert 'title_count {"Int":{"value":3}}' in printed
    assert printed[-2:] == ["LIBRARY True connected", "DEPOT True connected"]
    with duckdb.connect(tmp_path / "depot.duckdb") as depot:
        tables = ("loans", "returns", '"loans_2024-03-02"')
        assert [depot.sql(f"select id from raw.{table}").fetchall() for table in tables] == [[(2,)], [(1,)], [(2,)]]


def test_the_daily_example_loads_each_day_alone(tmp_path):
    printed = python(DOCS / "examples/sling_daily.py", tmp_path)
    assert printed.splitlines() == ["After 2024-03-02: [2]", "After 2024-03-01: [1, 2]"]
