"""Builds Sling's command lines and environment."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import rivers_integration_kit as kit
from rivers_sling.definition import document
from rivers_sling.definition.connections import Endpoint, with_connections
from rivers_sling.errors import SlingError
from rivers_sling.plan.loads import Load
from rivers_sling.run import binaries

_FORCED = {"SLING_LOGGING": "JSON", "SLING_SHOW_PROGRESS": "false"}


class Lane(NamedTuple):
    """The loads of one process, and the variables that it alone gets."""

    loads: Sequence[Load]
    env: Mapping[str, str]


class Command:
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
        self._duckdb: str | None = None
        self._version: str | None = None
        self._pinned: str | None = None
        self._folder, self._masker, self._limits, self._settings = folder, masker, limits, settings
        self._binary = binaries.sling_binary()

    @property
    def has_limits(self) -> bool:
        return self._limits.timeout is not None or self._limits.idle_timeout is not None

    def time_limit(self, name: str) -> kit.TimeLimit:
        return kit.TimeLimit(self._limits.timeout, name)

    def version(self) -> str:
        self._version = self._version or binaries.version_in(self.sling("--version"))
        return self._version

    def set_up(self, source: Endpoint, target: Endpoint) -> None:
        self._supply_helpers(source, target)
        self._tune(source, target)

    def _supply_helpers(self, source: Endpoint, target: Endpoint) -> None:
        """Point Sling at the DuckDB and SQLite programs that are here, so that it need not download them."""
        self._pinned = {**source.options, **target.options}.get("duckdb_version") or self._settings.get(
            "DUCKDB_VERSION"
        )
        self._duckdb = self._settings.get("DUCKDB_PATH") or (None if self._pinned else binaries.duckdb_cli())
        if self._duckdb:
            self.env["DUCKDB_PATH"] = binaries.relayed(self._duckdb, self.new_folder())
            if not (_needs_extensions(source) or _needs_extensions(target) or target.is_files):
                self.default("DUCKDB_USE_INSTALLED_EXTENSIONS", "true")
        elif "duckdb" in (source.type, target.type):
            self._download_duckdb()
        if target.type == "sqlite" and (sqlite := shutil.which("sqlite3")):
            self.default("SQLITE_PATH", sqlite)

    def _tune(self, source: Endpoint, target: Endpoint) -> None:
        """Set Go's runtime up for this kind of load."""
        if {source.type, target.type} & {"duckdb", "motherduck", "ducklake"}:
            # A timer marks DuckDB's statement as done. On a second thread it can mark the next one, and Sling hangs.
            self.default("GOMAXPROCS", "1")
        if source.is_database:
            # Rows pass through small buffers, so the heap is small, and collecting it at every doubling wastes time.
            self.default("GOGC", "300")

    def setting(self, variable: str) -> str | None:
        return self._settings.get(variable)

    def default(self, variable: str, value: str) -> None:
        if variable not in self._settings:
            self.env[variable] = value

    def replication(self, config: Mapping[str, Any], env: Mapping[str, str] | None = None) -> kit.Process:
        # From a file, since a command line is there for all to read.
        path = self.new_folder() / "replication.yaml"
        own = {
            name: value for name, value in (config.get("env") or {}).items() if name not in {**_FORCED, **(env or {})}
        }
        path.write_bytes(document.dump({**config, "env": own}))
        scratch = {} if "SLING_TEMP_DIR" in self._settings else {"SLING_TEMP_DIR": str(path.parent)}
        return self.sling("run", "-r", str(path), env={**scratch, **(env or {})})

    def sling(self, *arguments: str, env: Mapping[str, str] | None = None) -> kit.Process:
        return self.process([self._binary, *arguments], "Sling", env)

    def duckdb_script(self, statements: Iterable[str], database: str) -> kit.Process:
        """DuckDB stops at the first error, and prints each row as one line."""
        script = self.new_folder() / "script.sql"
        script.write_text("".join(f"{statement}\n;\n" for statement in statements), encoding="utf-8")
        options = ["-init", os.devnull, "-batch", "-bail", "-list", "-noheader"]
        return self.process([self._duckdb_program(), *options, database, f".read '{script}'"], "DuckDB")

    def _duckdb_program(self) -> str:
        """Without a program of ours, the one that Sling downloads."""
        if not self._duckdb:
            self._download_duckdb()
        if not (found := self._duckdb or binaries.downloaded_duckdb(self._pinned)):
            raise SlingError(
                "There is no DuckDB program, and Sling could not download one. Run `pip install duckdb-cli`."
            )
        return found

    def _download_duckdb(self) -> None:
        """Before any Sling process needs it, since each would download it into the same folder."""
        with kit.mutex("the download of DuckDB"):
            if not binaries.downloaded_duckdb(self._pinned):
                properties = {"type": "duckdb", "instance": self.new_folder() / "a.duckdb"}
                endpoint = Endpoint("RIVERS_DUCKDB", properties | {"duckdb_version": self._pinned or ""})
                list(self.sling("conns", "test", endpoint.name, env=with_connections({}, [endpoint])))

    def process(self, command: Sequence[str], name: str, env: Mapping[str, str] | None = None) -> kit.Process:
        return kit.Process(
            command,
            name=name,
            env={**self.env, **_FORCED, **(env or {})},
            masker=self._masker,
            timeout=self._limits.timeout,
            idle_timeout=self._limits.idle_timeout,
        )

    def mask(self, text: str) -> str:
        return self._masker.mask(text)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))


def _needs_extensions(endpoint: Endpoint) -> bool:
    if endpoint.type == "duckdb":
        return endpoint.file is None or "http" in endpoint.options.get("copy_method", "")
    return endpoint.type in ("motherduck", "ducklake", "iceberg") or (endpoint.is_files and endpoint.type != "file")
