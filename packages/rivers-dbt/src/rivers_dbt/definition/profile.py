"""One target of `profiles.yml`."""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit

_NOT_A_FILE = re.compile(r":memory:|[A-Za-z][\w+]+:")


@dataclass(frozen=True, repr=False)
class ProfileTarget:
    """The rendered settings of one target. Empty when they cannot be read."""

    settings: Mapping[str, Any]
    project_dir: Path
    name: str = ""

    @property
    def is_duckdb(self) -> bool:
        return self.settings.get("type") == "duckdb"

    def duckdb_files(self, *, read_only: bool) -> list[Path]:
        """The files that dbt opens in this way: the database's own, and attached ones."""
        databases = [self.settings, *(self.settings.get("attach") or ())] if self.is_duckdb else []
        paths = [
            str(each.get("path") or ":memory:").removeprefix("ducklake:")
            for each in databases
            if isinstance(each, Mapping)
            and str(each.get("type") or "duckdb").lower() in ("duckdb", "ducklake")
            and _is_read_only(each) == read_only
        ]
        return [self.project_dir / os.path.expanduser(path) for path in paths if not _NOT_A_FILE.match(path)]

    def main_database(self) -> str | None:
        """What DuckDB calls the target's own file."""
        path = str(self.settings.get("path") or "")
        return Path(path).name.lstrip(".").split(".")[0] if path and not _NOT_A_FILE.match(path) else None

    def locate(self, table: kit.TableAddress) -> kit.TableAddress:
        """The address of a table on this target's server."""
        get = self.settings.get
        host = table.database if get("type") == "bigquery" else get("host") or get("server") or get("account")
        return dataclasses.replace(table, engine=get("type"), host=host and str(host), port=get("port"))

    def database_address(self) -> str:
        """The server and the database that the target connects to."""
        database = next(filter(None, map(self.settings.get, ("database", "dbname", "catalog", "project"))), "")
        return str(self.locate(kit.TableAddress("", database=str(database)))).rpartition("/")[0]


def _is_read_only(database: Mapping[str, Any]) -> bool:
    options = {**database, **(database.get("options") or {}), **(database.get("config_options") or {})}
    return str(options.get("read_only")).lower() == "true" or str(options.get("access_mode")).lower() == "read_only"
