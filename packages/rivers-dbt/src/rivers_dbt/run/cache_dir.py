"""Where to keep what belongs in a project's target directory, when that cannot be written."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

import rivers_integration_kit as kit


def is_writable(folder: Path) -> bool:
    return os.access(next(each for each in (folder, *folder.parents) if each.exists()), os.W_OK)


def cache_dir(target_dir: Path) -> Path:
    """The target directory itself, or else a stand-in that all of this user's processes share."""
    return target_dir if is_writable(target_dir) else _users_dir() / kit.code_version(os.path.realpath(target_dir))


def _users_dir() -> Path:
    with contextlib.suppress(OSError, AttributeError):  # Windows has no user ids
        folder = Path(tempfile.gettempdir(), f"rivers-dbt-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        # Anyone can take a name there, and would then decide what the assets are.
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder
    return kit.process_dir()
