"""Lets the server repeat work that every child would do alike, such as compiling a macro, so that later ones need not.

A child sends the call of a function that only fills a cache, with a result that depends on nothing but its arguments.
The server does not wait for such calls, and a lost one is sent again by the next child.
"""

import contextlib
import pickle
import socket
import sys
from collections.abc import Callable

_LARGEST = 1 << 17

_server: socket.socket | None = None
_modules: frozenset[str] = frozenset()


def send_to(server: socket.socket) -> None:
    """Called in a new child."""
    global _server, _modules
    _server, _modules = server, frozenset(sys.modules)


def repeat_in_server(function: Callable[..., object], subject: object, *arguments: object) -> None:
    """Have the server make this call too, unless it would have to import the subject."""
    if _server and (not isinstance(subject, type) or subject.__module__ in _modules):
        with contextlib.suppress(OSError, AttributeError, pickle.PicklingError):
            _server.send(pickle.dumps((function, subject, *arguments)), socket.MSG_DONTWAIT)


def repeat_call(children: socket.socket) -> None:
    """Called in the server when a call has come."""
    with contextlib.suppress(Exception):
        function, *arguments = pickle.loads(children.recv(_LARGEST))
        function(*arguments)
