"""A pytest plugin with the fixtures `executor` and `postgres`."""

import signal
from collections.abc import Iterator

import pytest
import rivers as rs

from rivers_integration_kit.testing.servers import Postgres, postgres_programs, postgres_server


def pytest_configure() -> None:
    # A shell starts background jobs with SIGINT ignored. The steps that tests send Ctrl-C to would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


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
