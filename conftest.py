"""Makes sure that tests run every code block of the manual.

A test claims a page with `@pytest.mark.snippets("docs/dbt.md")`, or some of its sections by naming their headings too.
The fixture `snippets` gives it those blocks, and it fails if it leaves one of them unused. docs/tests/test_manual.py
fails for a block that no test claims.
"""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent
HEADING_OR_BLOCK = re.compile(r'^#+ ([^\n]*)|^ *```(\w*)(?: title="(.*?)")?[^\n]*\n(.*?)^ *```', re.M | re.S)


@dataclasses.dataclass
class Snippet:
    """One code block. Reading its `text` does not use it, and each of its methods does."""

    page: str
    heading: str
    language: str
    title: str
    text: str
    used: bool = False

    def __str__(self):
        return f"{self.page}, under '{self.heading}': {self.text.splitlines()[0]}"

    @property
    def kind(self):
        """`output` is untitled `text`, and `setup` is a shell block that installs or calls nox. All else is `code`."""
        if self.language == "text" and not self.title:
            return "output"
        return "setup" if self.language == "sh" and re.search(r"\bpip install |\bnox\b", self.text) else "code"

    def execute(self, names):
        """Run it as Python, in this process."""
        self.used = True
        exec(compile(self.text, str(self), "exec"), names)
        return names

    def shell(self, folder, then=""):
        """Run it as commands, and return what they print. `then` continues its last line."""
        self.used = True
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        command = ["bash", "-ec", f"{self.text.rstrip()} {then}"]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{self}\n{done.stdout}{done.stderr}"
        return done.stdout

    def save(self, file, mode="w"):
        """Write it to a file that the test goes on to run, or to give to a tool."""
        self.used = True
        with open(file, mode, encoding="utf-8") as opened:
            opened.write(self.text)
        return file

    def is_in(self, text):
        """Check that it quotes an example which a test runs."""
        self.used = True
        assert self.text in text, f"{self} is not in its example"


def snippets_of(page):
    found, heading = [], ""
    for new_heading, language, title, text in HEADING_OR_BLOCK.findall((ROOT / page).read_text("utf-8")):
        if new_heading:
            heading = new_heading
        else:
            found.append(Snippet(page, heading, language, title, text))
    return found


def pytest_configure(config):
    config.addinivalue_line("markers", "snippets(page, *headings): the test runs these code blocks of the manual")


@pytest.fixture(scope="session")
def all_snippets():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/*.md")]
    return [snippet for page in sorted(pages) for snippet in snippets_of(page.relative_to(ROOT).as_posix())]


@pytest.fixture
def snippets(request):
    """`snippets("python")` gives the claimed blocks in that language, and `snippets()` all, in the page's order."""
    page, *headings = request.node.get_closest_marker("snippets").args
    sections = [each for each in snippets_of(page) if not headings or each.heading in headings]
    request.node.snippets = claimed = [each for each in sections if each.kind != "setup"]
    return lambda language=None: [each for each in claimed if language in (None, each.language)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if item.get_closest_marker("snippets"):
        unused = [str(each) for each in item.snippets if each.kind == "code" and not each.used]
        assert not unused, f"The test claims these blocks of the manual, and did not run them: {unused}"
    return result
