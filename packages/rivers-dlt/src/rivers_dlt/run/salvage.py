"""Keeps what each family put into a package, so that a neighbour's failure does not make it read its source again.

A queue gives each row once. So when a package is dropped, the sound families' files and state go into the next one.
"""

import contextlib
import copy
import functools
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dlt
from dlt.common.schema.typing import C_DLT_LOAD_ID
from dlt.common.schema.utils import get_nested_tables
from dlt.common.storages import FileStorage, ParsedLoadJobFileName
from dlt.extract import DltSource
from dlt.extract.extract import Extract

from rivers_dlt.compat import internals
from rivers_dlt.plan.cursors import State, put
from rivers_dlt.plan.plan import Batch
from rivers_dlt.run.isolation import Isolation
from rivers_dlt.run.progress import Progress


@dataclass(frozen=True)
class _Share:
    """What one family's extraction left.

    Attributes:
        files: The extracted rows, by root table.
        rows: How many those are, by resource and table.
        states: The state of each resource that it read.
        tables: All tables of the schema at that time.
    """

    files: Mapping[str, Sequence[Path]]
    rows: Mapping[str, Mapping[str, int]]
    states: Mapping[str, State]
    tables: Any


class Salvage:
    """The shares of one step's families, each under the name of its first resource.

    Args:
        pipeline: The pipeline, locked.
        progress: Its collector.
        lineage: Gives the names of a resource and its ancestors.

    Attributes:
        failures: The error of each family that failed in the last extraction.
    """

    def __init__(self, pipeline: dlt.Pipeline, progress: Progress, lineage: Callable[[str], Sequence[str]]) -> None:
        self.failures: dict[str, Exception] = {}
        self._pipeline, self._progress, self._lineage = pipeline, progress, lineage
        self._folder = Path(pipeline.working_dir, "rivers", "shares")
        self._shares: dict[str, _Share] = {}

    def has(self, family: Batch) -> bool:
        return family[0] in self._shares

    def wrote(self, family: Batch, table: str | None) -> bool:
        return self.has(family) and table in self._shares[family[0]].files

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def extracting(self, source: DltSource, families: Sequence[Batch]) -> contextlib.AbstractContextManager[None]:
        """During the block, dlt takes these families from their shares, or else reads them and leaves shares."""
        if all(map(self.has, families)):
            return internals.extracted_by(self._pipeline, source, functools.partial(self._repeat, families))
        if len(families) == 1:
            return contextlib.nullcontext()
        return internals.extracted_by(self._pipeline, source, functools.partial(self._read, families))

    def _repeat(self, families: Sequence[Batch], step: Extract, load_id: str, source: DltSource, **_: int) -> None:
        with step.collector(f"Extract {source.name}"), step.manage_writers(load_id, source):
            jobs = internals.jobs_folder(step, load_id)
            for family in families:
                share = self._shares[family[0]]
                for root, files in share.files.items():
                    for table in get_nested_tables(share.tables, root):
                        source.schema.tables[str(table["name"])] = copy.deepcopy(table)
                    for file in files:
                        FileStorage.link_hard_with_fallback(str(file), str(jobs / file.name))
                for name, rows in share.rows.items():
                    self._progress.counts.update(rows)
                    self._progress.extracted[name].update(rows)
                for name, state in share.states.items():
                    put(dlt.current.source_state(), name, copy.deepcopy(state))

    def _read(self, families: Sequence[Batch], step: Extract, load_id: str, source: DltSource, **limits: int) -> None:
        heads = {each: family[0] for family in families for name in family for each in self._lineage(name)}
        isolation, manage_writers = Isolation(heads, self._writers_of), step.manage_writers
        self.failures = isolation.failures

        @contextlib.contextmanager
        def keeping_shares(*arguments: Any) -> Iterator[Any]:
            state = dlt.current.source_state()
            before = copy.deepcopy(_unowned(state, heads))
            with internals.users_of_source_state(source.name) as users, manage_writers(*arguments) as storage:
                yield storage
            # What belongs to no one resource goes back with the package, so those who keep their place there must
            # read again. That they keep one shows that they can.
            after = _unowned(state, heads)
            is_known = bool(users) and after["resources"] == before["resources"]
            again = () if after == before else users if is_known else heads
            without = {*self.failures, *(heads[name] for name in again if name in heads)}
            self._keep(heads, without, internals.jobs_folder(step, load_id), state, source.schema)
            for error in self.failures.values():
                raise error

        with internals.patched(step, "manage_writers", keeping_shares):
            isolation.extract(step, load_id, source, **limits)

    def _keep(self, heads: Mapping[str, str], without: set[str], jobs: Path, state: State, schema: dlt.Schema) -> None:
        tables: Any = copy.deepcopy(schema.tables)
        rows = self._progress.extracted
        files: dict[str, list[Path]] = {table: [] for counts in rows.values() for table in counts if table in tables}
        self._folder.mkdir(parents=True, exist_ok=True)
        for file in jobs.iterdir():
            FileStorage.link_hard_with_fallback(str(file), str(self._folder / file.name))
            files.setdefault(ParsedLoadJobFileName.parse(file.name).table_name, []).append(self._folder / file.name)
        own: dict[str, dict[str, list[Path]]] = {head: {} for head in heads.values()}
        for table, found in files.items():
            # A table that nobody wrote to has the empty file that replaces it.
            owners = {heads[name] for name in self._writers_of(table) or [tables[table]["resource"]]}
            holds_load_id = C_DLT_LOAD_ID in tables[table]["columns"] and any(f.suffix == ".parquet" for f in found)
            if len(owners) > 1 or holds_load_id:
                without |= owners
            own[min(owners)][table] = found
        for head in own.keys() - without:
            names = [name for name in heads if heads[name] == head]
            states = {name: copy.deepcopy(state.get("resources", {}).get(name, {})) for name in names}
            self._shares[head] = _Share(own[head], {name: dict(rows[name]) for name in names}, states, tables)

    def _writers_of(self, table: str) -> list[str]:
        return [name for name, rows in self._progress.extracted.items() if table in rows]


def _unowned(state: State, resources: Collection[str]) -> State:
    """A source's state without that of these resources."""
    return state | {"resources": {k: v for k, v in state.get("resources", {}).items() if k not in resources}}
