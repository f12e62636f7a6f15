"""The manual's examples run, and its links lead somewhere. Each plugin's own page is tested with that plugin."""

import ast
import itertools
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("packages/*/*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def python(*arguments, cwd, **env):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def revenue(shop):
    with duckdb.connect(shop / ".demo/warehouse.duckdb", read_only=True) as warehouse:
        return warehouse.execute("SELECT sum(bags), sum(cents) FROM analytics.tea_revenue").fetchone()


def revenue_at_source(shop):
    query = "SELECT count(*), sum(grams * cents_per_gram) FROM sales JOIN teas ON teas.id = tea_id"
    return sqlite3.connect(shop / ".demo/shop.sqlite").execute(query).fetchone()


def copy_of(example, folder):
    leftovers = shutil.ignore_patterns(".*", "target", "logs", "__pycache__", "*.duckdb")
    return shutil.copytree(ROOT / "docs/examples" / example, folder / example, ignore=leftovers)


@pytest.fixture
def shop(tmp_path):
    return copy_of("shop", tmp_path)


def test_the_demo_runs_twice_and_its_warehouse_matches_its_shop(shop):
    for _ in range(2):
        printed = python("demo.py", cwd=shop)
    assert re.search(r"main\.sales +5000 ", printed)
    assert "Pu-erh" in printed
    assert "dev shop" in printed
    assert revenue(shop) == revenue_at_source(shop)

    program = "from shop import repo; repo.resolve(); print(repo.storage.kv_get('graph_topology:default').decode())"
    edges = {frozenset(edge) for edge in json.loads(python("-c", program, cwd=shop, RUST_LOG="off"))["edges"]}
    chain = ["main.sales", "priced_sales", "tea_revenue", "best_sellers"]
    assert {frozenset(pair) for pair in itertools.pairwise(chain)} <= edges


def test_the_readmes_example_runs_on_the_shop(shop):
    python("-c", "import demo; demo.make_shop(demo.HERE / '.demo/shop.sqlite')", cwd=shop)
    connections = [
        {"name": "SHOP", "type": "sqlite", "instance": str(shop / ".demo/shop.sqlite")},
        {"name": "WAREHOUSE", "type": "duckdb", "instance": str(shop / ".demo/warehouse.duckdb")},
    ]
    (shop / "example.py").write_text(python_blocks(ROOT / "README.md")[0])
    python("example.py", cwd=shop, SLING_CONNECTIONS=json.dumps(connections))
    assert revenue(shop) == revenue_at_source(shop)


def test_dbt_waits_for_both_sling_and_dlt_in_the_joined_example(tmp_path):
    printed = python("bikes.py", cwd=copy_of("bikes", tmp_path), DLT_DATA_DIR=str(tmp_path / "dlt"))
    assert "5 rides in the sun, 1 in the rain" in printed


def test_the_plugin_in_the_manual_is_the_one_that_is_tested_and_is_under_60_lines():
    folder = ROOT / "docs/examples/rivers-sqlfiles"
    sources = [(folder / name).read_text("utf-8") for name in ("rivers_sqlfiles.py", "test_sqlfiles.py")]
    assert python_blocks(ROOT / "docs/writing-a-plugin.md") == sources
    assert len(sources[0].splitlines()) < 60


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_each_error_that_troubleshooting_quotes_is_in_the_source():
    trees = [ast.parse(file.read_bytes()) for file in ROOT.glob("packages/*/src/**/*.py")]
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8").partition("## When an asset looks wrong")[0]
    quoted = [words for cell in re.findall(r"^\| (`.*?) \|", page, re.M) for words in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 20
    assert [words for words in quoted if words not in texts] == []
