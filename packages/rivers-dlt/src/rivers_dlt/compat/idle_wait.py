"""Spares dlt the wait for threads that it makes after a reading's last item, even when it has started none.

That is 10 ms, and each family of resources is a reading of its own.
"""

import functools
from typing import Any

from dlt.extract.pipe_iterator import PipeIterator

from rivers_dlt.compat.versions import is_tested


@functools.cache
def install() -> None:
    """Once, and for the whole process, since dlt makes its readers itself."""
    if not is_tested():
        return
    plain = PipeIterator._get_source_item

    def next_item(reader: Any) -> Any:
        item = plain(reader)
        if item is None and not reader._sources and reader._futures_pool.empty:
            reader._futures_pool.poll_interval = 0
        return item

    PipeIterator._get_source_item = next_item  # type: ignore[method-assign, assignment]
