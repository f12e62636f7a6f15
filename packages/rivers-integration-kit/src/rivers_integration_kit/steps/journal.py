"""What a step may learn about earlier runs, and leave for later ones. It lives in rivers' own storage.

Each entry is overwritten in place, so the journal grows with the assets and not with the runs.
"""

import json
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError

T = TypeVar("T")

FORMAT = 1
_THREADS, _FEW = 4, 16


class Journal:
    """A plugin's own notes on its outputs. Use it for history, and keep what makes rows right with the rows.

    Args:
        context: The step's context. Outside a run, nothing is kept.
    """

    def __init__(self, context: host.Context | None) -> None:
        self._context = context if context and context.run_id else None

    def read(self, output: str, name: str) -> Any:
        """The note's last value, or None. Begin `name` with your tool's, as in `"sling/columns"`."""
        return host.on_run(self._context, read, "note", output, name) if self._context else None

    def write(self, output: str, name: str, value: Any) -> None:
        """Replace the note with a value that JSON can hold. Of two runs that write at once, the last wins."""
        if self._context:
            host.on_run(self._context, write, value, "note", output, name)


def read(run: host.Run, *key: str | None) -> Any:
    if not (stored := run.storage.kv_get(_key(run, key))):
        return None
    entry = json.loads(stored)
    if entry["format"] != FORMAT:
        raise ToolError(
            f"A later release wrote the journal, in format {entry['format']}. Upgrade rivers-integration-kit."
        )
    return entry["value"]


def write(run: host.Run, value: Any, *key: str | None) -> None:
    run.store(run.storage.kv_set, _key(run, key), json.dumps({"format": FORMAT, "value": value}).encode())


def for_each(outputs: Collection[str], function: Callable[[str], T]) -> dict[str, T]:
    """Call it for several outputs at once. The storage takes one key in each query, and may be across a network."""
    if len(outputs) <= _FEW:
        return {output: function(output) for output in outputs}
    shares = [list(outputs)[start::_THREADS] for start in range(_THREADS)]
    with ThreadPoolExecutor(_THREADS) as pool:
        found = dict(pair for part in pool.map(lambda some: [(o, function(o)) for o in some], shares) for pair in part)
    return {output: found[output] for output in outputs}


def _key(run: host.Run, key: tuple[str | None, ...]) -> str:
    return f"rivers-integrations:{json.dumps([run.location, *key])}"
