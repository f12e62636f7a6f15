"""Files that are replaced whole, and temporary directories that no crash leaves behind."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rivers_integration_kit.process.orphans import if_orphaned

_MEMORY = "/dev/shm"
_ROOM = 2 << 30  # a container's default is 64 MB


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write. It takes the place of `path` when the block ends well, so a reader never sees a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        draft.replace(path)


@contextlib.contextmanager
def private_dir(*, in_memory: bool = False) -> Iterator[Path]:
    """A temporary directory that only this user can read. It is removed even if the process is killed.

    Args:
        in_memory: For many small files. It is then in `/dev/shm`, if that has 2 GB free and `TMPDIR` is not set.
    """
    parent = _MEMORY if in_memory and _can_use_memory() else None
    with (
        tempfile.TemporaryDirectory(prefix="rivers-", dir=parent, ignore_cleanup_errors=True) as path,
        if_orphaned(functools.partial(shutil.rmtree, path, ignore_errors=True), last=True),
    ):
        yield Path(path)


def _can_use_memory() -> bool:
    return not os.environ.get("TMPDIR") and os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free >= _ROOM


@functools.cache
def process_dir() -> Path:
    """One `private_dir` that lasts as long as this process."""
    # Not `private_dir` itself, whose finalizer would also run when a fork of this process exits.
    owner, path = os.getpid(), tempfile.mkdtemp(prefix="rivers-")
    remove = functools.partial(shutil.rmtree, path, ignore_errors=True)
    until_exit = contextlib.ExitStack()
    until_exit.enter_context(if_orphaned(remove, last=True))
    until_exit.callback(remove)
    atexit.register(lambda: until_exit.close() if os.getpid() == owner else None)  # a fork inherits this handler
    return Path(path)
