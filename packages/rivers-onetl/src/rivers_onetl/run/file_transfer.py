"""Runs a download, an upload or a move. onETL returns their failures without raising."""

import contextlib
import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from etl_entities.hwm import FileListHWM
from onetl.file import FileDownloader, FileMover, FileUploader
from onetl.strategy import BaseStrategy
from onetl.strategy.batch_hwm_strategy import BatchHWMStrategy

import rivers_integration_kit as kit
from rivers_onetl.compat import strategies
from rivers_onetl.compat.internals import may_have_begun
from rivers_onetl.definition.tables import folder_address, is_within
from rivers_onetl.errors import OnetlError, reason_of
from rivers_onetl.results import metadata
from rivers_onetl.results.metadata import MOST_NAMED
from rivers_onetl.results.verdicts import Progress
from rivers_onetl.run.run import Run
from rivers_onetl.state.marks import Owner

Operation = FileDownloader | FileUploader | FileMover


class FileTransfer:
    def __init__(self, run: Run, operation: Operation, strategy: BaseStrategy | None, files: list[Any] | None) -> None:
        if not isinstance(operation, Operation):
            raise TypeError(
                "transfer_files() takes a FileDownloader, a FileUploader or a FileMover, not "
                f"{type(operation).__name__}. Readers and writers go to transfer()."
            )
        self._run, self._files = run, files
        self._strategy, self._operation = strategies.fresh(strategy, operation)
        self._hwm = getattr(self._operation, "hwm", None)
        folder = operation.local_path if isinstance(operation, FileDownloader) else operation.target_path
        server = None if isinstance(operation, FileDownloader) else operation.connection
        self._folder, self._target = str(folder), folder_address(server, folder)
        self._replaces_all = operation.options.if_exists == "replace_entire_directory"
        if objection := self._objection():
            raise ValueError(f"Nothing was written to {self._target}: {objection}")

    def run(self) -> kit.Result:
        self._run.is_repeatable = True  # a file has one name, so it cannot arrive twice
        return self._run.run(self._target, self._target, [self._operation], self._work)

    def _objection(self) -> str | None:
        if isinstance(self._operation, FileMover) and self._deletes_its_source():
            mode = self._operation.options.if_exists.value
            return f"it is also the source or holds it, and if_exists={mode!r} would delete the files."
        keys = [partition.key for partition in kit.partitions_of(self._run.context)]
        if self._replaces_all and not all(kit.names_partition(key, self._folder) for key in keys):
            return (
                "this run is of one partition, and if_exists='replace_entire_directory' would delete the others. "
                "Put the partition's key into the folder's name."
            )
        if not self._hwm:
            return None
        if isinstance(self._strategy, BatchHWMStrategy):
            return f"files do not come in batches. Use IncrementalStrategy, not {type(self._strategy).__name__}."
        if self._replaces_all:
            return "only new files are fetched, and if_exists='replace_entire_directory' would delete the earlier ones."
        if not isinstance(self._hwm, FileListHWM) and (self._operation.limits or self._files is not None):
            return (
                f"a {type(self._hwm).__name__} would pass older files that limits= or files= left out. Use FileListHWM."
            )
        return None

    def _deletes_its_source(self) -> bool:
        mover = self._operation
        folders = [mover.source_path] if mover.source_path else [PurePosixPath(f).parent for f in self._files or []]
        sources = {folder_address(mover.connection, folder) for folder in folders}
        if self._replaces_all:
            return any(is_within(source, self._target) for source in sources)
        return self._target in sources and mover.options.if_exists == "replace_file"

    def _work(self, ledger: kit.Ledger) -> kit.Result:
        run = self._run
        owner = Owner(run.output, self._target, source=self._operation.connection.instance_url)
        with run.holding(run.mark_name(self._hwm), self._hwm, owner) as start, self._staged() as operation:
            # With no files, onETL does not replace the folder, which then stays as fresh as it was.
            if not self._replaces_all or (operation.view_files() if self._files is None else self._files):
                run.writing(ledger, self._target)
            try:
                with strategies.in_force(self._strategy, start):
                    result = operation.run(self._files)
            except Exception:
                # The files that did arrive are kept, or a folder that outlasts `timeout` would never be finished.
                if run.mark and isinstance(self._hwm, FileListHWM) and isinstance(start, FileListHWM | None):
                    run.mark.advance(self._strategy.hwm, owner)
                run.limit.check()  # onETL can turn a timeout into an UnboundLocalError
                raise
            finally:
                run.progress = Progress(changed=(begun := may_have_begun(operation)), bad_data=begun)
            arrived = self._arrived_earlier(result, operation.temp_path) if run.mark else set()
            failures = {file: reason_of(file.exception) for file in result.failed if file not in arrived}
            failures |= dict.fromkeys(result.missing, "it does not exist")
            failures |= dict.fromkeys(self._half_uploaded(result), "the server has only its first part. Delete that")
            # A time cannot say "all but these", so it waits until every file is there.
            if run.mark and self._strategy.hwm and (isinstance(self._hwm, FileListHWM) or not failures):
                run.mark.advance(self._strategy.hwm.update(arrived), owner)
        if failures:
            lines = [f"{os.fspath(file)}: {why}" for file, why in failures.items()]
            for line in lines[MOST_NAMED:]:
                ledger.log.error(line)
            more = [f"The step's log names the other {len(lines) - MOST_NAMED}."] if lines[MOST_NAMED:] else []
            title = f"{len(lines)} of {result.total_count} files failed:"
            raise OnetlError("\n".join([title, *lines[:MOST_NAMED], *more]))
        if self._replaces_all and not result.total_count and self._holds_files():
            why = "the source has no files, and onETL then keeps the old ones in spite of 'replace_entire_directory'"
            return run.not_written(ledger, f"Nothing was written to {self._target}: {why}")
        skipped = sorted(map(os.fspath, arrived | set(result.skipped)))
        run.progress = Progress(changed=bool(result.successful_count or arrived))
        return run.written(ledger, self._target, metadata.of_files(result, skipped))

    def _half_uploaded(self, result: Any) -> Iterator[Path]:
        """Files that `ignore` has skipped for what a broken upload left of them."""
        upload = self._operation
        for file in result.skipped if isinstance(upload, FileUploader) else ():
            self._run.limit.check()
            inside = upload.local_path and file.is_relative_to(upload.local_path)
            remote = upload.target_path / (file.relative_to(upload.local_path).as_posix() if inside else file.name)
            if upload.connection.get_stat(remote).st_size < file.stat().st_size:
                with tempfile.TemporaryDirectory() as folder:
                    if _begins_with(file, upload.connection.download_file(remote, Path(folder, "part"))):
                        yield file

    def _holds_files(self) -> bool:
        if isinstance(self._operation, FileDownloader):
            return bool(os.listdir(self._target))
        return bool(self._operation.connection.list_dir(self._operation.target_path))

    @contextlib.contextmanager
    def _staged(self) -> Iterator[Any]:
        """The operation as it runs. A download gets its name only when it is whole, or the next run would keep half."""
        changes: dict[str, Any] = {}
        if self._run.timeout:
            changes["connection"] = _Timed(self._operation.connection, self._run)
        if not isinstance(self._operation, FileDownloader) or self._operation.temp_path:
            yield self._operation.model_copy(update=changes)
            return
        # Inside the target, so that the last move is a rename. Spark does not read names that start with a dot.
        staging = self._operation.local_path / f".rivers-partial-{kit.code_version(self._run.output)}"
        try:
            yield self._operation.model_copy(update=changes | {"temp_path": staging})
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _arrived_earlier(self, result: Any, staging: Path) -> set[Any]:
        """Files that a run fetched before it broke off. They are in the way now, but the same in every byte."""
        operation, arrived = self._operation, set()
        in_the_way = [file for file in result.failed if isinstance(file.exception, FileExistsError)]
        for file in (*in_the_way, *result.skipped):
            self._run.limit.check()
            local = operation.local_path / file.relative_to(operation.source_path)
            if local.is_file() and local.stat().st_size == file.stat().st_size:
                copy = operation.connection.download_file(file, staging / f"compared-{os.getpid()}")
                filecmp.clear_cache()
                if filecmp.cmp(copy, local, shallow=False):
                    arrived.add(file)
                    if operation.options.delete_source and file in result.failed:
                        operation.connection.remove_file(file)
                copy.unlink()
        return arrived


def _begins_with(whole: Path, part: Path) -> bool:
    with open(whole, "rb") as longer, open(part, "rb") as shorter:
        return all(block == longer.read(len(block)) for block in iter(lambda: shorter.read(1 << 20), b""))


class _Timed:
    """A connection that refuses further work after the step's deadline."""

    def __init__(self, connection: Any, run: Run) -> None:
        self._connection, self._run = connection, run

    def __getattr__(self, name: str) -> Any:
        self._run.limit.check()
        return getattr(self._connection, name)
