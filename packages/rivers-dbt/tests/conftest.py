import shutil

import pytest
from dbt_projects import project_of

from rivers_dbt import DbtProject


@pytest.fixture(scope="module")
def parsed(request, tmp_path_factory):
    """The project in the test module's `FILES`, parsed once: where it was, and where it is put aside."""
    folder = tmp_path_factory.mktemp("parsed")
    project_of(folder / "work" / "bakery", request.module.FILES)
    return folder / "work", (folder / "work").rename(folder / "aside")


@pytest.fixture
def project(parsed):
    """A fresh copy for one test. In another folder, a project with seeds would be parsed again."""
    work, aside = parsed
    shutil.rmtree(work, ignore_errors=True)
    return DbtProject(shutil.copytree(aside, work) / "bakery")
