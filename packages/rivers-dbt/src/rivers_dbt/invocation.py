"""One dbt command, from its arguments to its materializations."""

import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt import plan
from rivers_dbt.args import Args
from rivers_dbt.artifacts import RUN_RESULTS, read_artifact, results_of
from rivers_dbt.errors import REFRESH_MANIFEST, DbtError
from rivers_dbt.events import DbtResult, Strays
from rivers_dbt.files import changed_since
from rivers_dbt.launch import PARTIAL_PARSE, Request
from rivers_dbt.location import Location
from rivers_dbt.profile import secrets_of, target_of
from rivers_dbt.transcript import CONSOLE_FLAGS, Transcript, console_level
from rivers_dbt.verdicts import Verdicts
from rivers_dbt.worker.wanted import Wanted

Result = rs.Materialization | rs.Observation

_LOG = logging.getLogger("rivers.integrations.dbt.resource")
_OFFLINE = ("", "clean", "deps", "docs serve", "init", "list", "ls", "parse")


@dataclasses.dataclass
class _Memory:
    """What a step's earlier commands left undone."""

    owed_tests: list[str] = dataclasses.field(default_factory=list)
    run_results: bytes = b""
    unrecorded: dict[str, DbtResult] = dataclasses.field(default_factory=dict)


class DbtInvocation:
    """One dbt command, made by `DbtResource.cli`. It runs once, when it is iterated or waited for.

    Iterating, with `for` or `async for`, yields a `Materialization` for each output that dbt builds, and then raises
    `DbtError` if dbt failed. An output that the command rightly leaves alone gets an `Observation` instead. Leaving the
    loop early interrupts dbt.
    """

    def __init__(
        self,
        location: Location,
        args: Sequence[str],
        context: kit.Context | None = None,
        definition: plan.Definition | None = None,
        target_path: str | Path | None = None,
    ) -> None:
        self._location, self._words, self._target_path = location, list(args), target_path
        self._context, self._definition = context, definition
        selection = context.output_selection if context and definition else ()
        self._outputs = {name: definition.outputs[name] for name in selection} if definition else {}
        memory = kit.memory_of(context) if definition else None
        self._memory: _Memory = _Memory() if memory is None else memory.setdefault("dbt/undone", _Memory())
        self._started = self._keep_printed = False
        self._verdicts: Verdicts | None = None

    @property
    def results(self) -> list[DbtResult]:
        """What dbt has reported so far for each node, tests included. It is also there after a failure."""
        return list(self._verdicts.results.values()) if self._verdicts else []

    def __iter__(self) -> Iterator[Result]:
        return self._start()

    def __aiter__(self) -> AsyncIterator[Result]:
        return kit.Iteration(self._start()).__aiter__()

    def wait(self) -> None:
        """Run dbt to its end, and raise `DbtError` if it failed."""
        for _ in self:
            pass

    async def async_wait(self) -> None:
        """`wait`, without blocking the event loop."""
        async for _ in self:
            pass

    def _printed(self) -> list[str]:
        self._keep_printed = True
        self.wait()
        return self._transcript.printed

    def _start(self) -> Generator[Result, None, None]:
        if self._started:
            raise RuntimeError("A DbtInvocation runs once. Call DbtResource.cli() again.")
        self._started = True
        return self._run()

    def _run(self) -> Generator[Result, None, None]:
        ledger = kit.Ledger(self._context, self._outputs, title="dbt failed", error=DbtError, log=_LOG)
        with ledger, kit.private_dir() as scratch:
            request = self._request(ledger, scratch)
            args = request.args
            command, dry = self._effect(request)
            ledger.title = f"dbt {args.command} failed"
            writes = command in plan.WRITES and not dry
            wanted = request.wanted if writes and self._outputs else Wanted()
            level = logging.ERROR if self._keep_printed else console_level(args)
            wanted = dataclasses.replace(wanted, debug=level == logging.DEBUG)
            request = dataclasses.replace(request, args=args.without(*CONSOLE_FLAGS), wanted=wanted)
            verdicts = self._verdicts = Verdicts(
                ledger, self._outputs, writes=writes, runs_tests=command == "build", describes=wanted.descriptions
            )
            if args.command == "retry":
                verdicts.unrecorded |= self._memory.unrecorded
            final = None
            try:
                with self._locks(request, ledger, writes):
                    yield from self._follow(request, ledger, verdicts, level, writes)
                final = results_of(verdicts.invocation_id, request.target_path)
            except kit.ToolTimeout as timeout:
                ledger.problem(str(timeout), timeout)
                ledger.unreported = "not finished in time"
                yield from verdicts.conclude(None)
            else:
                yield from verdicts.conclude(final)
                yield from self._account(request, ledger, command, dry, completed=final is not None)
            finally:
                self._remember(request, verdicts)

    def _request(self, ledger: kit.Ledger, scratch: Path) -> Request:
        location = self._location
        fields = {name: getattr(location, name) for name in ("profiles_dir", "profile", "target", "executable")}
        texts = {name: str(value) for name, value in {**fields, "project_dir": location.project_dir}.items() if value}
        texts, words = kit.resolve([texts, [str(word) for word in self._words]], ledger.masker)
        project_dir = Path(texts.pop("project_dir")).absolute()
        if not (project_dir / "dbt_project.yml").is_file():
            raise DbtError(f"There is no dbt_project.yml in {project_dir}. Point project_dir at the dbt project.")
        location = dataclasses.replace(location, project_dir=project_dir, **texts)
        args = plan.in_partition(location.args(words), kit.partition_of(self._context))
        self._target = target_of(args, project_dir)
        ledger.masker.add(*secrets_of(args, self._target))
        kept = args.value("--target-path") if args.has("--target-path") else self._target_path
        target_path = project_dir / kept if kept else scratch
        target_path.mkdir(parents=True, exist_ok=True)
        target_dir = self._definition.target_dir if self._definition else project_dir / location.target_dir
        return Request(
            args=args.without("--target-path"),
            project_dir=project_dir,
            target_path=target_path,
            keep_artifacts=bool(kept),
            saved_parse=target_dir / PARTIAL_PARSE,
            wanted=location.wanted,
            executable=location.executable,
            timeout=location.timeout,
            idle_timeout=location.idle_timeout,
        )

    def _effect(self, request: Request) -> tuple[str, str | None]:
        """The command that really runs, and the option, if any, that makes it a trial."""
        args = request.args
        if args.command != "retry":
            return args.command, "--empty" if args.is_on("--empty") else "--sample" if args.value("--sample") else None
        if self._memory.run_results and not request.keep_artifacts:
            (request.target_path / RUN_RESULTS).write_bytes(self._memory.run_results)
        state = request.project_dir / (args.value("--state") or request.target_path)
        earlier: dict[str, Any] = read_artifact(state / RUN_RESULTS).get("args", {})
        return earlier.get("which", "retry"), next(
            (f"--{key}" for key in ("empty", "sample") if earlier.get(key)), None
        )

    def _locks(self, request: Request, ledger: kit.Ledger, writes: bool) -> contextlib.AbstractContextManager[None]:
        target = self._target
        files = target.duckdb_files() if request.args.command not in _OFFLINE else []
        tables = [f"{target.server()}/{output.table}" for output in self._outputs.values() if writes and not files]
        return kit.locked(tables=tables, duckdb_files=files, log=ledger.log)

    def _follow(
        self, request: Request, ledger: kit.Ledger, verdicts: Verdicts, level: int, writes: bool
    ) -> Iterator[rs.Materialization]:
        for attempt in self._selections(request, writes):
            self._transcript = transcript = Transcript(attempt, ledger, level, keep_printed=self._keep_printed)
            strays = None
            with contextlib.closing(transcript.events()) as events:
                for event in events:
                    verdicts.invocation_id = transcript.invocation_id
                    if isinstance(event, Strays):
                        strays = event.unique_ids
                    else:
                        yield from verdicts.hear(event)
            verdicts.invocation_id = transcript.invocation_id
            if not strays:
                return
            ledger.log.warning(f"Not building {', '.join(strays)}: no output stands for it. {REFRESH_MANIFEST}")

    def _selections(self, request: Request, writes: bool) -> Iterator[Request]:
        """The definition's own selection is the quickest. If it has grown since, name each output instead."""
        args, definition, names = request.args, self._definition, list(self._outputs)
        if not definition:
            yield request
            return
        # Only our worker can check the selection before anything runs.
        if plan.can_select_whole(args, definition, names) and not (
            request.executable and changed_since(definition.target_dir / "manifest.json", request.project_dir)
        ):
            only = [output.unique_id for output in self._outputs.values()] if writes else None
            wanted = dataclasses.replace(request.wanted, only=only)
            yield dataclasses.replace(request, args=args.plus(*definition.whole), wanted=wanted)
        yield dataclasses.replace(request, args=plan.select_each(args, definition, names, self._memory.owed_tests))

    def _account(
        self, request: Request, ledger: kit.Ledger, command: str, dry: str | None, *, completed: bool
    ) -> Iterator[rs.Observation]:
        """Say why each remaining output has no result, and why dbt failed if no result says so."""
        args, transcript = request.args, self._transcript
        code = transcript.returncode
        ledger.title = f"dbt {args.command} " + (
            f"failed with exit code {code}" if code else "did not build all outputs"
        )
        ledger.unreported = "dbt stopped before it had built this"
        if code and not (completed and any(result.failed for result in self.results)):
            ledger.problem("\n".join(transcript.errors) or transcript.tail())
        for name in ledger.pending:
            output = self._outputs[name]
            if output.file and not (request.project_dir / output.file).exists():
                ledger.failed(name, f"{output.file} is gone. {REFRESH_MANIFEST}")
            elif code and not completed:
                continue
            elif reason := _why_untouched(args, command, dry, output):
                yield ledger.untouched(name, reason)
            else:
                ledger.failed(name, f"dbt found no such node to build. {REFRESH_MANIFEST}")

    def _remember(self, request: Request, verdicts: Verdicts) -> None:
        if verdicts.results:
            saved = request.target_path / RUN_RESULTS
            self._memory.owed_tests = [plan.pattern(fqn) for fqn in verdicts.owed_tests()]
            self._memory.unrecorded = verdicts.unrecorded
            self._memory.run_results = saved.read_bytes() if saved.exists() else b""


def _why_untouched(args: Args, command: str, dry: str | None, output: plan.Output) -> str | None:
    kind = output.unique_id.partition(".")[0]
    if kind not in plan.WRITES.get(command, ()):
        return f"dbt {command} builds no {kind}"
    if dry:
        return f"dbt {command} {dry} does not write the real data"
    if output.is_empty:
        return "its file is empty"
    return "the command's own selection leaves it out" if plan.is_narrowed(args) else None
