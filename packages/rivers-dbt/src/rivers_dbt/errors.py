"""The plugin's exception, and the advice that several errors share."""

import rivers_integration_kit as kit

INSTALL_DBT = "pip install 'dbt-core<1.12' dbt-duckdb (or the adapter of your warehouse)"
REFRESH_MANIFEST = "The manifest is out of date: run DbtProject.prepare() or `dbt parse`, then reload the definitions."


class DbtError(kit.ToolError):
    """A dbt command failed. The message gives its exit code, then each resource that failed or was skipped."""
