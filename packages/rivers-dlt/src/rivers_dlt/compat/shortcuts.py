"""Spares dlt work that it does for each resource, and that changes nothing."""

import functools
from types import SimpleNamespace
from typing import Any

from dlt.common.normalizers.json import helpers
from dlt.extract.pipe_iterator import PipeIterator
from dlt.load import Load

from rivers_dlt.compat.versions import is_tested


@functools.cache
def install() -> None:
    """Once, and for the whole process, since dlt makes its readers and loaders itself."""
    if is_tested():
        _end_idle_wait(PipeIterator)
        if hasattr(Load, "_compute_outputs"):  # dlt 1.34 hashes it once by itself
            _hash_schema_once(Load)
        _resolve_only_merges(helpers)


def _end_idle_wait(reader_type: Any) -> None:
    """After a reading's last item, dlt waits 10 ms for threads, even when it has started none."""
    plain = reader_type._get_source_item

    def next_item(reader: Any) -> Any:
        item = plain(reader)
        if item is None and not reader._sources and reader._futures_pool.empty:
            reader._futures_pool.poll_interval = 0
        return item

    reader_type._get_source_item = next_item


def _hash_schema_once(loader_type: Any) -> None:
    """For its trace, dlt hashes the whole schema once for each resource."""
    plain = loader_type._compute_outputs

    def outputs(loader: Any, schema: Any, *arguments: Any, **keywords: Any) -> Any:
        hashed = SimpleNamespace(name=schema.name, naming=schema.naming, version_hash=schema.version_hash)
        return plain(loader, hashed, *arguments, **keywords)

    loader_type._compute_outputs = outputs


def _resolve_only_merges(module: Any) -> None:
    """dlt resolves its settings before it finds that a table does not merge, eight times for each."""
    plain = module.resolve_merge_strategy

    def strategy(tables: Any, table: Any, **keywords: Any) -> Any:
        return plain(tables, table, **keywords) if table.get("write_disposition") == "merge" else None

    module.resolve_merge_strategy = strategy
