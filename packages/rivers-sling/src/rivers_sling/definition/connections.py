"""Connections: those that the resource holds, and those that Sling finds by itself."""

import json
import os
import re
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import parse_qsl, unquote

from pydantic import BaseModel, ConfigDict, SecretStr, field_validator, model_validator

import rivers_integration_kit as kit
from rivers_sling.definition import document
from rivers_sling.definition.variables import map_text

_RESERVED = re.compile(
    r"""HOME|PATH|PWD|SHELL|USER|LANG|TZ|TERM|TMPDIR|TMP|TEMP|USERPROFILE|SYSTEMROOT|DEBUG|ENV_YAML
    |(LD|DYLD|LC)_.*|(HTTPS?|NO|ALL)_PROXY|SSL_CERT_(FILE|DIR)|GO(GC|DEBUG|MAXPROCS|MEMLIMIT)
    |PG(HOST|PORT|USER|PASSWORD|DATABASE)|(DUCKDB|SQLITE)_(PATH|VERSION)
    |SLING_(BINARY|LOGGING|STATE|THREADS|TIMEOUT|DRY_RUN|ALLOW_EMPTY|ENV_YAML|CLI_TOKEN|(HOME|TEMP)_DIR)""",
    re.VERBOSE,
)
_SLINGS_SECRETS = ("key_body", "conn_str", "secrets", "sas_svc_url", "catalog_conn")
_URL = re.compile(r"(?P<scheme>[\w+]+)://(?P<rest>[^?]*)\??(?P<query>.*)", re.DOTALL)
_ENV_VAR = re.compile(r"""\{\{ *env_var\(['"]([\w-]+)['"]\) *\}\}""")
_TYPE_OF_SCHEME = {"postgresql": "postgres", "mongodb+srv": "mongodb", "local": "file", "https": "http"}
_FILE_TYPES = ("file", "s3", "r2", "gs", "gdrive", "azure", "abfs", "hdfs", "ftp", "sftp", "http")
_EMBEDDED = ("duckdb", "sqlite")
_DATABASE_IS_A_SCHEMA = ("mysql", "mariadb", "clickhouse", "starrocks")


class SlingConnection(BaseModel):
    """A connection, by the name that a replication's `source` or `target` uses.

    Any other keyword is a property of the connection in Sling. `${VAR}` and `$<VAR>` are read from the environment
    when the replication runs.

    Attributes:
        name: The name. Case does not matter.
        type: Sling's type, such as `postgres`. A `url` tells it too.
        url: The whole connection as a URL.
        password: The password.
    """

    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    name: str
    type: str | None = None
    url: SecretStr | None = None
    password: SecretStr | None = None

    if TYPE_CHECKING:  # from the fields alone, a type checker would refuse plain text and Sling's properties

        def __init__(
            self,
            *,
            name: str,
            type: str | None = None,
            url: str | SecretStr | None = None,
            password: str | SecretStr | None = None,
            **properties: Any,
        ) -> None: ...

    @field_validator("name")
    @classmethod
    def _can_be_a_variable(cls, name: str) -> str:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError("a connection's name holds only letters, digits, `_`, `.` and `-`")
        if _RESERVED.fullmatch(name.upper()):
            raise ValueError(f"{name} cannot name a connection: it would replace that environment variable for Sling")
        return name

    @model_validator(mode="before")
    @classmethod
    def _hide_secrets(cls, fields: Any) -> Any:
        return with_secrets_marked(fields, is_connection=True) if isinstance(fields, Mapping) else fields

    @model_validator(mode="after")
    def _says_what_it_is(self) -> Self:
        if not self.type and not self.url:
            raise ValueError(f"the connection {self.name} needs a `type` or a `url`")
        return self

    def _properties(self) -> dict[str, Any]:
        return {key: value for key, value in self if key != "name" and value is not None}


def with_secrets_marked(values: Mapping[str, Any], *, is_connection: bool = False) -> dict[str, Any]:
    """Wrap the values that are secret by their names, or that hold a password. JSON and YAML have no way to say so."""

    def is_secret(key: str, value: Any) -> bool:
        if key.endswith(_SLINGS_SECRETS) or kit.is_secret_name(key):
            return True
        if not is_connection or not isinstance(value, str):
            return False
        return key == "key" or any(
            kit.secrets_in(f"ssh://{value}" if key == "ssh_tunnel" and "://" not in value else value)
        )

    return {
        key: map_text(value, SecretStr) if is_secret(key.lower(), value) else value for key, value in values.items()
    }


