"""Deletes the SQL files of finished nodes from a target path that nobody keeps.

The step deletes the whole directory at the end. But by then the system has written a long build's files to disk, and
each takes several times as long.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

FILES_AT_ONCE = 200  # one at a time costs four times as much


class Sweeper:
    def __init__(self, target_path: Path) -> None:
        self._inside = f"{target_path}{os.sep}"
        self._files: list[str] = []

    def add(self, node: Any) -> None:
        self._files += filter(None, (getattr(node, name, None) for name in ("compiled_path", "build_path")))
        if len(self._files) >= FILES_AT_ONCE:
            files, self._files = self._files, []
            for file in map(os.path.normpath, files):
                if file.startswith(self._inside):  # a model's own path can lead out of it
                    with contextlib.suppress(OSError):
                        os.unlink(file)
