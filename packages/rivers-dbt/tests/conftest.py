import shutil

import pytest
from dbt_projects import V2, project_of

from rivers_dbt import DbtProject
from rivers_dbt.run import levels


def pytest_configure(config):
    config.addinivalue_line("markers", "v1: only for dbt v1, and deselected where v2 is installed")
    config.addinivalue_line("markers", "v2: only for dbt v2, and deselected where v1 is installed")


def pytest_collection_modifyitems(config, items):
    other = "v1" if V2 else "v2"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.fixture(autouse=True)
def no_waiting_dbt():
    """A v2 that was started for a level which never came would wait on, among the next tests' processes."""
    yield
    levels._drop_all()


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
