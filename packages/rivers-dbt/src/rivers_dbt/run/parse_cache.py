"""Keeps dbt's partial parse for each combination of vars, profile and target, since a change of those voids it."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.compat.any_connection import MARKER
from rivers_dbt.definition.profile import ProfileTarget
from rivers_dbt.definition.project_files import package_dirs
from rivers_dbt.plan.args import Args
from rivers_dbt.run.stamp import read_stamp

_FOLDER = "rivers-parses"
_FORMAT = 1
_KEPT = 8
# In MessagePack, this key and then the length of a string. msgpack itself is not installed for `executable=`.
_ROOT_PATH = re.compile(rb"\xa9root_path(?:([\xa0-\xbf])|\xd9(.)|\xda(..))", re.DOTALL)

# dbt notices another target by `--target` or by its connection, but not by a name that the profile picks. Once
# that name has changed, nothing tells which one the project's own parse was made for.
_picked_targets: dict[Path, set[str]] = {}


class ParseCache:
    """The partial parse of one command. dbt checks it as it would its own.

    Args:
        saved: The project's own, which is never written. Replacing it voids all that were kept beside it.
        used: Where dbt looks for it, and where it writes a new one.
    """

    def __init__(self, saved: Path, used: Path, args: Args, target: ProfileTarget, masker: kit.Masker) -> None:
        self._saved, self._used, self._project_dir = saved, used, target.project_dir
        self._target = target
        self._lent: int | None = None
        given = [args.value("--vars"), args.value("--profile"), args.value("--target", "-t")]
        public = {key: str(value) for key, value in target.settings.items() if not _is_secret(value, masker)}
        self._origin = kit.code_version(_FORMAT, _written(saved))
        self._name = f"{self._origin}-{kit.code_version(str(saved), given, target.name, public)}.msgpack"
        if not args.value("--target", "-t"):
            _picked_targets.setdefault(saved, set()).add(target.name)
        # A parse holds what the vars were rendered into.
        self._is_shared = os.access(saved.parent, os.W_OK) and not _is_secret(given, masker)

    def lend(self) -> None:
        self._used.with_name(MARKER).unlink(missing_ok=True)
        if _same_folder(self._saved.parent, self._used.parent):
            if _has_seeds_elsewhere(self._used, self._project_dir):
                self._used.unlink()
            return
        kept = self._folder() / self._name
        for source in (kept,) if len(_picked_targets.get(self._saved, ())) > 1 else (kept, self._saved):
            if source == self._saved and _has_seeds_elsewhere(source, self._project_dir):
                continue
            with contextlib.suppress(OSError):
                shutil.copyfile(source, self._used)
                stat = source.stat()
                os.utime(self._used, ns=(stat.st_atime_ns, stat.st_mtime_ns))
                if source == self._saved and read_stamp(source.parent).suits_any_connection(self._used, self._target):
                    self._used.with_name(MARKER).touch()
                break
        self._lent = _written(self._used)

    def keep(self) -> None:
        """Keep the parse, if dbt wrote a new one."""
        self._used.with_name(MARKER).unlink(missing_ok=True)
        if _same_folder(self._saved.parent, self._used.parent) or _written(self._used) == self._lent:
            return
        folder = self._folder()
        with contextlib.suppress(OSError):
            with kit.replacing(folder / self._name) as draft:
                shutil.copyfile(self._used, draft)
                draft.chmod(0o600)
            for age, file in enumerate(sorted(folder.glob("*.msgpack"), key=os.path.getmtime, reverse=True)):
                if age >= _KEPT or (self._is_shared and not file.name.startswith(self._origin)):
                    file.unlink()

    def _folder(self) -> Path:
        return (self._saved.parent if self._is_shared else kit.process_dir()) / _FOLDER


def _has_seeds_elsewhere(parse: Path, project_dir: Path) -> bool:
    """A parse holds the folder of each seed's project, so a copy of the project would load the original's seeds."""
    try:
        content = parse.read_bytes()
    except OSError:
        return False
    roots = set()
    for found in _ROOT_PATH.finditer(content):
        length = found[1][0] & 0x1F if found[1] else int.from_bytes(found[2] or found[3])
        roots.add(content[found.end() : found.end() + length])
    folders = (project_dir, *package_dirs(project_dir).values()) if roots else ()
    return not {os.path.realpath(os.fsdecode(root.replace(b"\0", b""))) for root in roots} <= set(
        map(os.path.realpath, folders)
    )


def _is_secret(value: object, masker: kit.Masker) -> bool:
    texts = [str(each) for each in (value if isinstance(value, list) else [value])]
    return any(masker.mask(text) != text for text in texts)


def _same_folder(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _written(file: Path) -> int | None:
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return None
