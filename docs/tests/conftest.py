import pytest

from rivers_integration_kit.testing import closed_proxy


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Sling asks for its newest release, and DuckDB for extensions."""
    with closed_proxy() as proxy:
        for name, value in proxy.items():
            monkeypatch.setenv(name, value)
        yield
