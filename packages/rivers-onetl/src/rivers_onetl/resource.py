"""The resource that runs onETL."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import rivers as rs
from etl_entities.hwm import HWM
from onetl.base import BaseConnection
from onetl.strategy import BaseStrategy
from pydantic import Field, PositiveFloat, SecretStr, field_validator
from pydantic_settings import SettingsConfigDict

import rivers_integration_kit as kit
from rivers_onetl.compat import strategies
from rivers_onetl.errors import OnetlError, reason_of
from rivers_onetl.run import secrets, session
from rivers_onetl.run.run import Run, output_of
from rivers_onetl.state.marks import MarkStore, mark_name

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from rivers_onetl.plan.plan import Reader, Writer
    from rivers_onetl.run.file_transfer import Operation
    from rivers_onetl.run.row_transfer import Transform

DEFAULT_STORE = ".rivers/onetl"
_log = logging.getLogger("rivers_onetl")

Setting = str | bool | int | float | SecretStr
Files = Iterable[str | os.PathLike[str]]


class OnetlResource(kit.ToolResource):
    """Runs onETL's transfers as assets. Every text may hold `${VAR}` references.

    Each field is also read from `RIVERS_ONETL_<FIELD>`.

    Attributes:
        hwm_store_url: Where marks and notes on appends are kept: a folder, or a `file://`, `s3://`, `gs://` or `az://`
            URL. None is `.rivers/onetl` in the working directory, which is refused in a Kubernetes pod.
        hwm_store_options: obstore's configuration for that store, such as `region` or `allow_http`. obstore also reads
            the cloud's usual variables.
        hwm_lease: Seconds of silence after which a run on another machine loses its claim on a mark.
        from_start: Reset each transfer's mark before it reads, as the action `reset_mark` does. Set it for one run, in
            rivers' launch dialog.
        master: Spark's master URL. None is `spark.master` in `config`, or else `local[*]`.
        config: Spark's settings, such as `spark.jars`.
        timeout: Seconds that one transfer may take. None is no limit. Spark's jobs are cancelled, and file operations
            stop between two calls to the server.
    """

    model_config = SettingsConfigDict(env_prefix="RIVERS_ONETL_")

    hwm_store_url: str | None = None
    hwm_store_options: dict[str, Setting] = Field(default_factory=dict)
    hwm_lease: PositiveFloat = 60.0
    from_start: bool = False
    master: str | None = None
    config: dict[str, Setting] = Field(default_factory=dict)
    # onETL runs inside the step and has no output to watch.
    idle_timeout: None = None

    @field_validator("hwm_store_url", mode="before")
    @classmethod
    def _lasting_store(cls, url: Any) -> Any:
        if url == "" or str(url).startswith("memory:"):
            raise ValueError("marks must outlive the run, so give a folder or a file://, s3://, gs:// or az:// URL")
        return os.fspath(url) if isinstance(url, os.PathLike) else url

    @field_validator("config", "hwm_store_options")
    @classmethod
    def _keep_secrets_out_of_repr(cls, settings: dict[str, Setting]) -> dict[str, Setting]:
        return {
            name: SecretStr(value) if isinstance(value, str) and kit.is_secret_name(name) else value
            for name, value in settings.items()
        }

    @classmethod
    def step_actions(cls, resource_key: str) -> list[rs.AssetAction]:
        """What the kit adds to each of its steps that takes this resource."""
        return [reset_mark_action(resource_key)]

    def setup(self) -> None:
        """rivers calls this before the steps, in which users make connections before they first call the resource."""
        secrets.install()

    @property
    def spark(self) -> "SparkSession":
        """The session. Spark starts on first use, once for each process, and ends with the process."""
        secrets.install()
        settings = secrets.resolved(self.config | ({"spark.master": self.master} if self.master else {}))
        return session.session({name: _text(value) for name, value in settings.items()})

    def transfer(
        self,
        context: kit.Context,
        reader: "Reader",
        writer: "Writer",
        *,
        strategy: BaseStrategy | None = None,
        transform: "Transform | None" = None,
        partition_column: str | Mapping[str, str] | None = None,
        files: Files | None = None,
        output: str | None = None,
        gate: kit.Gate = "bad_data",
        rolling_target: bool = False,
    ) -> kit.Result:
        """Read rows, transform them and write them. Return or yield the result.

        Args:
            context: The step's context.
            reader: A `DBReader` or a `FileDFReader`.
            writer: A `DBWriter` or a `FileDFWriter`.
            strategy: One of onETL's strategies, not entered. The default is a snapshot.
            transform: Changes the DataFrame of each batch before it is written.
            partition_column: Read only the rows of the run's partition, by this column of the source. For a partition
                with dimensions, a column for each.
            files: The files for a `FileDFReader`, instead of its whole `source_path`.
            output: In a multi-asset, the output that this writes.
            gate: In a plain asset, `"never"` neither minds bad data in what it reads, nor marks its own as bad.
            rolling_target: Go on from the mark when the target changes, so that each target gets only what is new.

        Returns:
            The Materialization. In a multi-asset, an Observation when `if_exists` left the target alone.

        Raises:
            ValueError: The combination would destroy or skip rows. Nothing was written.
            OnetlError: The transfer failed. The mark is no further than what was written. In a plain asset, also when
                `if_exists` left the target alone.
        """
        # Imported on use: onETL's readers and writers take a third of a second to load.
        from rivers_onetl.plan.plan import plan
        from rivers_onetl.run.row_transfer import RowTransfer

        planned = plan(context, reader, writer, strategy, partition_column, _listed(files))
        return RowTransfer(self._run(context, output, gate, rolling_target), planned, transform).run()

    def transfer_files(
        self,
        context: kit.Context,
        operation: "Operation",
        *,
        strategy: BaseStrategy | None = None,
        files: Files | None = None,
        output: str | None = None,
        gate: kit.Gate = "bad_data",
        rolling_target: bool = False,
    ) -> kit.Result:
        """Download, upload or move files. It needs neither Spark nor Java. Return or yield the Materialization.

        Args:
            context: The step's context.
            operation: A `FileDownloader`, a `FileUploader` or a `FileMover`.
            strategy: `IncrementalStrategy()`, for a downloader with an `hwm`.
            files: The files to transfer, instead of the operation's whole source folder.
            output: In a multi-asset, the output that this writes.
            gate: In a plain asset, `"never"` neither minds bad data in what it reads, nor marks its own as bad.
            rolling_target: Go on from the mark when the target changes, so that each target gets only what is new.

        Raises:
            ValueError: The combination would destroy or skip files. Nothing was written.
            OnetlError: Names each file that failed. The mark does not cover them.
        """
        from rivers_onetl.run.file_transfer import FileTransfer

        return FileTransfer(self._run(context, output, gate, rolling_target), operation, strategy, _listed(files)).run()

    def check(self, *connections: BaseConnection) -> list[kit.Finding]:
        """Try every connection, or with none the store of marks. A failure does not raise, and is masked."""
        secrets.install()
        secrets.learn(connections)
        if not connections:
            return [_try("store of marks", self.mark_names)]
        return [_try(str(connection), connection.check) for connection in connections]

    def mark_names(self) -> list[str]:
        """The name of every mark that is set. That of a partition's mark ends in `@<key>`."""
        return self._store().names()

    def read_mark(self, name: str, *, partition: str | None = None) -> HWM[Any] | None:
        """The stored mark as onETL's HWM object, or None when it is not set."""
        hwm = self._store().read(mark_name(name, partition)).hwm
        return hwm and hwm.model_copy(update={"name": name})  # so that `set_mark` does not add the partition twice

    def reset_mark(self, name: str, *, partition: str | None = None) -> None:
        """Make the next run read everything. It waits for a run that has the mark, and leaves the target as it is.

        Raises:
            ValueError: The store never had this mark.
        """
        store, name = self._store(), mark_name(name, partition)
        if not store.was_ever_set(name):
            raise ValueError(f"There is no mark {name!r} in {secrets.masker.mask(store.url)}. See mark_names().")
        store.overwrite(name, None, _log)

    def set_mark(self, hwm: HWM[Any], *, partition: str | None = None) -> None:
        """Store this mark under its name, to rewind or to take one over, as from `YAMLHWMStore().get_hwm(name)`."""
        if not isinstance(hwm, HWM):
            raise TypeError(f"set_mark() takes one of onETL's HWM objects, such as read_mark() gives, not {hwm!r}.")
        if hwm.entity is None:
            raise ValueError("Say what the mark is of: give the HWM its source=, directory= or topic=.")
        self._store().overwrite(mark_name(hwm.name, partition), hwm, _log)

    def clear_append(self, name: str, *, partition: str | None = None) -> None:
        """Say that the target holds no rows of an earlier append which the next run should look out for.

        Args:
            name: As in the refusal: the mark's name, or for an append without a mark the output's.
            partition: The partition, unless the name ends in it.
        """
        self._store().clear_appends(mark_name(name, partition), _log)

    def _start_again(self, context: Any) -> None:
        store, output = self._store(), context.asset_name
        names = store.names_of(output, [partition.key for partition in kit.partitions_of(context)])
        if not names:
            raise OnetlError(f"No mark was last moved by {output}. To reset one by its name, call reset_mark().")
        for name in names:
            with store.open(name, context.log) as mark:
                store.start_again(mark, context.run_id or "")
            context.log.info(f"The mark {name} is reset. The next run reads everything, and adds what is missing.")

    def _run(self, context: kit.Context, output: str | None, gate: kit.Gate, rolling_target: bool) -> Run:
        secrets.install()
        strategies.install()
        return Run(
            context, output_of(context, output), self._store, self.timeout, gate, rolling_target, self.from_start
        )

    def _store(self) -> MarkStore:
        if self.hwm_store_url is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            raise OnetlError(
                "In a pod the default folder for marks is lost with the pod, and the next run would append the same "
                "rows again. Set hwm_store_url to a bucket or to a mounted volume."
            )
        url, options = secrets.resolved([self.hwm_store_url or DEFAULT_STORE, self.hwm_store_options])
        return MarkStore(url, {name: _text(value) for name, value in options.items()}, self.hwm_lease)


def reset_mark_action(resource_key: str = "onetl") -> rs.AssetAction:
    """The action `reset_mark`, for a plain asset's `actions=`. The next run reads everything, and writes no row twice.

    Args:
        resource_key: The name of the `OnetlResource` in the repository.
    """

    def reset(context: Any, onetl: OnetlResource) -> None:
        onetl._start_again(context)

    description = "Have the next run read the whole source, and add what the target lacks."
    action = rs.AssetAction("reset_mark", rs.Outcome.Unchanged, description=description)
    return action(kit.taking(reset, resource_key, context=rs.ActionContext))


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _listed(files: Files | None) -> list[Any] | None:
    if isinstance(files, str | os.PathLike):
        raise TypeError("files= takes a list of paths, not one path.")
    return None if files is None else list(files)


def _try(subject: str, check: Callable[[], object]) -> kit.Finding:
    try:
        check()
    except Exception as error:
        return kit.Finding(secrets.masker.mask(subject), False, secrets.masker.mask(reason_of(error)))
    return kit.Finding(secrets.masker.mask(subject), True, "works")
