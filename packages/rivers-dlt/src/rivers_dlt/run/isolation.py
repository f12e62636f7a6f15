"""Lets one extraction run to its end when a family of resources fails. dlt would stop, and drop what the others read.

dlt's loop has no hook for this. It runs here as it is, but finds subclasses under the names of its reader and writers.
"""

import inspect
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlt.common.configuration import with_config
from dlt.extract import DltSource
from dlt.extract.extract import Extract
from dlt.extract.pipe_iterator import PipeIterator

from rivers_dlt.errors import is_interrupt

_WRITERS = ("ObjectExtractor", "ArrowExtractor", "ModelExtractor")
_start: Any = inspect.unwrap(PipeIterator.from_pipes)  # without resolving dlt's configuration again for each family


class Isolation:
    """One extraction of several families.

    Args:
        families: For each resource that is read, the name of its family.
        writers_of: Gives the resources that have written to a table.

    Attributes:
        failures: The first error of each family that failed.
    """

    def __init__(self, families: Mapping[str, str], writers_of: Callable[[str], Sequence[str]]) -> None:
        self.failures: dict[str, Exception] = {}
        self._families, self._writers_of = families, writers_of

    def extract(self, step: Extract, load_id: str, source: DltSource, **limits: int) -> None:
        loop = Extract._extract_single_source
        names = loop.__globals__ | {name: self._writer(loop.__globals__[name]) for name in _WRITERS}
        names["PipeIterator"] = self._reader(step, f"{load_id}.{source.schema.name}.")
        types.FunctionType(loop.__code__, names)(step, load_id, source, **limits)

    def _blame(self, error: Exception, *resources: str | None) -> None:
        """Raises an error that belongs to no family."""
        families = [self._families[name] for name in resources if name and name in self._families]
        if not families or is_interrupt(error):
            raise error
        for family in families:
            self.failures.setdefault(family, error)

    def _has_failed(self, pipe: Any) -> bool:
        return self._families.get(pipe.name) in self.failures

    def _reader(self, step: Extract, prefix: str) -> type[PipeIterator]:
        outer = self

        class Reader(PipeIterator):
            @classmethod
            @with_config(spec=PipeIterator.PipeIteratorConfiguration)
            def from_pipes(  # type: ignore[override]
                cls, pipes: Sequence[Any], *, max_parallel_items: int, workers: int, copy_on_fork: bool = False
            ) -> Any:
                limits: dict[str, Any] = {"max_parallel_items": max_parallel_items, "workers": workers}
                reader: Any = super().from_pipes([], **limits)
                reader.stopped, reader.failed = [], 0
                own: dict[str, list[Any]] = {}
                for pipe in pipes:
                    own.setdefault(outer._families[pipe.name], []).append(pipe)
                for family in reversed(own.values()):
                    try:  # this calls each resource's function, which fails if its configuration is missing
                        reader._sources += _start(PipeIterator, family, copy_on_fork=copy_on_fork, **limits)._sources
                    except Exception as error:
                        outer._blame(error, family[0].name)
                heads = {name: place for place, name in enumerate(dict.fromkeys(map(_head, reversed(pipes))))}
                reader._sources.sort(key=lambda source: heads[source.pipe.name])  # dlt's order, across families too
                reader._initial_sources_count = len(reader._sources)
                return reader

            def __next__(self: Any) -> Any:
                while True:
                    if self.failed < len(outer.failures):
                        self.failed = len(outer.failures)
                        self.stopped += [each for each in self._sources if outer._has_failed(each.pipe)]
                        self._sources = [each for each in self._sources if not outer._has_failed(each.pipe)]
                    try:
                        item = super().__next__()
                    except StopIteration:
                        outer._flush(step, prefix)
                        raise
                    except Exception as error:
                        outer._blame(error, _running_pipe(self, error))
                        self.failed = 0  # a thread of a family that failed earlier may have added a generator
                    else:
                        if not outer._has_failed(item.pipe):
                            return item

            def close(self: Any) -> None:
                self._sources += self.stopped  # only now, since a generator cannot be closed while a thread runs it
                super().close()

        return Reader

    def _writer(self, base: Any) -> type:
        outer = self

        class Writer(base):  # type: ignore[misc]
            def write_items(self, resource: Any, *arguments: Any) -> None:
                try:
                    super().write_items(resource, *arguments)
                except Exception as error:
                    outer._blame(error, resource.name)

            def _write_item(self, table: str, *arguments: Any) -> None:
                try:
                    super()._write_item(table, *arguments)
                except Exception as error:
                    outer._blame(error, arguments[0], *outer._writers_of(table))  # the table's buffer is gone

        return Writer

    def _flush(self, step: Extract, prefix: str) -> None:
        """The last rows of a table are serialized only now."""
        for storage in step.extract_storage.item_storages.values():
            for name, file in storage.buffered_writers.items():
                try:
                    file.close()
                except Exception as error:
                    file.close(skip_flush=True)
                    self._blame(error, *self._writers_of(name.removeprefix(prefix)))


def _head(pipe: Any) -> str:
    return _head(pipe.parent) if pipe.parent else str(pipe.name)


def _running_pipe(reader: Any, error: Exception) -> str | None:
    """What this reader was running. The error may name another resource, which that one was iterating by itself."""
    name = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        known = frame.f_locals
        if known.get("self") is reader or known.get("self") is reader._futures_pool:
            pipe = known.get("pipe", getattr(known.get("pipe_item"), "pipe", None))
            name = getattr(pipe, "name", name)
    return name
