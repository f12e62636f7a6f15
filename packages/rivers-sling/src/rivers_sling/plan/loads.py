"""From a replication and a partition to the loads that Sling must run. Refuses what would lose rows."""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rivers_sling.definition import variables
from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.tables import Table, comparable, resolve_object, stream_variables, table_of
from rivers_sling.definition.variables import partition_variables

_WHERE_IN_SQL = re.compile(r"\{where_(cond|and|clause)\}")
_SLINGS_WINDOW = "{incremental_where_cond}"
_BEFORE_END = " < '{partition_end}'"
# Any other variable that is left in an object has one value for all streams. One that Sling does not know is empty.
_OWN_VALUE = re.compile(r"\{stream[_.](full_name|run_id|description)\}")
_LAST_WORD = re.compile(r'("[^"]*"|`[^`]*`|[^."`]+)$')
_POSTGRES_NAME_BYTES = 63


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
            "target_schema": self.target.schema or "",
        }

    def stored(self, name: str) -> str:
        """A table's name as the target keeps it. PostgreSQL cuts a long one short, with no error."""
        cuts = self.target.type == "postgres" and "{" not in name
        return name.encode()[:_POSTGRES_NAME_BYTES].decode(errors="ignore") if cuts else name


@dataclass(frozen=True)
class Load:
    """One stream as Sling gets it. A wildcard becomes several.

    Attributes:
        stream: The stream's key in the replication.
        name: Its name with the variables filled in, or one match of a wildcard.
        settings: Its keys, with the defaults.
    """

    stream: str
    name: str
    settings: Mapping[str, Any]

    @property
    def mode(self) -> str:
        has_keys = self.settings.get("primary_key") or self.settings.get("update_key")
        return self.settings.get("mode") or ("incremental" if has_keys else "full-refresh")

    @property
    def replaces(self) -> bool:
        return self.mode in ("full-refresh", "truncate")

    @property
    def appends(self) -> bool:
        """Whether running it twice writes its rows twice."""
        return self.mode == "snapshot"

    @property
    def resumes(self) -> bool:
        """Whether it reads only the rows beyond the highest `update_key` in its table."""
        return self.mode == "incremental" and bool(self.settings.get("update_key"))

    @property
    def runs_own_code(self) -> bool:
        """Whether it has hooks or SQL, which may read and write anything."""
        return any((self.settings.get("hooks"), *map(self.target_options.get, ("pre_sql", "post_sql"))))

    @property
    def ends_late(self) -> bool:
        """Whether it can still fail after Sling first says that it succeeded."""
        return bool(self.settings.get("hooks")) or any(key.startswith("chunk_") for key in self.source_options)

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

    def table(self, route: Route) -> Table | None:
        """The table that it writes, in lower case. None for a file."""
        target = resolve_object(self.template, self.name, route.variables).lower()
        table = None if route.target.is_files else table_of(target)
        default_schema = (route.target.schema or "").lower() or None
        return table and Table(table.database, table.schema or default_schema, route.stored(table.name))

    def destination(self, route: Route) -> str:
        """A name that is the same for all loads that write one table or file."""
        target = str(self.table(route) or resolve_object(self.template, self.name, route.variables))
        return f"{target} of {self.name}" if _OWN_VALUE.search(target) else target


def for_partition(load: Load, values: Mapping[str, str], route: Route, *, several: bool = False) -> Load:
    """The load that reads exactly this partition.

    Args:
        load: A load whose settings may hold the partition's variables.
        values: The value of each of those variables. Empty in a run without a partition.
        route: Its ends.
        several: The window spans several partitions.
    """
    if load.mode == "backfill" and "{partition_end}" in values:
        load = _half_open(load)
    used = partition_variables([load.name, {**load.settings, "description": None}])
    if not used:
        return load
    if missing := sorted(used - values.keys()):
        why = "its partitions are not windows of time" if values else "the run has no partition. Set partitions_def="
        raise ValueError(f"it uses {missing[0]}, but {why}")
    if several and ("{partition_key}" in used or partition_variables([load.name, load.template])):
        raise ValueError("it names one partition, and this run has several. Use rs.BackfillStrategy.multi_run()")
    if partition_variables([load.name, load.source_options, *map(load.settings.get, ("sql", "where", "files"))]):
        load = _one_slice(load, values["{partition_key}"], route)
    if route.source.is_files or table_of(load.name):
        name = variables.in_name(load.name, values, is_path=route.source.is_files)
    else:
        name = variables.in_sql(load.name, values)
    return Load(load.stream, name, variables.in_settings(dict(load.settings), values, to_files=route.target.is_files))


