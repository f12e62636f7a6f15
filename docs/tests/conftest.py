import socket

import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Sling now and then asks GitHub for its newest release. Its proxy here is a loopback port that refuses."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield
