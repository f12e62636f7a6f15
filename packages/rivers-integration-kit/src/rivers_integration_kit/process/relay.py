"""Lets a worker call a function in the process that started it.

Both ends prove that they hold `multiprocessing`'s key, which a worker inherits, before either reads a pickle.
"""

import contextlib
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

T = TypeVar("T")

_serving, _calling = threading.Lock(), threading.Lock()


def serve() -> None:
    """Answer this process's workers from now on."""
    with _serving:
        _listen(os.getpid())


def call_parent(function: Callable[..., T], *arguments: Any) -> T:
    """Raises `ConnectionError` when this is no worker, or its parent does not `serve`."""
    with _calling:
        connection = _connect(os.getpid())
        try:
            connection.send((function, arguments))
            error, result = connection.recv()
        except BaseException:  # the next call must not get this one's answer
            _connect.cache_clear()
            raise
    if error:
        raise error
    return result  # type: ignore[no-any-return]


@functools.cache
def _listen(pid: int) -> None:
    from multiprocessing import AuthenticationError, current_process
    from multiprocessing.connection import Listener

    listener = Listener(_address(pid), backlog=128, authkey=current_process().authkey)

    def accept() -> None:
        while True:
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                threading.Thread(target=_answer, args=(listener.accept(),), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _answer(connection: "Connection[Any, Any]") -> None:
    with connection, contextlib.suppress(OSError, EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((None, function(*arguments)))
            except Exception as error:
                connection.send((error, None))


@functools.cache
def _connect(_pid: int) -> "Connection[Any, Any]":
    from multiprocessing import current_process, parent_process
    from multiprocessing.connection import Client

    if not (parent := parent_process()):
        raise ConnectionError("This process is no worker.")
    return Client(_address(parent.pid), authkey=current_process().authkey)


def _address(pid: int | None) -> str:
    import hashlib
    from multiprocessing import current_process

    # With the key in it, nobody can take the name first, and two containers that share a network differ.
    name = "rivers-" + hashlib.sha256(b"%d " % (pid or 0) + current_process().authkey).hexdigest()[:24]
    folders = {"linux": "\0", "win32": "\\\\.\\pipe\\"}  # Linux's abstract sockets need no file
    return folders.get(sys.platform, tempfile.gettempdir() + os.sep) + name
