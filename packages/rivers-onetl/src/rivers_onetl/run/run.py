"""What every transfer does around its work: lock the target, hold the mark, and give rivers the verdict."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

import rivers as rs
from etl_entities.hwm import HWM
from onetl._util.process import get_process_info

import rivers_integration_kit as kit
from rivers_onetl.errors import OnetlError, reason
from rivers_onetl.run import secrets
from rivers_onetl.state.marks import Mark, MarkStore, Owner, mark_name

Result = rs.Materialization | rs.Observation


@dataclass
class Run:
    """One transfer for one output.

    Attributes:
        store: Opens the store of marks.
        notes: Opens the store in which an append tells its retries that it has begun.
        bad_data: If the work failed now, the target would be half written.
        may_repeat: If the work failed now, running it again would write nothing twice.
    """

    context: kit.Context
    output: str
    store: Callable[[], MarkStore]
    notes: Callable[[], MarkStore]
    timeout: float | None
    bad_data: bool = False
    may_repeat: bool = True
    deadline: float | None = None
    mark: Mark | None = None

    def run(self, target: str, models: list[Any], work: Callable[[kit.Ledger], Result]) -> Result:
        with kit.Ledger(self.context, [self.output], title="onETL failed", error=OnetlError) as ledger:
            ledger.masker.add(*secrets.learn(models))
            try:
                with kit.locked(tables=[target], log=ledger.log):
                    self.deadline = self.timeout and time.monotonic() + self.timeout
                    return work(ledger)
            except Exception as error:
                ledger.masker.add(*secrets.learn([]))  # those of the store, and of connections that a transform made
                ledger.failed(self.output, reason(error), bad_data=self.bad_data, retry=self.may_repeat)
                ledger.problem(self._aftermath(target), error)
        raise AssertionError("the ledger raises on a failure")

    @contextlib.contextmanager
    def holding(self, hwm: HWM[Any] | None, owner: Owner, partition: str | None = None) -> Iterator[HWM[Any] | None]:
        """Keep the stored mark for `hwm`, if any, in `self.mark`. Gives where it stands."""
        if hwm is None:
            yield None
            return
        with self.store().open(mark_name(self._portable(hwm.name), partition), self.context.log) as mark:
            mark.check(hwm, owner)
            self.mark = mark
            yield mark.saved.hwm

    @contextlib.contextmanager
    def appending(self, target: str) -> Iterator[None]:
        """Refuse to follow an attempt of this run that may have left rows."""
        if not self.context.run_id:
            yield
            return
        notes = self.notes().append_notes(self.context, self.output, target)
        if what := notes.begin():
            self.may_repeat = False
            raise OnetlError(
                f"Not retried: an earlier attempt of this run {what} {target}. The step's log has its error."
            )
        try:
            yield
        except Exception:
            if self.may_repeat:
                notes.end(may_repeat=True)
            raise
        notes.end(may_repeat=self.may_repeat)

    def not_written(self, ledger: kit.Ledger, why: str) -> Result:
        """The result when onETL has left the target alone."""
        if self.context.is_multi_asset:
            return ledger.untouched(self.output, why, self.mark_metadata())
        # rivers' workers crash on an Observation from a plain asset, and record any other result as written.
        self.bad_data, self.may_repeat = False, True
        raise OnetlError(
            f"{why}. A plain asset cannot succeed without a materialization. "
            "In rivers_integration_kit.multi_asset() this is an observation."
        )

    def check_deadline(self) -> None:
        if self.deadline and time.monotonic() > self.deadline:
            raise kit.ToolTimeout(f"The transfer took longer than {self.timeout:g} s.")

    def mark_metadata(self) -> dict[str, Any]:
        return {"onetl/hwm": _shown(self.mark.saved.hwm), "onetl/hwm_name": self.mark.name} if self.mark else {}

    def _portable(self, name: str) -> str:
        # For `hwm_column=` and `hwm_type=` onETL makes up a name that holds this process's and this host's.
        stem = name.removesuffix("#{}@{}".format(*get_process_info())) if "#" in name else name
        return name if stem == name else f"{stem}#{self.output}"

    def _aftermath(self, target: str) -> str:
        notes = [f"{target} may be half written."] if self.bad_data else []
        if not self.may_repeat:
            notes.append("Running this again can write some rows twice.")
        if self.mark:
            value = _shown(self.mark.saved.hwm)
            notes.append(f"The mark {self.mark.name} is {'not set' if value is None else f'at {value}'}.")
        return " ".join(notes)


def output_of(context: kit.Context, output: str | None) -> str:
    """The output that a transfer writes. In a multi-asset a guess could record one table under another's name."""
    selected = context.output_selection if context.is_multi_asset else [context.asset_name]
    if output is None and context.is_multi_asset:
        raise ValueError(f"In a multi-asset, say which output this transfer writes: output={selected[0]!r}.")
    if output is not None and output not in selected:
        raise ValueError(
            f"This run did not select {output!r}, only {', '.join(selected)}. "
            "Transfer only the outputs in context.output_selection."
        )
    return output or context.asset_name


def folder_address(connection: Any, path: "os.PathLike[str]") -> str:
    """The name under which a folder is locked. No connection means the local file system."""
    local = connection is None or type(connection).__name__ == "SparkLocalFS"
    return os.path.realpath(path) if local else f"{connection.instance_url}/{os.fspath(path).lstrip('/')}"


def is_within(address: str, folder: str) -> bool:
    return f"{address}/".startswith(f"{folder.rstrip('/')}/")


def _shown(hwm: HWM[Any] | None) -> Any:
    value = hwm and hwm.value
    if isinstance(value, frozenset):
        return f"{len(value)} files"
    if isinstance(value, Mapping):
        return {str(key): offset for key, offset in value.items()}
    return value.isoformat() if isinstance(value, date) else value
