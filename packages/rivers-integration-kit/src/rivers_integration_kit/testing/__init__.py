"""Contract tests and fixtures for any plugin. Load the fixtures with `-p rivers_integration_kit.testing.fixtures`."""

import pytest

pytest.register_assert_rewrite("rivers_integration_kit.testing.contract")

from rivers_integration_kit.testing.contract import PluginContract, Scenario  # noqa: E402
from rivers_integration_kit.testing.runs import Outcome, materialize, still_running, wait_until  # noqa: E402
from rivers_integration_kit.testing.servers import Postgres, delayed, free_port, postgres_server  # noqa: E402

__all__ = [
    "Outcome",
    "PluginContract",
    "Postgres",
    "Scenario",
    "delayed",
    "free_port",
    "materialize",
    "postgres_server",
    "still_running",
    "wait_until",
]
