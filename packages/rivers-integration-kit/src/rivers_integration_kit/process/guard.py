"""The guard process: it waits for its parent to die, and then does what the parent left undone. See `orphans`."""

import contextlib
import pickle
import sys
import threading


def main() -> None:
    pending: dict[int, tuple[bool, list[str], bytes]] = {}
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            token, entry = pickle.load(sys.stdin.buffer)
            if entry:
                pending[token] = entry
            else:
                pending.pop(token, None)

    for phase in (False, True):
        threads = []
        for last, path, action in pending.values():
            if last == phase:
                sys.path[:] = path
                # One action that cannot load must not keep the others from running.
                with contextlib.suppress(Exception):
                    threads.append(threading.Thread(target=pickle.loads(action)))
                    threads[-1].start()
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    main()