@dataclass(frozen=True)
class Endpoint:
    """A connection with its references resolved. It has no properties when only Sling knows it."""

    name: str = field(repr=False)
    properties: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def type(self) -> str:
        kind = str(self._url["scheme"] if self._url else self.properties.get("type", "")).lower()
        return _TYPE_OF_SCHEME.get(kind, kind)

    @property
    def is_files(self) -> bool:
        return self.type in _FILE_TYPES

    @property
    def is_database(self) -> bool:
        return self.type not in ("", "api") and not self.is_files

    @property
    def in_memory(self) -> bool:
        return self.type in _EMBEDDED and (not self._instance or self._instance.startswith(":memory:"))

    @cached_property
    def file(self) -> str | None:
        """The path of a DuckDB or SQLite database on this machine."""
        is_local = self.type in _EMBEDDED and not self.in_memory and not re.match(r"md:|\w+://", self._instance)
        return os.path.realpath(self._instance) if is_local else None

    @property
    def options(self) -> dict[str, Any]:
        """The properties, with the query of the URL in place of the URL."""
        query = dict(parse_qsl(self._url["query"])) if self._url else {}
        return query | {key: value for key, value in self.properties.items() if key != "url"}

    @cached_property
    def schema(self) -> str | None:
        default = "main" if self.file else self.server[2] if self.type in _DATABASE_IS_A_SCHEMA else None
        return self.options.get("schema") or default or None

    @cached_property
    def server(self) -> tuple[str, str, str]:
        """The host, the port and the database, each empty when it is not given."""
        options = {key.lower(): value for key, value in self.options.items()}
        host, port, database = (
            next((str(options[key]) for key in keys if options.get(key)), "")
            for keys in (("host", "account", "project", "bucket"), ("port",), ("database", "dbname"))
        )
        if self._url and not self.file:
            server, _, path = self._url["rest"].rpartition("@")[2].partition("/")
            host, port = found.groups() if (found := re.fullmatch(r"(.*):(\d+)", server)) else (server or host, port)
            database = database if self.type in ("sqlserver", "azuresql") else unquote(path) or database
        return host or ("" if self.type else self.name), port, database

    @cached_property
    def reach(self) -> str:
        """The same for all connections that can see each other's tables, and free of credentials.

        Only in PostgreSQL is that a database. Elsewhere a name can reach any database of the server.
        """
        host, port, database = self.server
        server = kit.TableAddress("", "-", database if self.type == "postgres" else None, self.type, host, port)
        return self.file or str(server).removesuffix("/-.")

    def for_sling(self) -> dict[str, Any]:
        """The properties, spelled so that Sling opens the database that they name."""
        if not self.type:
            raise ValueError(f"The connection {self.name} needs a `type`, or a `url` that starts with one.")
        properties = dict(self.properties)
        if self.file and (self.type == "duckdb" or not self._url):
            # Sling takes the start of a relative path for a host. It drops that from a DuckDB URL, and so writes to
            # memory or to the root folder. In `instance` it refuses a space there.
            properties = {**self.options, "instance": os.path.join(".", self._instance)}
        if self.type == "duckdb":
            properties.setdefault("copy_method", "csv_files")  # Sling's default needs an extension that is a download
        return {**properties, "type": self.type}  # Sling before 1.4.18 passes over a connection without `type`

    @property
    def _instance(self) -> str:
        return os.path.expanduser(unquote(self._url["rest"]) if self._url else str(self.properties.get("instance", "")))

    @property
    def _url(self) -> re.Match[str] | None:
        return _URL.fullmatch(str(self.properties.get("url", "")))


FILES = Endpoint("RIVERS_SLING_FILES", {"type": "file"})  # for the private files of a run


def with_connections(env: Mapping[str, str], endpoints: Iterable[Endpoint]) -> dict[str, str]:
    """The environment in which Sling finds these connections."""
    given = {end.name.upper(): json.dumps(end.for_sling(), ensure_ascii=False, default=str) for end in endpoints}
    return {name: value for name, value in env.items() if name.upper() not in given} | given


def sling_home() -> Path:
    return Path(os.environ.get("SLING_HOME_DIR") or Path.home() / ".sling")


def env_yaml(environ: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """The `connections` and the `variables` in Sling's own `env.yaml`, and in the variable that can stand for it."""
    path = sling_home() / "env.yaml"
    inline = environ.get("SLING_ENV_YAML") or environ.get("ENV_YAML") or ""
    found: dict[str, dict[str, Any]] = {"connections": {}, "variables": {}}
    for content in map(_mapping, (path.read_bytes() if os.path.isfile(path) else b"", os.fsencode(inline))):
        for section, key in (("connections", "connections"), ("variables", "variables"), ("variables", "env")):
            if isinstance(content.get(key), dict):
                found[section] |= map_text(content[key], lambda text: string.Template(text).safe_substitute(environ))
    return found


def found_by_sling(name: str, env: Mapping[str, str], in_file: Mapping[str, Any]) -> dict[str, Any]:
    """The properties of a connection that no `SlingConnection` defines, in Sling's order of precedence."""
    if _URL.fullmatch(name):
        return {"url": name}
    for key, value in (*env.items(), *in_file.items()):
        if key.upper() == name.upper():
            if isinstance(value, str) and _URL.fullmatch(value):
                return {"url": value}
            properties = value if isinstance(value, dict) else _mapping(os.fsencode(str(value)))
            if properties.keys() & {"type", "url"}:
                return properties
    return {"type": "file"} if name.upper() == "LOCAL" else _dbt_target(name, env)


def _dbt_target(name: str, env: Mapping[str, str]) -> dict[str, Any]:
    """Sling knows each target in dbt's profiles as PROFILE_TARGET. Without its type, no check of ours would run."""
    path = Path(env.get("DBT_PROFILES_DIR") or Path.home() / ".dbt") / "profiles.yml"
    for profile, content in _mapping(path.read_bytes() if os.path.isfile(path) else b"").items():
        outputs = content.get("outputs") if isinstance(content, dict) else None
        for target, properties in outputs.items() if isinstance(outputs, dict) else ():
            if f"{profile}_{target}".upper() == name.upper().replace("/", "_") and isinstance(properties, dict):
                return dict(map_text(properties, lambda text: _ENV_VAR.sub(lambda one: env.get(one[1], one[0]), text)))
    return {}


def _mapping(data: bytes) -> dict[str, Any]:
    try:
        content = document.parse(data)
    except ValueError:  # Sling reports what it cannot read
        return {}
    return content if isinstance(content, dict) else {}
