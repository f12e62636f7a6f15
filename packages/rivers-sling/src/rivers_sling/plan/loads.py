"""A stream as Sling gets it, and the two ends that it runs between."""

import dataclasses
import hashlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.tables import Table, resolve_object, table_of, with_date

# Any other variable that is left in an object has one value for all streams. One that Sling does not know is empty.
_OWN_VALUE = re.compile(r"\{stream[_.](full_name|run_id|description)\}")
_LAST_WORD = re.compile(r'("[^"]*"|`[^`]*`|[^."`]+)$')
_LONGEST_NAME = {"postgres": 63, "mysql": 64, "mariadb": 64, "redshift": 127, "sqlserver": 128, "azuresql": 128}
_SLINGS_OWN_COLUMNS = 8  # at most, such as _sling_loaded_at

LOADED_AT = "_sling_loaded_at"
HOW_TO_REFRESH = 'the action full_refresh, or replicate(mode="full-refresh")'


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """The same for a column's name before and after Sling's `column_casing` and its cleaning of headers."""
    return re.sub(r"[^a-z0-9]", "", unicodedata.normalize("NFD", name.lower())) or name


@dataclass(frozen=True)
class Route:
    """Where a replication reads and writes."""

    source: Endpoint
    target: Endpoint

    @property
    def variables(self) -> dict[str, str]:
        return {
            "source_name": self.source.name.lower(),
            "target_name": self.target.name.lower(),
            "target_schema": self.target.options.get("schema") or ("main" if self.target.file else ""),
        }

    def stored(self, name: str) -> str:
        """A table's name as the target keeps it. PostgreSQL cuts a long one short, with no error."""
        cuts = self.target.type == "postgres" and "{" not in name
        return name.encode()[: _LONGEST_NAME["postgres"]].decode(errors="ignore") if cuts else name

    def fits(self, name: str) -> bool:
        """Whether the target takes a table's name whole."""
        return len(name.encode()) <= _LONGEST_NAME.get(self.target.type, 255)


class Comparison(NamedTuple):
    """How staged rows are compared with those that the table has already.

    Attributes:
        key: The `update_key`.
        ignored: Columns that can differ each time a row is read.
        drops_older: Sling has read every row, and those below the table's highest key must stay out.
        has_null_keys: Sling has read every row whose key is NULL.
    """

    key: str
    ignored: frozenset[str] = frozenset()
    drops_older: bool = False
    has_null_keys: bool = False


