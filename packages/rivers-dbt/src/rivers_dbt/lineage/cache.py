"""Remembers what tracing a query gave, by its text and the columns of the tables that it reads."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.lineage.relations import Field, Origin, Origins, Relation, Rest, Traced, Untraceable
from rivers_dbt.run.artifacts import read_artifact

# Raise it with every change to the file's layout or to what tracing gives.
_FORMAT = 1


class Cache:
    """The file holds no SQL. One that is missing, broken or of another version is as good as empty."""

    def __init__(self, file: Path, dialect: str | None) -> None:
        self._file, self._dialect = file, dialect
        self._about = {"format": _FORMAT, "sqlglot": kit.TestedVersions("sqlglot", ()).installed, "dialect": dialect}
        saved = read_artifact(file)
        self._saved: Any = saved.get("queries") if saved.get("about") == self._about else {}
        self._used: dict[str, Any] = {}

    def trace(self, sql: str, tables: Mapping[str, Relation]) -> Traced:
        inputs = json.dumps([sql, [[name, _packed(relation)] for name, relation in tables.items()]])
        key = hashlib.sha256(inputs.encode()).hexdigest()
        with contextlib.suppress(LookupError, TypeError, ValueError):
            return self._use(key, self._saved[key])
        from rivers_dbt.lineage.tracing import trace  # sqlglot is slow to import

        try:
            output, conditions, strangers = trace(sql, self._dialect, tables)
        except Untraceable as error:
            return self._use(key, str(error))
        return self._use(key, [*_packed(output), sorted(conditions), strangers])

    def save(self) -> None:
        """Keeps only what was asked for, so the file does not grow with the project's history."""
        with contextlib.suppress(OSError), kit.replacing(self._file) as draft:  # the disk may be full
            draft.write_text(json.dumps({"about": self._about, "queries": self._used}))

    def _use(self, key: str, entry: Any) -> Traced:
        self._used[key] = entry
        if isinstance(entry, str):
            raise Untraceable(entry)
        fields, rests, conditions, strangers = entry
        output = Relation(
            [Field(name, _origins(origins)) for name, origins in fields],
            [Rest(_origins(origins), is_open, frozenset(a), frozenset(b)) for origins, is_open, a, b in rests],
        )
        return Traced(output, _origins(conditions), strangers)


def _packed(relation: Relation) -> list[Any]:
    fields = [[name, sorted(origins)] for name, origins in relation.fields]
    return [fields, [[sorted(origins), is_open, sorted(a), sorted(b)] for origins, is_open, a, b in relation.rests]]


def _origins(pairs: Iterable[Iterable[str]]) -> Origins:
    return frozenset(Origin(*pair) for pair in pairs)
