import collections
import contextlib
import threading

import psutil
import pytest
from sling_servers import mariadb_server, program
from sling_site import Site

from rivers_integration_kit.testing import closed_proxy, s3_server


@pytest.fixture(scope="session")
def sling_surroundings(tmp_path_factory):
    # Sling asks for its newest release, and has no switch for that. DuckDB fetches extensions over plain HTTP.
    with closed_proxy() as proxy:
        yield {
            "SLING_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "1",
            "SLING_HOME_DIR": str(tmp_path_factory.mktemp("sling_home")),
            **proxy,
            "NO_PROXY": "127.0.0.1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@pytest.fixture(autouse=True)
def keep_sling_on_this_machine(sling_surroundings, monkeypatch):
    for name, value in sling_surroundings.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def end_a_sling_that_hangs():
    """Some tests must run without a `timeout`. A replication that has run for two or three minutes is killed."""
    done, killed, seconds = threading.Event(), [], collections.Counter()

    def watch():
        done.wait(60)
        while not done.wait(1):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    seconds[process] += 1
                    if seconds[process] > 120 and process.cmdline()[1:3] == ["run", "-r"]:
                        process.kill()
                        killed.append(process.pid)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    done.set()
    watcher.join()
    assert not killed, "Sling hung, and was killed"


@pytest.fixture
def refused_port(sling_surroundings):
    return int(sling_surroundings["HTTPS_PROXY"].rpartition(":")[2])


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(scope="session")
def shared_mariadb():
    if not program("mariadbd"):
        pytest.skip("MariaDB is not installed")
    with mariadb_server() as server:
        yield server


@pytest.fixture
def mariadb(shared_mariadb):
    """An empty database on a real server."""
    return shared_mariadb.new_database()


@pytest.fixture(scope="session")
def bucket():
    if not program("weed"):
        pytest.skip("SeaweedFS is not installed")
    with s3_server() as server:
        yield server
