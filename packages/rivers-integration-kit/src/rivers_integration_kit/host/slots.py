"""Turns across pods. Each name is one of rivers' concurrency pools, with a single slot."""

import contextlib
import functools
import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator

import rivers as rs
from rivers.exceptions import StorageError

from rivers_integration_kit.host.pods import in_pod
from rivers_integration_kit.host.steps import RIVERS
from rivers_integration_kit.process.iteration import sleep
from rivers_integration_kit.process.orphans import if_orphaned

# A killed pod keeps its slots this long.
LEASE = 60
_RENEW_EVERY, _POLL = 5.0, 0.5
_MOST_IN_A_CLAIM = 50  # at 123 pools, rivers' query is too deep for its database
_PREFIX = "writer of "
_HOOKS = ("_claim_concurrency_slots", "_renew_slot_lease", "_free_concurrency_slots_for_run")


@contextlib.contextmanager
def turn_across_pods(names: Iterable[str], waiting_for: Callable[[str], None], log: logging.Logger) -> Iterator[None]:
    """Wait until no other pod has one of these names, and keep them all for the block. Outside a pod, do nothing."""
    pools = sorted({_PREFIX + name.casefold() for name in names}) if in_pod() else []
    if not pools:
        yield
        return
    if "RIVERS_SURREAL_ENDPOINT" not in os.environ or not all(hasattr(rs.Storage, name) for name in _HOOKS):
        raise RIVERS.lapsed("take turns across pods")
    turn = _Turn(pools)
    with if_orphaned(functools.partial(_free, turn.holder), last=True):
        try:
            while busy := turn.take():
                waiting_for(busy.removeprefix(_PREFIX))
                sleep(_POLL)
            with turn.renewed(log):
                yield
        finally:
            try:
                _free(turn.holder)
            except StorageError as error:  # the block's own result must reach the caller
                log.warning(f"Other pods must wait up to {LEASE} s for this step's tables: {error}")


class _Turn:
    def __init__(self, pools: list[str]) -> None:
        # Not the run's own id: whenever one pod of a run ends, rivers frees all of the run's slots.
        self.holder = f"{os.environ['RIVERS_RUN_ID']}-{uuid.uuid4().hex[:8]}"
        parts = (pools[start : start + _MOST_IN_A_CLAIM] for start in range(0, len(pools), _MOST_IN_A_CLAIM))
        self._claims = {part[0]: part for part in parts}
        self._storage, self._lease = _storage(os.getpid()), f"{LEASE}s"
        self._since = 0.0
        for pool in pools:
            self._storage.set_pool_limit(pool, 1, self._lease)

    def take(self) -> str | None:
        """Take every slot, or take none and return a pool that is busy."""
        self._since = time.monotonic()
        for key, pools in self._claims.items():
            wanted = [(pool, 1) for pool in pools]
            if reason := self._storage._claim_concurrency_slots(wanted, self.holder, key, 0, self._lease).reason:
                _free(self.holder)
                return reason.pool_key
        return None

    @contextlib.contextmanager
    def renewed(self, log: logging.Logger) -> Iterator[None]:
        done = threading.Event()

        def keep() -> None:
            while not done.wait(_RENEW_EVERY):
                with contextlib.suppress(StorageError):  # nobody can take the slots while the storage is down
                    if not self._renew() and not done.is_set():
                        log.error("Stopping: this pod has lost its turn, so another may be writing the same tables.")
                        os.kill(os.getpid(), signal.SIGTERM)
                        return

        threading.Thread(target=keep, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _renew(self) -> bool:
        """Whether the slots are still ours alone. rivers renews a lease that has run out, whoever has come since."""
        began, storage = time.monotonic(), self._storage
        for key, pools in self._claims.items():
            if storage._renew_slot_lease(self.holder, key, self._lease) < len(pools):
                return False
            if time.monotonic() - self._since > LEASE and any(
                len(storage.get_pool_slot_holders(pool)) > 1 for pool in pools
            ):
                return False
        self._since = began
        return True


def _free(holder: str) -> None:
    _storage(os.getpid())._free_concurrency_slots_for_run(holder)


@functools.cache
def _storage(_pid: int) -> rs.Storage:
    """A connection of its own, since workers and the guard have no repository."""
    return rs.Storage.connect(os.environ["RIVERS_SURREAL_ENDPOINT"])
