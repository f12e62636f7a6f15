"""Builds Sling's command lines and environment."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.definition import document
from rivers_sling.definition.connections import Endpoint
from rivers_sling.run import binaries

_FORCED = {"SLING_LOGGING": "JSON", "SLING_SHOW_PROGRESS": "false"}


class Cli:
    """Starts Sling for one run.

    Args:
        folder: A private folder for the files of the run.
        masker: The step's masker.
        limits: Gives the timeouts.
        env: Sling's environment, with the connections.
        settings: The variables that the user has set, in any place. They stay in force.
    """

    def __init__(
        self,
        folder: Path,
        masker: kit.Masker,
        limits: kit.ToolResource,
        env: Mapping[str, str],
        settings: Mapping[str, str],
    ) -> None:
        self.env = dict(env)
        self.duckdb: str | None = None
        self._folder, self._masker, self._limits, self._settings = folder, masker, limits, settings
        self._binary = binaries.sling_binary()

    def supply_helpers(self, source: Endpoint, target: Endpoint) -> None:
        """Point Sling at the DuckDB and SQLite programs that are here, so that it need not download them."""
        pinned = "DUCKDB_VERSION" in self._settings or "duckdb_version" in {**source.options, **target.options}
        self.duckdb = self._settings.get("DUCKDB_PATH") or (None if pinned else binaries.duckdb_cli())
        if self.duckdb:
            self.env["DUCKDB_PATH"] = self.duckdb
            if not (_needs_extensions(source) or _needs_extensions(target) or target.is_files):
                self.default("DUCKDB_USE_INSTALLED_EXTENSIONS", "true")
        if target.type == "sqlite" and (sqlite := shutil.which("sqlite3")):
            self.default("SQLITE_PATH", sqlite)

    def tune(self, source: Endpoint, target: Endpoint) -> None:
        """Set Go's runtime up for this kind of load."""
        if {source.type, target.type} & {"duckdb", "motherduck", "ducklake"}:
            # A timer marks DuckDB's statement as done. On a second thread it can mark the next one, and Sling hangs.
            self.default("GOMAXPROCS", "1")
        if source.is_database:
            # Rows pass through small buffers, so the heap is small, and collecting it at every doubling wastes time.
            self.default("GOGC", "300")

    def default(self, variable: str, value: str) -> None:
        if variable not in self._settings:
            self.env[variable] = value

    def replication(self, config: Mapping[str, Any], env: Mapping[str, str] | None = None) -> kit.Process:
        # From a file, since a command line is there for all to read.
        path = self.new_folder() / "replication.yaml"
        own = {name: value for name, value in (config.get("env") or {}).items() if name not in _FORCED}
        path.write_bytes(document.dump({**config, "env": own}))
        scratch = {} if "SLING_TEMP_DIR" in self._settings else {"SLING_TEMP_DIR": str(path.parent)}
        return self.sling("run", "-r", str(path), env={**scratch, **(env or {})})

    def sling(self, *arguments: str, env: Mapping[str, str] | None = None) -> kit.Process:
        return self.process([self._binary, *arguments], "Sling", env)

    def duckdb_script(self, statements: Iterable[str], *options: str) -> kit.Process:
        script = self.new_folder() / "script.sql"
        script.write_text("\n".join(statements), encoding="utf-8")
        return self.process([str(self.duckdb), *options, "-f", str(script)], "DuckDB")

    def process(self, command: Sequence[str], name: str, env: Mapping[str, str] | None = None) -> kit.Process:
        return kit.Process(
            command,
            name=name,
            env={**self.env, **_FORCED, **(env or {})},
            masker=self._masker,
            timeout=self._limits.timeout,
            idle_timeout=self._limits.idle_timeout,
        )

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))


def _needs_extensions(endpoint: Endpoint) -> bool:
    if endpoint.type == "duckdb":
        return endpoint.file is None or "http" in endpoint.options.get("copy_method", "")
    return endpoint.type in ("motherduck", "ducklake", "iceberg") or (endpoint.is_files and endpoint.type != "file")
