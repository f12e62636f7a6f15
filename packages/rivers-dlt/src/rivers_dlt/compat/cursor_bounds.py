"""Bounds incremental cursors to a partition's window. With an end value, dlt leaves the stored cursor alone."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import dlt
import pendulum
from dlt.common.configuration.container import Container
from dlt.common.exceptions import ResourceNameNotAvailable
from dlt.common.typing import TTimeInterval
from dlt.extract import DltResource
from dlt.extract.incremental import Incremental, IncrementalResourceWrapper
from dlt.extract.incremental.context import TimeIntervalContext
from dlt.extract.state import get_current_pipe_name

from rivers_dlt.compat import text_times
from rivers_dlt.compat.internals import cursor_of, patched
from rivers_dlt.compat.versions import lapsed
from rivers_dlt.errors import Refused

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:(?P<sep>[T ])\d\d:\d\d:\d\d(?P<fraction>\.\d+)?(?P<zone>Z|[+-]\d\d:?\d\d)?)?")
_FIELDS = ("initial_value", "end_value", "range_start", "range_end", "lag", "allow_external_schedulers")


class Window:
    """A partition's half-open window, as dlt's resources get to know it.

    Attributes:
        askers: The resources that called `dlt.current.interval()`. None stands for code outside a generator.
    """

    def __init__(self, start: datetime, end: datetime) -> None:
        self.askers: set[str | None] = set()
        self._start, self._end = start.replace(tzinfo=UTC), end.replace(tzinfo=UTC)
        self._bound: set[int] = set()

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        """Make it dlt's current interval."""

        def ask() -> TTimeInterval:
            try:
                self.askers.add(get_current_pipe_name())
            except ResourceNameNotAvailable:
                self.askers.add(None)
            return TTimeInterval(self._start, self._end)

        context = TimeIntervalContext()
        with patched(context, "_detect", ask), Container().injectable_context(context):
            if dlt.current.interval() != (self._start, self._end):
                raise lapsed("give resources their partition's window")
            self.askers.clear()
            yield

    @contextlib.contextmanager
    def bounding(self, resource: DltResource, *, keep_own_range: bool) -> Iterator[None]:
        """Bound the resource's cursor, if it has one, for the length of the block.

        Only when dlt binds a cursor has it merged the default, the argument and the configuration. Copies of a
        resource share their cursor, so it is put back afterwards.
        """
        step: Any = resource.incremental
        first = cursor_of(resource)
        before = {field: getattr(first, field) for field in _FIELDS} if first is not None else {}
        bind = step.bind
        bounds: dict[str, Any] = {}

        def bind_to_window(pipe: Any) -> Any:
            if (cursor := cursor_of(resource)) is not None:
                # A transformer binds anew for each item, by then to a cursor that is bounded.
                if bounds or not (keep_own_range and cursor.end_value is not None):
                    bounds.update(bounds or _bounds(cursor, resource.name, self._start, self._end))
                    for field, value in bounds.items():
                        setattr(cursor, field, value)
                    text_times.compare_as_instants(cursor)
                self._bound.add(id(step))
            return bind(pipe)

        with patched(step, "bind", bind_to_window), contextlib.ExitStack() as stack:
            if isinstance(step, IncrementalResourceWrapper):
                stack.enter_context(patched(step, "_incremental", first))
            try:
                yield
            finally:
                self._bound.discard(id(step))
                for field, value in before.items():
                    setattr(first, field, value)
                text_times.compare_as_text(first)

    def bounds(self, resource: DltResource) -> bool:
        """Whether a resource that has begun to give rows has a cursor, which is then proven to be bounded."""
        if (cursor := cursor_of(resource)) is None:
            return False
        if id(resource.incremental) not in self._bound or not text_times.is_in_use(cursor):
            raise lapsed("bound a cursor to its partition")
        return True


def _bounds(cursor: Incremental[Any], resource: str, start: datetime, end: datetime) -> dict[str, Any]:
    try:
        if cursor.last_value_func not in (max, min):
            raise ValueError("it has a last_value_func of its own")
        low, high = (_as_cursor_value(cursor, moment) for moment in (start, end))
    except ValueError as error:
        raise Refused(
            f"The partition's window cannot bound the cursor {cursor.cursor_path}: {error}. Or pass load() a source "
            "whose cursor has the initial_value and end_value of the partition.",
            resource,
        ) from None
    ends = (low, high, "closed", "open") if cursor.last_value_func is max else (high, low, "open", "closed")
    return dict(zip(_FIELDS, (*ends, None, False), strict=True))


def _as_cursor_value(cursor: Incremental[Any], moment: datetime) -> Any:
    """The moment, in the type and the spelling of the cursor's initial value."""
    sample = cursor.initial_value
    kind = cursor.get_incremental_value_type() if sample is None else type(sample)
    if kind is Any or issubclass(kind, datetime):
        return pendulum.instance(moment) if sample is None or sample.tzinfo else pendulum.instance(moment).naive()
    if issubclass(kind, date):
        # A day belongs to the window that holds its midnight.
        return (moment + timedelta(days=1, microseconds=-1)).date()
    if issubclass(kind, str):
        return _as_text(moment, sample or "1970-01-01")
    if issubclass(kind, int | float) and cursor.allow_external_schedulers:
        return kind(moment.timestamp())
    raise ValueError(
        f"a {kind.__name__} need not be a time. If it counts seconds since 1970, set allow_external_schedulers=True"
    )


def _as_text(moment: datetime, sample: str) -> str:
    shape = _ISO.fullmatch(sample)
    if not shape:
        raise ValueError(f"its initial_value {sample!r} is not an ISO 8601 date or time. Give it one")
    if not shape["sep"]:
        if moment.time() != time():
            raise ValueError("the window is not of whole days. Give it an initial_value with a time of day")
        return moment.date().isoformat()
    local = moment.astimezone(datetime.fromisoformat(sample).tzinfo or UTC)
    fraction = re.sub(r"\d", "0", shape["fraction"] or "")
    return f"{local:%Y-%m-%d}{shape['sep']}{local:%H:%M:%S}{fraction}{shape['zone'] or ''}"
