"""The code in the manual runs, and its reference is complete."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from dbt_projects import V2, outputs, profiles, project_of, query, step, with_tests, write
from dbt_runs import deps, run

from rivers_dbt import DbtProject, DbtResource, DbtResult
from rivers_dbt.definition.scheduling import Partitions

ROOT = Path(__file__).parents[3]


@pytest.fixture
def bakery(tmp_path, monkeypatch):
    limits = {"loaded_at_field": "now()::timestamp", "freshness": {"warn_after": {"count": 2, "period": "day"}}}
    limits = {"config": limits} if V2 else limits
    source = {"name": "till", "schema": "raw", "tables": [{"name": "sales"}, {"name": "weather", **limits}]}
    key = "{{ dbt.string_literal(dbt.escape_single_quotes(env_var('RIVERS_PARTITION_KEY', \"it's none\"))) }}"
    files = {
        "profiles.yml": profiles(),
        "models/loaves.sql": "select 1 as id -- {{ source('till', 'sales') }} {{ source('till', 'weather') }}",
        "models/daily_sales.sql": f"select {key} as day",
        "models/properties.yml": {**with_tests(loaves=["unique"]), "sources": [source]},
    }
    project = project_of(tmp_path / "bakery", files)
    query(project, "create schema raw; create table raw.weather as select 1")
    monkeypatch.chdir(tmp_path)
    return project


@pytest.mark.snippets("docs/dbt.md")
def test_the_code_in_the_manual_runs_in_an_empty_folder(tmp_path, monkeypatch, snippets):
    monkeypatch.chdir(tmp_path)
    first, *others = snippets("python")
    names = {"__name__": "manual"}
    first.execute(names)
    bakery = names["project"]
    assert query(bakery, "from shelf") == [(2,)]
    for block in others:
        block.execute(names)
    assert names["failing_rows"] == {"unique_loaves_id": 0}
    assert deps(run(bakery, [names["till_export"], *names["linked"].model_assets(select="takings")])) == {
        "takings": {"till_export"}
    }
    assert {"shop_loaves", "shop_shelf"} < set(outputs(step(names["prefixed"])))
    assert (bakery.project_dir / "kept/manifest.json").exists()

    assert run(bakery, names["daily"], partition="2024-03-02").success
    assert query(bakery, "from daily_sales") == [("2024-03-02",)]

    shutil.copytree(bakery.manifest_path.parent, bakery.project_dir / "production")
    write(bakery.project_dir, {"models/shelf.sql": "select 3 as loaves -- {{ ref('loaves') }}"})
    outcome = run(bakery, names["changed"])
    assert (outcome.success, query(bakery, "from shelf")) == (True, [(3,)])
    assert "leaves it out" in outcome.observed["loaves"]["reason"]

    snippets("yaml")[0].save(bakery.project_dir / "models/properties.yml")
    bakery.prepare()
    assert outputs(step(bakery))["bread_loaves"].group == "shelf"


@pytest.mark.slow
def test_the_manuals_way_to_quote_a_partition_key_works(bakery):
    assert run(bakery, step(bakery, select="daily_sales")).success
    assert query(bakery, "from daily_sales") == [("it's none",)]


@pytest.mark.slow
@pytest.mark.snippets("docs/dbt-yaml.md")
def test_the_page_on_yaml_is_true(bakery, snippets):
    page, properties = ROOT / "docs/dbt-yaml.md", bakery.project_dir / "models/properties.yml"
    write(bakery.project_dir, {"models/sources.yml": {"sources": yaml.safe_load(properties.read_text())["sources"]}})
    snippets("yaml")[0].save(properties)
    bakery.prepare()
    names = snippets("python")[0].execute({"project": bakery})
    assert run(bakery, names["assets"], selection=["daily_sales"], partition="2024-03-02").success
    for kind, key in re.findall(r"^\| `(\w+ly)` \| `(.+?)`", page.read_text("utf-8"), re.M):
        definition = Partitions(type=kind, start="2024-01-01", end="2025-01-01").definition()
        assert key in map(str, definition.get_partition_keys())


@pytest.mark.v2
@pytest.mark.slow
@pytest.mark.snippets("docs/dbt-engines.md")
def test_the_manuals_driver_manifest_works(bakery, tmp_path, monkeypatch, snippets):
    installed = tomllib.loads(Path(os.environ["ADBC_DRIVER_PATH"], "duckdb.toml").read_text())["Driver"]["shared"]
    manifest = snippets("toml")[0].save(tmp_path / "duckdb.toml")
    manifest.write_text(manifest.read_text().replace("/opt/conda/lib/libduckdb.so", installed))
    monkeypatch.setenv("ADBC_DRIVER_PATH", str(tmp_path))
    assert run(bakery, step(bakery, select="loaves")).success


@pytest.mark.snippets("packages/rivers-dbt/README.md")
def test_the_code_in_the_readme_runs(bakery, snippets):
    snippets("python")[0].execute({"__name__": "readme"})
    assert query(bakery, "from loaves") == [(1,)]


def test_the_example_runs():
    done = subprocess.run([sys.executable, ROOT / "docs/examples/dbt_bakery.py"], capture_output=True, text=True)
    assert "trays of rye: 3\ntrays of spelt: 1\n" in done.stdout, done.stderr


@pytest.mark.parametrize("model", [DbtProject, DbtResource, DbtResult])
def test_the_docstrings_that_make_the_reference_name_every_field(model):
    assert [name for name in model.model_fields if not re.search(rf"\b{name}\b", model.__doc__)] == []
