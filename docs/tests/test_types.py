"""mypy and pyright accept the manual's Python, and so what `init` writes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# onETL's own annotations refuse the strings that its documentation passes.
LEFT_OUT = "docs/onetl.md"
BEGINS_A_MODULE = re.compile("^(import rivers as rs|from definitions|from rivers_sqlfiles)", re.M)
# Were our types not seen, everything would pass as `Any`.
SEEN = """
from typing import assert_type

import rivers as rs
from definitions import loads, models, repo

assert_type(loads + models, list[rs.MultiAsset])
assert_type(repo.materialize().success, bool)
"""


@pytest.fixture
def check(all_snippets, tmp_path):
    """A block with the imports of a whole program begins a module. Any other continues its page's last one."""
    blocks = [each for each in all_snippets if each.language == "python" and each.page != LEFT_OUT]
    files = {}
    for number, block in enumerate(blocks):
        if block.title.endswith(".py") and not block.title.endswith("definitions.py"):
            block.save(tmp_path / block.title)
            continue
        if block.page not in files or BEGINS_A_MODULE.search(block.text):
            files[block.page] = tmp_path / f"{re.sub(r'[^a-z]', '_', block.page)}_{number}.py"
        block.save(files[block.page], "a")
    next(each for each in blocks if each.page == "docs/tutorial.md").save(tmp_path / "definitions.py")
    shutil.copy(Path(__file__).parents[1] / "examples/rivers-sqlfiles/rivers_sqlfiles.py", tmp_path)
    (tmp_path / "seen.py").write_text(SEEN)

    def check(*command):
        env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # else it asks PyPI for its newest release
        done = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stdout + done.stderr
        return done.stdout

    return check


def test_default_mypy_sees_our_types_and_lacks_only_those_of_rivers(check, tmp_path):
    with open(tmp_path / "definitions.py", "a") as definitions:
        definitions.write("project.model_asset()\n")
    untyped, typo = (line for line in check("mypy", "definitions.py").splitlines() if ": error: " in line)
    assert 'Skipping analyzing "rivers"' in untyped, "if rivers is now marked as typed, mend troubleshooting.md"
    assert '"DbtProject" has no attribute "model_asset"; maybe "model_assets"?' in typo


# A few blocks take a name from the text around them, such as `project`. The tests that run them give it.
@pytest.mark.snippets("docs/troubleshooting.md")
def test_mypy_with_the_manuals_setting(check, snippets, tmp_path):
    snippets("toml")[0].save(tmp_path / "pyproject.toml")
    said = check("mypy", "--disable-error-code=name-defined", ".").splitlines()
    assert "source files" in said[-1]
    assert [line for line in said if ": error: " in line and '"pyarrow"' not in line] == []  # pyarrow has no types


def test_default_pyright(check):
    report = json.loads(check("pyright", "--outputjson", f"--pythonpath={sys.executable}", "."))
    assert report["summary"]["filesAnalyzed"] > 20
    errors = [each for each in report["generalDiagnostics"] if each["severity"] == "error"]
    assert [(e["file"], e["message"]) for e in errors if e.get("rule") != "reportUndefinedVariable"] == []
