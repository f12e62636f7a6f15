import shutil

import pytest
from dbt_projects import project_of

from rivers_dbt import DbtProject


@pytest.fixture(scope="module")
def parsed(request, tmp_path_factory):
    """The project in the test module's `FILES`, parsed once. Do not change it."""
    return project_of(tmp_path_factory.mktemp("parsed"), request.module.FILES)


@pytest.fixture
def project(parsed, tmp_path):
    """A copy of `parsed` for one test."""
    return DbtProject(shutil.copytree(parsed.project_dir, tmp_path / "bakery"))
