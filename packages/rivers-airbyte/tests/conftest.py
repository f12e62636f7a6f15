import os

import pytest
from airbyte_openapi import violations
from airbyte_stand_in import StandIn

from rivers_airbyte import AirbyteResource
from rivers_airbyte.run import api


@pytest.fixture(autouse=True)
def no_old_token(monkeypatch):
    """An earlier test's server may have had the same port. Its token would cost this test a 401."""
    monkeypatch.setattr(api, "_tokens", {})


@pytest.fixture
def server(monkeypatch):
    """The stand-in. With AIRBYTE_OPENAPI set, all that passes through it is checked against that description."""
    for name in list(os.environ):
        if name.startswith("AIRBYTE_") and name != "AIRBYTE_OPENAPI":
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with StandIn().serving() as stand_in:
        yield stand_in
    if path := os.environ.get("AIRBYTE_OPENAPI"):
        assert [found for exchange in stand_in.exchanges for found in violations(path, exchange)] == []


@pytest.fixture
def make_airbyte(server):
    def make(**settings):
        return AirbyteResource(**server.settings(poll_interval=0.02, request_retry_delay=0.01) | settings)

    return make


@pytest.fixture
def airbyte(make_airbyte):
    return make_airbyte()


@pytest.fixture
def site(tmp_path):
    from airbyte_site import Site  # it imports dlt, which is an extra

    return Site(tmp_path)
