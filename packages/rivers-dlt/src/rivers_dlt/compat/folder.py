"""Makes dlt's working folder safe from a kill.

dlt changes it in many steps, and cannot go on from some of the places between them. Nor can it from halfway through its
own abort. So the state and the schemas are saved in one file before dlt runs, and put back from that. Each function
here can be killed at any moment, and called again.
"""

import contextlib
import functools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from dlt import Pipeline
from dlt.common.storages import LoadStorage, NormalizeStorage, PackageStorage

from rivers_dlt.compat import folder_locks, internals
from rivers_dlt.compat.versions import lapsed
from rivers_dlt.errors import Refused

_VERSION = 1


class Folder:
    """Of a pipeline whose lock the caller holds."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._root = pipeline, Path(pipeline.working_dir)
        self._checkpoint, self._schemas = self._root / "checkpoint.json", self._root / "schemas"
        self._extracted = self._root / "normalize" / NormalizeStorage.EXTRACTED_FOLDER
        self._new = self._root / "load" / LoadStorage.NEW_PACKAGES_FOLDER
        self._normalized = self._root / "load" / LoadStorage.NORMALIZED_FOLDER
        self._loaded = self._root / "load" / LoadStorage.LOADED_FOLDER
        self._trash = self._root.with_name(f".{self._root.name}.trash")

    def mend(self) -> None:
        """Finish the moves that dlt was making, so that each package is whole and in one place."""
        shutil.rmtree(self._trash, ignore_errors=True)
        for folder in (self._schemas, self._new, self._normalized, self._loaded):
            folder.mkdir(parents=True, exist_ok=True)
        for draft in [file for file in self._schemas.iterdir() if not file.suffix]:
            draft.unlink()  # dlt would take it for a schema
        for package in list(self._extracted.glob("*/")):
            parts = (PackageStorage.SCHEMA_FILE_NAME, PackageStorage.NEW_JOBS_FOLDER)
            if (self._normalized / package.name).exists() or not all((package / part).exists() for part in parts):
                self._remove(package)
        for package in list(self._normalized.glob("*/")):
            if _ending(package):
                package.rename(self._loaded / package.name)

    def checkpoint(self) -> None:
        """Before dlt runs, with no package pending."""
        files = {str(file.relative_to(self._root)): file.read_text("utf-8") for file in self._files()}
        last = max((package.name for package in self._loaded.glob("*/")), default="")
        self._write(self._checkpoint, json.dumps({"version": _VERSION, "last_load": last, "files": files}))

    def commit(self) -> None:
        """dlt has finished."""
        self._checkpoint.unlink(missing_ok=True)

    def roll_back(self) -> None:
        """Drop the pending packages, and put the cursors and the schemas back. A load that has ended stays."""
        pending = sorted([*self._extracted.glob("*/"), *self._normalized.glob("*/")], key=lambda package: package.name)
        if self._checkpoint.exists():
            saved = json.loads(self._checkpoint.read_text("utf-8"))
            if saved["version"] > _VERSION:
                raise Refused("An unfinished load was left by a newer rivers-dlt. Upgrade it.")
            since = [package for package in self._loaded.glob("*/") if package.name > saved["last_load"]]
            if pending or "loaded" not in map(_ending, since):
                self._restore({self._root / name: text for name, text in saved["files"].items()})
            drafts = {*self._extracted.parent.glob("*/"), *self._new.glob("*/")} - {self._extracted}
            for package in [*drafts, *reversed(pending)]:  # the oldest is the one that its batches surely name
                self._remove(package)
            self.commit()
        elif pending:  # another program has deleted the checkpoint
            self._pipeline.abort_packages()
        internals.reread_folder(self._pipeline)
        if self._pipeline.has_pending_data:
            raise lapsed("drop a package")

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """While dlt takes the state from the destination. If it finds no dataset, it deletes this folder."""
        is_idle = not self._pipeline.has_pending_data
        if is_idle:
            self.checkpoint()
        with contextlib.ExitStack() as until_made_again:
            lock = functools.cache(lambda: until_made_again.enter_context(folder_locks.making(str(self._root))))

            def wipe() -> None:
                lock()
                self._remove(self._root)

            with internals.patched(self._pipeline, "_wipe_working_folder", wipe):
                yield
        if is_idle:
            self.commit()

    def _files(self) -> list[Path]:
        return [*self._root.glob(Pipeline.STATE_FILE), *self._schemas.glob("*")]

    def _restore(self, files: dict[Path, str]) -> None:
        for file in set(self._files()) - files.keys():
            file.unlink()
        for file, text in files.items():
            if not file.exists() or file.read_text("utf-8") != text:
                self._write(file, text)

    def _write(self, file: Path, text: str) -> None:
        (draft := self._root / "draft").write_text(text, "utf-8")
        draft.replace(file)

    def _remove(self, folder: Path) -> None:
        """All at once."""
        if folder.exists():
            shutil.rmtree(folder.rename(self._trash))


def _ending(package: Path) -> str | None:
    """`loaded` or `aborted`, once dlt is done with it."""
    marker = package / PackageStorage.PACKAGE_COMPLETED_FILE_NAME
    return marker.read_text() if marker.exists() else None
