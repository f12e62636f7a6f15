"""Contract tests and fixtures for any plugin. Load the fixtures with `-p rivers_integration_kit.testing.fixtures`."""

import pytest

pytest.register_assert_rewrite("rivers_integration_kit.testing.contract")

from rivers_integration_kit.testing.contract import PluginContract, Scenario  # noqa: E402
from rivers_integration_kit.testing.runs import Outcome, materialize, still_running, wait_until  # noqa: E402
from rivers_integration_kit.testing.s3 import Bucket, s3_server  # noqa: E402
from rivers_integration_kit.testing.servers import (  # noqa: E402
    Postgres,
    closed_proxy,
    delayed,
    free_port,
    listens,
    postgres_server,
    running,
)

__all__ = [
    "Bucket",
    "Outcome",
    "PluginContract",
    "Postgres",
    "Scenario",
    "closed_proxy",
    "delayed",
    "free_port",
    "listens",
    "materialize",
    "postgres_server",
    "running",
    "s3_server",
    "still_running",
    "wait_until",
]
