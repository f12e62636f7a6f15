import socket

import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Sling asks for its newest release, and DuckDB for extensions. Their proxy here is a closed loopback port."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("HTTPS_PROXY", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield
