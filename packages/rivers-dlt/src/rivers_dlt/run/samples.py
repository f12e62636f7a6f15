"""Looks at the first rows of a batch, to tell the kit which columns the source has now."""

import contextlib
import functools
import itertools
from collections.abc import Generator
from pathlib import Path
from typing import Any

from dlt import Schema
from dlt.common.json import json
from dlt.common.storages import FileStorage

import rivers_integration_kit as kit
from rivers_dlt.plan.batches import Batch, format_of
from rivers_dlt.plan.reading import Reading
from rivers_dlt.results.columns import Sample, of_source, remember
from rivers_dlt.run.batch_store import BatchStore

_MOST_ROWS = 1000
_ENTRY = "dlt/fields"


class Sampler:
    """rivers' journal remembers the fields of each output."""

    def __init__(self, journal: kit.Journal, reading: Reading, schema: Schema, store: BatchStore) -> None:
        self._journal, self._reading, self._naming, self._store = journal, reading, schema.naming, store
        self._column = functools.cache(schema.naming.normalize_path)

    def columns(self, batch: Batch, resource: str, output: str) -> list[kit.Column] | None:
        """None when the resource gave no row, or has no one table of its own."""
        roots = [root for root, rows in batch.rows[resource].items() if rows]
        if len(batch.rows[resource]) != 1 or not roots or batch.writers(roots[0]) != [resource]:
            return None
        if not (sample := self._sample(batch, resource, roots[0])):
            return None
        before = self._journal.read(output, _ENTRY)
        if (now := remember(before, sample)) != before:
            self._journal.write(output, _ENTRY, now)
        return of_source(batch.tables[roots[0]]["columns"].values(), now["gone"], self._naming.PATH_SEPARATOR)

    def _sample(self, batch: Batch, resource: str, root: str) -> Sample | None:
        files = [file for file in batch.files_of(root) if (self._store.folder_of(batch) / file).exists()]
        if not files or any(format_of(file) not in ("typed-jsonl", "parquet") for file in files):
            return None
        hints: Any = self._reading.resources[resource].columns
        declared = set() if callable(hints) else set(hints or ())
        shapes: set[tuple[str, ...]] = set()
        count = 0
        for file in files:
            read = _arrow_rows if format_of(file) == "parquet" else _rows
            with contextlib.closing(read(self._store.folder_of(batch) / file)) as found:
                rows = list(itertools.islice(found, _MOST_ROWS - count))
            shapes.update(rows)
            count += len(rows)
        fields = [set(map(self._column, shape)) for shape in shapes]
        if not fields:
            return None
        return Sample(count, set.union(*fields), set.intersection(*fields), set(map(self._column, declared)))


def _rows(path: Path) -> Generator[tuple[str, ...], None, None]:
    """The fields of each."""
    with FileStorage.open_zipsafe_ro(str(path), "rb") as lines:
        for line in lines:
            yield from (tuple(row) for row in json.loadb(line) if isinstance(row, dict))


def _arrow_rows(path: Path) -> Generator[tuple[str, ...], None, None]:
    """dlt has added the columns that the source lacks, full of nulls. So only a value shows that a field is there."""
    from dlt.common.libs.pyarrow import pyarrow  # type: ignore[attr-defined]

    with pyarrow.parquet.ParquetFile(path) as file:
        for rows in file.iter_batches(_MOST_ROWS):
            for valid in zip(*(column.is_valid().to_pylist() for column in rows.columns), strict=True):
                yield tuple(itertools.compress(rows.schema.names, valid))