@dataclass(frozen=True)
class Load:
    """One stream as Sling gets it. A wildcard becomes several.

    Attributes:
        stream: The stream's key in the replication.
        name: Its name with the variables filled in, or one match of a wildcard.
        settings: Its keys, with the defaults.
        casts: The type that DuckDB makes of each column that travels as text, by its place, if that is known, and its
            `column_key`.
        has_stand_ins: Its query replaces values that Sling would lose, and the target must put them back.
        real_object: The table that gets the rows in the end, when that is not its `object`.
        comparison: How to take out the staged rows that the table has already.
        replacements: What the target must replace in the text of a column, and by what, to undo a change on the way.
        is_refreshed: It replaces its table only because the run was asked for a full refresh.
        endpoint: The endpoint of an API whose records its file holds.
        texts: The columns that the API has sent as text, whatever they look like.
    """

    stream: str
    name: str
    settings: Mapping[str, Any]
    casts: Mapping[tuple[int | None, str], str] = field(default_factory=dict)
    has_stand_ins: bool = False
    real_object: str | None = None
    comparison: Comparison | None = None
    replacements: Mapping[str, Sequence[tuple[str, str]]] = field(default_factory=dict)
    is_refreshed: bool = False
    endpoint: str = ""
    texts: frozenset[str] = frozenset()

    @property
    def title(self) -> str:
        """Its name as the user knows it."""
        return self.endpoint or self.name

    @property
    def mode(self) -> str:
        has_keys = self.settings.get("primary_key") or self.settings.get("update_key")
        return self.settings.get("mode") or ("incremental" if has_keys else "full-refresh")

    @property
    def replaces(self) -> bool:
        return self.mode in ("full-refresh", "truncate", "definition-only")

    @property
    def appends(self) -> bool:
        """Whether running it twice writes its rows twice."""
        return self.mode == "snapshot"

    @property
    def resumes(self) -> bool:
        """Whether it reads only the rows beyond the highest `update_key` in its table."""
        return self.mode == "incremental" and bool(self.settings.get("update_key"))

    @property
    def update_key(self) -> str:
        """For files, `.` is short for the time of the load."""
        key = str(self.settings.get("update_key") or "")
        return LOADED_AT if key == "." else key

    @property
    def runs_own_code(self) -> bool:
        """Whether it has hooks or SQL, which may read and write anything."""
        return any((self.settings.get("hooks"), *map(self.target_options.get, ("pre_sql", "post_sql"))))

    @property
    def ends_late(self) -> bool:
        """Whether it can still fail after Sling first says that it succeeded."""
        return bool(self.settings.get("hooks")) or self.has_chunks

    @property
    def has_chunks(self) -> bool:
        return any(key.startswith("chunk_") for key in self.source_options)

    @property
    def compares_ends(self) -> bool:
        """Whether Sling queries the source's table or the target's in ways that only it knows. These need a licence."""
        return self.has_chunks or self.mode == "change-capture" or bool(self.target_options.get("delete_missing"))

    @property
    def primary_key(self) -> list[str]:
        key = self.settings.get("primary_key") or []
        return [str(column) for column in (key if isinstance(key, list) else [key])]

    @property
    def merges(self) -> bool:
        return self.mode in ("incremental", "backfill") and bool(self.primary_key)

    @property
    def template(self) -> str:
        return str(self.settings.get("object") or "")

    @property
    def source_options(self) -> Mapping[str, Any]:
        return self.settings.get("source_options") or {}

    @property
    def target_options(self) -> Mapping[str, Any]:
        return self.settings.get("target_options") or {}

    def having(self, **settings: Any) -> "Load":
        return dataclasses.replace(self, settings={**self.settings, **settings})

    def with_target_options(self, **options: Any) -> "Load":
        return self.having(target_options={**self.target_options, **options})

    def with_readable_dates(self) -> "Load":
        """Sling takes a year at the end of `DD-MM-YYYY` for a time zone. An optional fraction after it stops that."""
        given = str(self.source_options.get("datetime_format") or "").strip()
        if not given.endswith(("-YYYY", "-2006")):
            return self
        return self.having(source_options={**self.source_options, "datetime_format": f"{given}.999"})

    @property
    def sets_decimals(self) -> bool:
        """Whether the user has said how many decimals to keep."""
        limits = (options.get("max_decimals") for options in (self.source_options, self.target_options))
        return any(limit not in (None, -1) for limit in limits) or "decimal" in (
            self.target_options.get("column_typing") or {}
        )

    @cached_property
    def own_types(self) -> dict[str, Any]:
        """The user's `columns`, which Sling takes in two places and two shapes."""
        given = self.settings.get("columns") or self.source_options.get("columns") or {}
        return dict(given) if isinstance(given, dict) else {column["name"]: column["type"] for column in given}

    def type_of(self, column: str) -> str | None:
        """The type that the user has given a column, without its size or constraint."""
        for name, kind in self.own_types.items():
            if name == "*" or column_key(name) == column_key(column):
                return re.split(r"[(|]", str(kind))[0].strip()
        return None

    def with_types(self, types: Mapping[str, str], width: int | None) -> "Load":
        """The load with these under `columns`, where the user has given no type.

        Its source has `width` columns. That is None for JSON, where Sling makes a column of every name that it gets.
        """
        added = {column: kind for column, kind in types.items() if not self.type_of(column)}
        if not added:
            return self
        given = self.own_types | added
        if width is not None:
            # Given as many types as it has columns, Sling goes by their order and renames the columns. So give it more.
            given |= {f"rivers_unused_{n}": "text" for n in range(len(given), width + _SLINGS_OWN_COLUMNS + 1)}
        columns = [{"name": name, "type": kind} for name, kind in given.items()]
        options = {"source_options": {**self.source_options, "columns": columns}}
        return self.having(columns=columns, **options if "columns" in self.source_options else {})

    def table(self, route: Route) -> Table | None:
        """The table that it writes. None for a file."""
        table = None if route.target.is_files else table_of(resolve_object(self.template, self.name, route.variables))
        return table and Table(table.database, table.schema or route.target.schema, route.stored(table.name))

    def table_today(self, route: Route) -> Table | None:
        """The same, with the date that Sling would put into its name now."""
        return self.having(object=with_date(self.template)).table(route)

    def beside(self, purpose: str, route: Route) -> tuple[str, str]:
        """A table of this load's own in the schema of its target: the name alone, and as an `object`."""
        name = f"sling_{purpose}_{hashlib.sha256(self.destination(route).encode()).hexdigest()[:16]}"
        return name, _LAST_WORD.sub(name, resolve_object(self.template, self.name, route.variables))

    def destination(self, route: Route) -> str:
        """A name that is the same for all loads that write one table or file."""
        table = self.table(route)
        target = str(table).lower() if table else resolve_object(self.template, self.name, route.variables)
        return f"{target} of {self.name}" if _OWN_VALUE.search(target) else target
