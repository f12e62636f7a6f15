"""The batches in a pipeline's folder: one folder each, with hard links to the files that dlt extracted."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from dlt import Pipeline
from dlt.common.json import json
from dlt.common.storages import FileStorage

from rivers_dlt.plan.batches import Batch, format_of

_BATCH, _CHANGES = "batch.json", "cursors.json"


class BatchStore:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._folder = Path(pipeline.working_dir, "waiting")

    def folder_of(self, batch: Batch) -> Path:
        return self._folder / batch.id

    def changes_of(self, batch: Batch) -> Path:
        """A file of its own, which a user deletes to load the rows without moving a cursor."""
        return self.folder_of(batch) / _CHANGES

    def all(self) -> list[Batch]:
        """Oldest first. A batch of an extraction that was stopped has no description, and is removed."""
        batches = []
        for folder in sorted(self._folder.glob("*")):
            if not (folder / _BATCH).exists():
                shutil.rmtree(folder)
                continue
            changes = json.typed_loadb((folder / _CHANGES).read_bytes()) if (folder / _CHANGES).exists() else []
            batches.append(Batch.from_stored(json.typed_loadb((folder / _BATCH).read_bytes()) | {"changes": changes}))
        return batches

    def has(self, batch: Batch) -> bool:
        return self.folder_of(batch).exists()

    def take_files(self, batch: Batch, jobs: Path) -> None:
        self._create(batch)
        for file in batch.files:
            FileStorage.link_hard_with_fallback(str(jobs / file), str(self.folder_of(batch) / file))

    def give_files(self, batch: Batch, jobs: Path, load_id: str) -> None:
        """Put what has not arrived into another package."""
        for file in batch.files_to_load:
            if column := self.load_id_column(batch, file):
                _copy_with(self.folder_of(batch) / file, jobs / file, column, load_id)
            else:
                FileStorage.link_hard_with_fallback(str(self.folder_of(batch) / file), str(jobs / file))

    def load_id_column(self, batch: Batch, file: str) -> str | None:
        """The column of a Parquet file that dlt filled with the load id, which it does only when told to."""
        columns = batch.tables[file.partition(".")[0]]["columns"]
        column = next((name for name in columns if name.lower() == "_dlt_load_id"), None)
        if not column or format_of(file) != "parquet":
            return None
        from dlt.common.libs.pyarrow import pyarrow  # type: ignore[attr-defined]

        with pyarrow.parquet.ParquetFile(self.folder_of(batch) / file) as rows:
            first = next(rows.iter_batches(1), None)
        is_own = first is not None and first.to_pylist()[0].get(column) == batch.read_as
        return column if is_own else None

    def checksum(self, batch: Batch, root: str) -> str:
        """The same for two readings that gave a root table the same rows in the same order."""
        sums = sorted(self._checksum(batch, file) for file in batch.files_of(root))
        return hashlib.sha256(" ".join(sums).encode()).hexdigest()[:32]

    def _checksum(self, batch: Batch, file: str) -> str:
        path, crc = self.folder_of(batch) / file, 0
        if format_of(file) in ("model", "reference"):  # the rows are elsewhere
            return batch.id
        if column := self.load_id_column(batch, file):
            from dlt.common.libs.pyarrow import pyarrow  # type: ignore[attr-defined]

            with pyarrow.parquet.ParquetFile(path) as rows:
                for part in rows.iter_batches():
                    crc = zlib.crc32(part.drop_columns([column]).serialize(), crc)
                return f"{crc} {rows.metadata.num_rows}"
        with path.open("rb") as stream:
            if stream.read(2) == b"\x1f\x8b" and format_of(file) == "typed-jsonl":
                stream.seek(-8, os.SEEK_END)  # gzip ends with the content's checksum and size
                return stream.read().hex()
            while part := stream.read(1 << 20):
                crc = zlib.crc32(part, crc)
            return f"{crc} {stream.tell()}"

    def save(self, batch: Batch) -> None:
        folder = self.folder_of(batch)
        if not folder.exists():  # only the destination knew of it
            self._create(batch)
        (folder / "draft").write_bytes(json.typed_dumpb(batch.stored() | {"changes": []}))
        os.replace(folder / "draft", folder / _BATCH)

    def discard(self, batch: Batch) -> None:
        (self.folder_of(batch) / _BATCH).unlink(missing_ok=True)
        shutil.rmtree(self.folder_of(batch), ignore_errors=True)

    def reject(self, batch: Batch) -> Path:
        """Move it to where no run looks."""
        kept = Path(self._pipeline.working_dir, "rejected", batch.id)
        kept.parent.mkdir(exist_ok=True)
        return self.folder_of(batch).rename(kept)

    @contextlib.contextmanager
    def sheltering(self) -> Iterator[None]:
        """dlt empties the pipeline's folder when its dataset does not exist. Keep what waits for other datasets."""
        others = [batch for batch in self.all() if batch.dataset != self._pipeline.dataset_name]
        if not others:
            yield
            return
        with tempfile.TemporaryDirectory(dir=self._pipeline.pipelines_dir) as shelter:
            for batch in others:
                shutil.copytree(self.folder_of(batch), Path(shelter, batch.id), copy_function=_link)
            try:
                yield
            finally:
                for batch in others:
                    if not self.has(batch):
                        self._folder.mkdir(parents=True, exist_ok=True)
                        Path(shelter, batch.id).rename(self.folder_of(batch))

    def _create(self, batch: Batch) -> None:
        self.folder_of(batch).mkdir(parents=True)
        if batch.changes:
            self.changes_of(batch).write_bytes(json.typed_dumpb(batch.changes))


def _link(source: str, target: str) -> None:
    FileStorage.link_hard_with_fallback(source, target)


def _copy_with(source: Path, target: Path, column: str, value: str) -> None:
    from dlt.common.libs.pyarrow import pyarrow  # type: ignore[attr-defined]

    with pyarrow.parquet.ParquetFile(source) as old, pyarrow.parquet.ParquetWriter(target, old.schema_arrow) as new:
        field = old.schema_arrow.field(column)
        for rows in old.iter_batches():
            values = pyarrow.array([value] * len(rows)).cast(field.type)
            new.write_batch(rows.set_column(rows.schema.get_field_index(column), field, values))
