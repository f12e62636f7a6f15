"""The guard process: it waits for its parent to die, and then does what the parent left undone. See `orphans`."""

import contextlib
import os
import pickle
import runpy
import sys
import threading


def main() -> None:
    pending: dict[int, tuple[bool, list[str], bytes | tuple[int, float]]] = {}
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            token, entry = pickle.load(sys.stdin.buffer)
            if entry:
                pending[token] = entry
            else:
                pending.pop(token, None)

    stop_tree = runpy.run_path(os.path.join(os.path.dirname(__file__), "stopping.py"))["stop_tree"]

    def act(action: bytes | tuple[int, float]) -> None:
        if isinstance(action, bytes):
            pickle.loads(action)()
        else:
            stop_tree(*action)

    sys.path[:] = dict.fromkeys([entry for _, path, _ in pending.values() for entry in path] + sys.path)
    for phase in (False, True):
        # A thread for each, so that one that is slow or cannot load keeps no other from running.
        threads = [threading.Thread(target=act, args=(todo,)) for last, _, todo in pending.values() if last == phase]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    main()