def _half_open(load: Load) -> Load:
    """Sling's backfill range includes its end, which belongs to the next partition."""
    window = load.source_options.get("range") or "{partition_start},{partition_end}"
    load = load.having(source_options={**load.source_options, "range": window})
    if not str(window).rstrip().endswith("{partition_end}"):
        return load
    if sql := load.settings.get("sql"):  # where Sling does not fill in `{update_key}`
        if _SLINGS_WINDOW not in sql and not partition_variables(sql):
            raise ValueError(f"its `sql` has no {_SLINGS_WINDOW}, so every partition would load all rows")
        condition = f"({_SLINGS_WINDOW} and {load.settings.get('update_key')}{_BEFORE_END})"
        return load.having(sql=sql.replace(_SLINGS_WINDOW, condition))
    where, condition = load.settings.get("where"), "{update_key}" + _BEFORE_END
    return load.having(where=f"({where}\n) and {condition}" if where else condition)


def _one_slice(load: Load, key: str, route: Route) -> Load:
    """Check a load that reads only a part of its source."""
    sql = load.settings.get("sql")
    ignored = route.source.is_files or (sql and not _WHERE_IN_SQL.search(sql))
    if ignored and partition_variables(load.settings.get("where")):
        raise ValueError(
            "Sling ignores `where` for a file and for an `sql` stream, so every partition would load all rows. "
            "Put the condition into `sql`"
        )
    # `{stream_table}` turns all keys in other scripts than Latin into the same underscore.
    target = resolve_object(load.template, load.name, route.variables) if key.isascii() else load.template
    shared = not partition_variables(target.lower())
    if shared and (load.replaces or route.target.is_files):
        raise ValueError(
            f"it reads one partition, and mode {load.mode} would replace {load.template}, which holds the others too. "
            "Put {partition_key} into `object`, or load a table in mode incremental with a primary_key"
        )
    if shared and load.resumes:
        # Sling would skip all rows up to the table's highest key, and so every partition but the latest.
        if not load.settings.get("primary_key"):
            raise ValueError("it reads one partition in mode incremental, which needs a primary_key to merge on")
        return load.having(update_key="")
    return load


def refuse_collisions(loads: Iterable[Load], selected: set[str], route: Route) -> None:
    """Raise if variables give two streams one object by accident. One that is spelled out is shared on purpose."""
    first: dict[str, Load] = {}
    for load in loads:
        destination = load.destination(route)
        other = first.setdefault(destination, load)
        if other is load or selected.isdisjoint((load.stream, other.stream)):
            continue
        derived = [_derived_from(one) for one in (load, other)]
        replaces = load.replaces or other.replaces or route.target.is_files
        meant_apart = "{stream" in destination or (all(derived) and derived[0] != derived[1])
        if meant_apart or (replaces and (any(derived) or "{" in destination)):
            raise ValueError(
                f"The streams {other.name} and {load.name} would both write {destination}. "
                "Give each an `object` of its own."
            )


def _derived_from(load: Load) -> list[str]:
    values = stream_variables(load.name)
    names = [name.replace(".", "_") for name in variables.VARIABLE.findall(load.template)]
    return [values[name].lower() for name in names if name in values]


def with_safe_staging(loads: Sequence[Load], everything: Iterable[Load], route: Route) -> list[Load]:
    """Sling drops `<table>_tmp` to stage rows there. Stage elsewhere when that name can be a real table's.

    Another stream may write it. And when the target cuts it short, it can be the name of the table itself.
    """
    taken = {load.destination(route) for load in everything}

    def safe(load: Load) -> Load:
        table, destination = load.table(route), load.destination(route)
        if table is None or load.target_options.get("table_tmp"):
            return load
        if f"{destination}_tmp" not in taken and route.stored(f"{table.name}_tmp") == f"{table.name}_tmp":
            return load
        name = f"sling_tmp_{hashlib.sha256(destination.encode()).hexdigest()[:16]}"
        elsewhere = _LAST_WORD.sub(name, resolve_object(load.template, load.name, route.variables))
        return load.having(target_options={**load.target_options, "table_tmp": elsewhere})

    return [safe(load) for load in loads]


def why_in_order(loads: Sequence[Load], route: Route) -> str | None:
    """Why these loads must run one after another, as far as the replication tells."""
    for load in loads:
        if load.runs_own_code:
            return f"{load.name} has hooks, pre_sql or post_sql"
    written = [load.destination(route) for load in loads]
    staged = [comparable(str(name)) for load in loads if (name := load.target_options.get("table_tmp"))]
    for name, count in collections.Counter(written + [name for name in staged if "{" not in name]).items():
        if count > 1:
            return f"several streams write {name}"
    if route.source.address == route.target.address:
        schemas = {table.schema for load in loads if (table := load.table(route))}
        for load in loads:
            table = None if route.source.is_files else table_of(comparable(load.name))
            if load.settings.get("sql") or not table or (table.schema or route.source.schema) in schemas:
                return f"{load.name} may read what another stream writes"
    return None


def deal(loads: Sequence[Load], processes: int) -> list[list[Load]]:
    """Share the loads out in turn, so that neighbours, which tend to be alike in size, part."""
    return [list(loads[start::processes]) for start in range(min(processes, len(loads)))]
