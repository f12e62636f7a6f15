import socket

import pytest
from sling_site import Site


@pytest.fixture(scope="session")
def sling_surroundings(tmp_path_factory):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {
            "SLING_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "1",
            "SLING_HOME_DIR": str(tmp_path_factory.mktemp("sling_home")),
            # Sling asks for its newest release, and has no switch for that. DuckDB fetches extensions over plain HTTP.
            **dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), f"http://127.0.0.1:{closed.getsockname()[1]}"),
        }


@pytest.fixture(autouse=True)
def keep_sling_on_this_machine(sling_surroundings, monkeypatch):
    for name, value in sling_surroundings.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def refused_port(sling_surroundings):
    return int(sling_surroundings["HTTPS_PROXY"].rpartition(":")[2])


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
