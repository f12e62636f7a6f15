"""The manual's examples run, and its links lead somewhere. Each plugin's own page is tested with that plugin."""

import ast
import dataclasses
import itertools
import json
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from pathlib import Path

import duckdb
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("packages/*/*.md"))]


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


@pytest.mark.snippets("README.md")
def test_the_readmes_example_runs_on_the_shop(shop, snippets):
    python("-c", "import demo; demo.make_shop(demo.HERE / '.demo/shop.sqlite')", cwd=shop)
    connections = [
        {"name": "SHOP", "type": "sqlite", "instance": str(shop / ".demo/shop.sqlite")},
        {"name": "WAREHOUSE", "type": "duckdb", "instance": str(shop / ".demo/warehouse.duckdb")},
    ]
    snippets("python")[0].save(shop / "example.py")
    python("example.py", cwd=shop, SLING_CONNECTIONS=json.dumps(connections))
    assert revenue(shop) == revenue_at_source(shop)


@pytest.mark.slow
@pytest.mark.snippets("packages/rivers-sling/README.md")
def test_slings_readme_runs(tmp_path, snippets):
    (tmp_path / "books.csv").write_text("title\nKindred\n")
    streams = {"file://books.csv": {"object": "raw.books"}}
    (tmp_path / "library.yaml").write_text(json.dumps({"source": "LOCAL", "target": "DEPOT", "streams": streams}))
    python(snippets("python")[0].save(tmp_path / "readme.py"), cwd=tmp_path, DEPOT="duckdb://depot.duckdb")
    with duckdb.connect(tmp_path / "depot.duckdb") as depot:
        assert depot.sql("select title from raw.books").fetchall() == [("Kindred",)]


def test_dbt_waits_for_both_sling_and_dlt_in_the_joined_example(tmp_path):
    printed = python("bikes.py", cwd=copy_of("bikes", tmp_path), DLT_DATA_DIR=str(tmp_path / "dlt"))
    assert "5 rides in the sun, 1 in the rain" in printed


def test_the_example_plugin_is_under_60_lines():
    assert len((ROOT / "docs/examples/rivers-sqlfiles/rivers_sqlfiles.py").read_text("utf-8").splitlines()) < 60


def test_a_test_runs_every_code_block(all_snippets):
    """See the conftest.py at the root for how to claim a block."""
    tests = [*ROOT.glob("docs/tests/test_*.py"), *ROOT.glob("packages/*/tests/test_*.py")]
    marks = re.findall(r"^@pytest.mark.snippets(\(.*?\))$", "".join(f.read_text("utf-8") for f in tests), re.M | re.S)
    claims = [ast.literal_eval(f"[{mark[1:-1]}]") for mark in marks]
    claimed = {(page, heading) for page, *headings in claims for heading in headings or [None]}
    code = [each for each in all_snippets if each.kind == "code"]
    assert len(code) > 90
    assert [str(each) for each in code if not {(each.page, None), (each.page, each.heading)} & claimed] == []


def commands_of(snippet):
    lines = snippet.text.replace("\\\n", " ").splitlines()
    return [shlex.split(command, comments=True) for line in lines for command in line.split("&&")]


def test_setup_blocks_only_install_what_exists_and_check_it(all_snippets):
    """`nox -s alone` installs the packages, and CI runs the sessions."""
    sessions = re.findall(r"^def (\w+)\(session", (ROOT / "noxfile.py").read_text("utf-8"), re.M)
    setup = [each for each in all_snippets if each.kind == "setup"]
    for snippet, words in [(each, words) for each in setup for words in commands_of(each)]:
        match list(itertools.dropwhile(lambda word: "=" in word, words)):
            case [pip, "install", *needs] if pip.endswith("pip"):
                ours = re.findall(r"((?:packages|docs/examples)/[\w-]+)(?:\[(.*?)\])?", " ".join(needs))
                assert len(ours) == sum("rivers" in need for need in needs), f"{snippet}: install ours by path"
                assert not ours or ours[0][0] == "packages/rivers-integration-kit", f"{snippet}: name the kit first"
                for folder, extras in ours:
                    project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text("utf-8"))["project"]
                    assert set(re.findall(r"\w+", extras)) <= set(project.get("optional-dependencies", ())), snippet
            case ["nox", "-s", session, *_]:
                assert session in sessions, snippet
            case ["nox"] | ["rivers-integrations", *_] | ["mkdir" | "cd" | "source", _] | [_, "-m", "venv", _]:
                pass
            case _:
                pytest.fail(f"{snippet}: give `{shlex.join(words)}` a block of its own, and run that in a test")


@pytest.mark.slow
def test_the_checks_in_setup_blocks_pass(all_snippets, tmp_path):
    setup = [each for each in all_snippets if each.kind == "setup"]
    checks = {shlex.join(words): each for each in setup for words in commands_of(each)}
    for command, snippet in checks.items():
        if command.startswith("rivers-integrations"):
            assert dataclasses.replace(snippet, text=command).shell(tmp_path)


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
