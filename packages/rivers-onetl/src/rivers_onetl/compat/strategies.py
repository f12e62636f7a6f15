"""Gives each transfer a strategy and a store of its own. onETL keeps one stack of each for the whole process."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from etl_entities.hwm import HWM, ColumnIntHWM
from etl_entities.hwm_store import BaseHWMStore, HWMStoreStackManager
from onetl.strategy import BaseStrategy, IncrementalStrategy, SnapshotBatchStrategy, SnapshotStrategy, StrategyManager
from onetl.strategy.hwm_strategy import HWMStrategy

from rivers_onetl.compat.versions import ONETL

_installing = threading.Lock()
_strategy: ContextVar[BaseStrategy | None] = ContextVar("strategy", default=None)
_store: ContextVar[BaseHWMStore | None] = ContextVar("store", default=None)


class _ReadOnlyStore(BaseHWMStore):
    """onETL saves a mark whether or not the data was written, so its saves go nowhere."""

    start: Any = None

    def get_hwm(self, name: str) -> HWM[Any] | None:
        return self.start.model_copy(update={"name": name}) if self.start else None

    def set_hwm(self, hwm: HWM[Any]) -> None:
        pass


def install() -> None:
    with _installing:
        if not _works():
            with contextlib.suppress(AttributeError):
                _patch()
            if not _works():
                raise ONETL.lapsed("read from the stored mark")


def _works() -> bool:
    """Whether onETL takes our strategy, and that strategy takes our mark."""
    probe, start = (ColumnIntHWM(name="probe", source="probe", value=value) for value in (None, 1))
    strategy = IncrementalStrategy(hwm=probe)
    with in_force(strategy, start), contextlib.suppress(AttributeError):
        if StrategyManager.get_current() is strategy and isinstance(HWMStoreStackManager.get_current(), _ReadOnlyStore):
            strategy.fetch_hwm()
    return bool(strategy.current.value == 1)


def _patch() -> None:
    """Outside `in_force`, onETL's stacks work as before."""
    shared_strategy, shared_store = StrategyManager.get_current, HWMStoreStackManager.get_current
    StrategyManager.get_current = staticmethod(lambda: _strategy.get() or shared_strategy())  # type: ignore[method-assign]
    HWMStoreStackManager.get_current = staticmethod(lambda: _store.get() or shared_store())  # type: ignore[method-assign]


@contextlib.contextmanager
def in_force(strategy: BaseStrategy | None, start: HWM[Any] | None) -> Iterator[None]:
    """Make onETL use this strategy, from this mark, in this thread. None is a snapshot."""
    tokens = _strategy.set(strategy or SnapshotStrategy()), _store.set(_ReadOnlyStore(start=start))
    try:
        yield
    finally:
        _strategy.reset(tokens[0])
        _store.reset(tokens[1])


def is_incremental(strategy: BaseStrategy) -> bool:
    return isinstance(strategy, HWMStrategy) and not isinstance(strategy, SnapshotBatchStrategy)


def fresh(strategy: BaseStrategy | None, source: Any) -> tuple[Any, Any]:
    """Copies of a strategy and its reader or file operation. onETL changes both in place, so a retry would skip."""
    strategy = strategy or SnapshotStrategy()
    if not isinstance(strategy, BaseStrategy):
        raise TypeError(f"strategy= takes one of onETL's strategies, such as IncrementalStrategy(), not {strategy!r}.")
    hwm, kind = getattr(source, "hwm", None), type(source).__name__
    if not isinstance(strategy, HWMStrategy):
        if hwm:
            raise ValueError(f"This {kind} has an hwm, so it needs strategy=, such as strategy=IncrementalStrategy().")
        return strategy, source
    if not hwm:
        raise ValueError(
            f"{type(strategy).__name__} needs a DBReader or a FileDownloader with hwm=. This {kind} has none."
        )
    return strategy.model_copy(update={"hwm": None}), source.model_copy(update={"hwm": hwm.model_copy()})
