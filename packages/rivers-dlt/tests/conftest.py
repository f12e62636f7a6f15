import pytest
from dlt_site import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
