import onetl_site
import pytest


@pytest.fixture(autouse=True)
def _patient_with_cancelled_tasks(monkeypatch):
    """On a busy machine they can need more than a few seconds to end, and the next run would then be refused."""
    monkeypatch.setattr("rivers_onetl.compat.spark_jobs._GRACE", 120)


@pytest.fixture
def onetl(tmp_path):
    return onetl_site.resource(tmp_path)


@pytest.fixture
def shop(postgres, onetl):
    from onetl_shop import Shop

    return Shop(postgres, onetl)


@pytest.fixture
def ftp(tmp_path):
    with onetl_site.ftp_server(tmp_path / "ftp") as server:
        yield server


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    with onetl_site.sftp_server(tmp_path / "home") as server:
        monkeypatch.setenv("HOME", str(server.home))
        yield server
