"""One dbt command, from its arguments to its materializations."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from pathlib import Path

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import BUILT, ReportOptions
from rivers_dbt.definition.project_files import changed_since
from rivers_dbt.definition.selection import pattern
from rivers_dbt.definition.step import Definition, Output
from rivers_dbt.errors import REFRESH_MANIFEST, DbtError
from rivers_dbt.plan import plan
from rivers_dbt.plan.args import Args
from rivers_dbt.results.events import DbtResult, Strays
from rivers_dbt.results.verdicts import Verdicts
from rivers_dbt.run.artifacts import RUN_RESULTS, results_of
from rivers_dbt.run.command import Command
from rivers_dbt.run.launch import Request
from rivers_dbt.run.settings import Settings
from rivers_dbt.run.transcript import Transcript

LOG = logging.getLogger("rivers.integrations.dbt.resource")
# PostgreSQL's `create schema if not exists` fails when another session is creating the same schema.
_SCHEMA_RACE = re.compile(r'(?s)pg_namespace_nspname_index.*|schema ".*" already exists')


@dataclasses.dataclass
class _Earlier:
    """What a step's earlier commands left for a later one."""

    outputs: dict[str, Output] = dataclasses.field(default_factory=dict)
    built: set[str] = dataclasses.field(default_factory=set)
    tests: dict[str, str] = dataclasses.field(default_factory=dict)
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
        settings: Settings,
        args: Sequence[str],
        context: kit.Context | None = None,
        definition: Definition | None = None,
        target_path: str | Path | None = None,
    ) -> None:
        self._settings, self._words, self._target_path = settings, list(args), target_path
        self._context, self._definition = context, definition if context else None
        self._outputs: dict[str, Output] = {}
        self._earlier = _Earlier()
        if context and definition:
            self._outputs = {name: definition.outputs[name] for name in context.output_selection}
            if (memory := kit.memory_of(context)) is not None:
                self._earlier = memory.setdefault("dbt/earlier", self._earlier)
            self._earlier.outputs |= self._outputs
            # A retry leaves out what `dbt run` has finished, although the body may never have got to testing it.
            if Args.parse(args, {}).command == "test":
                self._outputs = dict(self._earlier.outputs)
        self._started = False
        self._verdicts: Verdicts | None = None

    @property
    def results(self) -> list[DbtResult]:
        """What dbt has reported so far for each node, tests included. It is also there after a failure."""
        return list(self._verdicts.results.values()) if self._verdicts else []

    def __iter__(self) -> Iterator[kit.Result]:
        return self._start()

    def __aiter__(self) -> AsyncIterator[kit.Result]:
        return kit.Iteration(self._start()).__aiter__()

    def wait(self) -> None:
        """Run dbt to its end, and raise `DbtError` if it failed."""
        for _ in self:
            pass

    async def async_wait(self) -> None:
        """`wait`, without blocking the event loop."""
        async for _ in self:
            pass

    def _start(self) -> Generator[kit.Result, None, None]:
        if self._started:
            raise RuntimeError("A DbtInvocation runs once. Call DbtResource.cli() again.")
        self._started = True
        return self._run()

    def _run(self) -> Generator[kit.Result, None, None]:
        ledger = kit.Ledger(self._context, self._outputs, title="dbt failed", error=DbtError, log=LOG)
        with ledger, kit.private_dir() as scratch:
            partition, earlier = kit.partition_of(self._context), self._earlier
            command = Command(
                self._settings,
                self._words,
                partition,
                ledger.masker,
                kept=self._target_path,
                scratch=scratch,
                last_run=earlier.run_results,
            )
            ledger.title = f"dbt {command.args.command} failed"
            report = self._settings.report if command.writes and self._outputs else ReportOptions()
            verdicts = self._verdicts = Verdicts(
                ledger,
                self._outputs,
                writes=command.writes,
                runs_tests=command.does == "build",
                describes=report.descriptions,
            )
            if command.args.command == "retry":
                verdicts.unrecorded |= earlier.unrecorded
            self._spare_other_kinds(command, ledger)
            try:
                with command.locks(self._outputs.values(), ledger.log):
                    yield from self._follow(command, report, ledger, verdicts)
            except kit.ToolTimeout as timeout:
                ledger.problem(str(timeout), timeout)
                ledger.unreported = "not finished in time"
                yield from verdicts.conclude(None)
                self._forbid_repeats(command, ledger)
            else:
                final = results_of(verdicts.invocation_id, command.target_path, known=verdicts.results)
                yield from verdicts.conclude(final)
                yield from self._account(command, ledger, completed=final is not None)
            finally:
                self._remember(command, verdicts)

    def _spare_other_kinds(self, command: Command, ledger: kit.Ledger) -> None:
        """Whatever becomes of `dbt run`, it does not fail a seed that `dbt seed` has loaded."""
        for name, output in self._outputs.items() if command.writes else ():
            if output.unique_id in self._earlier.built and output.kind not in plan.WRITES[command.does]:
                ledger.untouched(name, "an earlier command built it")

    def _follow(
        self, command: Command, report: ReportOptions, ledger: kit.Ledger, verdicts: Verdicts
    ) -> Iterator[rs.Materialization]:
        """Run dbt. Start it again only where it stopped, through no fault of the project, before it ran anything."""
        requests, races = self._requests(command, report), set[str]()
        request = next(requests)
        while True:
            self._transcript = transcript = Transcript(request, ledger, command.level)
            strays = []
            with contextlib.closing(transcript.events()) as events:
                for event in events:
                    verdicts.invocation_id, verdicts.version = transcript.invocation_id, transcript.version
                    if isinstance(event, Strays):
                        strays = event.unique_ids
                    else:
                        yield from verdicts.hear(event)
            verdicts.invocation_id = transcript.invocation_id
            race = transcript.returncode == 2 and _SCHEMA_RACE.search("\n".join(transcript.errors))
            if strays:
                ledger.log.warning(f"Not building {', '.join(strays)}: no output stands for it. {REFRESH_MANIFEST}")
                request = next(requests)
            elif race and race[0] not in races and not verdicts.results:
                ledger.log.info("Another step has just created the schema. Starting dbt again.")
                races.add(race[0])
            else:
                return

    def _requests(self, command: Command, report: ReportOptions) -> Iterator[Request]:
        """The definition's own selection is the quickest. If it has grown since, name each output instead."""
        args, definition, names = command.args, self._definition, list(self._outputs)
        if not definition:
            yield command.request(args, report)
            return
        # Only our worker can check the selection before anything runs.
        if plan.can_select_whole(args, definition, names) and not (
            self._settings.executable and changed_since(definition.target_dir / "manifest.json", command.project_dir)
        ):
            only = [output.unique_id for output in self._outputs.values()] if command.does in plan.WRITES else None
            yield command.request(args.plus(*definition.whole), dataclasses.replace(report, only=only))
        yield command.request(plan.select_each(args, definition, names, self._earlier.tests.values()), report)

    def _account(self, command: Command, ledger: kit.Ledger, *, completed: bool) -> Iterator[rs.Observation]:
        """Say why each remaining output has no result, and why dbt failed if no result says so."""
        transcript = self._transcript
        code = transcript.returncode
        outcome = f"failed with exit code {code}" if code else "did not build all outputs"
        ledger.title = f"dbt {command.args.command} {outcome}"
        ledger.unreported = "dbt stopped before it had built this"
        if code and not (completed and any(result.failed for result in self.results)):
            ledger.problem("\n".join(transcript.errors) or transcript.tail())
        reported = {result.unique_id for result in self.results}
        for name in ledger.pending:
            output = self._outputs[name]
            if output.file and not (command.project_dir / output.file).exists():
                ledger.failed(name, f"{output.file} is gone. {REFRESH_MANIFEST}")
            elif code and not completed:
                continue
            elif reason := command.why_untouched(output, has_result=output.unique_id in reported):
                yield ledger.untouched(name, reason)
            else:
                ledger.failed(name, f"dbt found no such node to build. {REFRESH_MANIFEST}")
        if code:
            self._forbid_repeats(command, ledger)

    def _forbid_repeats(self, command: Command, ledger: kit.Ledger) -> None:
        """A selection in the user's arguments would build the finished outputs again in the next attempt."""
        if self._definition and command.writes and plan.selects_for_itself(command.args):
            built = {result.unique_id for result in self.results if result.status in BUILT}
            for name, output in self._definition.outputs.items():
                if output.appends and output.unique_id in built:
                    ledger.failed(name, "built, and this selection would append its rows again", retry=False)

    def _remember(self, command: Command, verdicts: Verdicts) -> None:
        if not verdicts.results:
            return
        saved, earlier = command.target_path / RUN_RESULTS, self._earlier
        earlier.unrecorded, earlier.run_results = verdicts.unrecorded, saved.read_bytes() if saved.exists() else b""
        if command.writes:
            earlier.built |= {key for key, result in verdicts.results.items() if result.status in BUILT}
        if command.does in ("build", "test"):
            earlier.tests = {key: test for key, test in earlier.tests.items() if key not in verdicts.results}
            earlier.tests |= {key: pattern(fqn) for key, fqn in verdicts.owed_tests().items()}
