"""A pytest plugin with the fixtures `executor`, `postgres` and `cluster`."""

import os
import signal
from collections.abc import Iterator

import pytest
import rivers as rs

from rivers_integration_kit.testing.cluster import ISOLATED, Cluster, running_cluster
from rivers_integration_kit.testing.servers import Postgres, postgres_programs, postgres_server


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cluster: runs only under `python -m rivers_integration_kit.testing.isolated`")
    # A shell starts background jobs with SIGINT ignored. The steps that tests send Ctrl-C to would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if ISOLATED not in os.environ:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cluster")])
        items[:] = [item for item in items if not item.get_closest_marker("cluster")]


@pytest.fixture(scope="session")
def cluster() -> Iterator[Cluster]:
    """Kubernetes, for tests with the marker `cluster`."""
    with running_cluster() as started:
        yield started


@pytest.fixture(params=["in_process", "parallel"])
def executor(request: pytest.FixtureRequest) -> rs.Executor:
    """Runs the test under each local executor. Workers are reused, and keep the environment that they started with."""
    return rs.Executor.in_process() if request.param == "in_process" else rs.Executor.parallel(2)


@pytest.fixture(scope="session")
def shared_postgres() -> Iterator[Postgres]:
    if postgres_programs() is None:
        pytest.skip("PostgreSQL is not installed")
    with postgres_server() as server:
        yield server


@pytest.fixture
def postgres(shared_postgres: Postgres) -> Postgres:
    """An empty database on a real server."""
    return shared_postgres.new_database()
