import getpass
import json
import re
import runpy
from pathlib import Path

import pytest
from onetl_site import contents, facts, fill, ids, needs_jdbc

from rivers_integration_kit.testing import materialize

DOCS = Path(__file__).parents[3] / "docs"
pytestmark = needs_jdbc


@pytest.mark.snippets("docs/onetl.md")
def test_the_first_snippet_runs_as_pasted_and_the_others_quote_the_examples(onetl, tmp_path, monkeypatch, snippets):
    first, *others = snippets("python")
    for block in others:
        block.is_in("".join(file.read_text("utf-8") for file in DOCS.glob("examples/onetl_*.py")))
    sample = max(Path(__file__).parent.glob("format_1/marks/sales-*/*"))
    assert json.loads(snippets("json")[0].save(tmp_path / "mark.json").read_text()) == json.loads(sample.read_text())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIVERS_ONETL_MASTER", onetl.spark.sparkContext.master)
    first.execute({"__name__": __name__})
    assert sorted(row.name for row in onetl.spark.read.parquet(str(tmp_path / "harbours")).collect()) == [
        "Brest",
        "Oban",
    ]


def test_the_tides_example_writes_each_day(onetl, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIVERS_ONETL_MASTER", onetl.spark.sparkContext.master)
    runpy.run_path(str(DOCS / "examples/onetl_tides.py"), run_name="__main__")
    assert re.findall(r"\|(2025-\S+)\| +(\d)\|", capsys.readouterr().out) == [("2025-01-01", "2"), ("2025-01-02", "1")]


def test_the_meters_example_loads_only_what_is_new(onetl, postgres, sftp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    login = {f"PG{name.upper()}": value for name, value in vars(postgres).items()}
    server = {"HOST": "127.0.0.1", "PORT": sftp.port, "USER": getpass.getuser(), "FOLDER": tmp_path / "outbox"}
    server["KEY_FILE"] = sftp.home / ".ssh/id_ed25519"
    for name, value in (login | {f"SFTP_{name}": value for name, value in server.items()}).items():
        monkeypatch.setenv(name, str(value))
    postgres.sql("CREATE SCHEMA raw; CREATE TABLE readings (id int); CREATE TABLE meters AS SELECT 7 AS id")
    postgres.sql("CREATE TABLE tariffs AS SELECT 8 AS id")
    example = runpy.run_path(str(DOCS / "examples/onetl_meters.py"))
    assets = [example[name] for name in ("readings", "invoices", "lookups")]
    for id in (1, 2):
        postgres.sql(f"INSERT INTO readings VALUES ({id})")
        fill(tmp_path / "outbox", {f"{id}.pdf": "due", f"{id}.txt": "no"})
        outcome = materialize(assets, {"onetl": onetl})
        assert facts(outcome, "invoices")["onetl/files_transferred"] == 1
    assert [ids(postgres, f"raw.{name}") for name in ("readings", "meters", "tariffs")] == [[1, 2], [7], [8]]
    assert contents(tmp_path / "invoices") == {"1.pdf": "due", "2.pdf": "due"}
