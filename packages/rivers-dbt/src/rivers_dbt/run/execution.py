"""One command of dbt for some outputs, from its start to a verdict on each of them."""

import contextlib
import dataclasses
import re
from collections.abc import Generator, Iterator, Mapping
from typing import NamedTuple

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import BUILT, ReportOptions
from rivers_dbt.definition.step import Definition, Output
from rivers_dbt.errors import REFRESH_MANIFEST
from rivers_dbt.plan import plan
from rivers_dbt.plan.indirect import tests_across
from rivers_dbt.plan.regrouping import regroup
from rivers_dbt.results.events import DbtResult, Planned, Strays
from rivers_dbt.results.verdicts import Verdicts
from rivers_dbt.run.command import Command
from rivers_dbt.run.edits import Edits
from rivers_dbt.run.history import Earlier, FailedTests
from rivers_dbt.run.launch import Request, prepared_nodes
from rivers_dbt.run.levels import as_level
from rivers_dbt.run.listing import listed_for
from rivers_dbt.run.transcript import Transcript

# PostgreSQL's `create schema if not exists` fails when another session is creating the same schema.
_SCHEMA_RACE = re.compile(r'(?s)pg_namespace_nspname_index.*|schema ".*" already exists')
_STOPPED = "dbt stopped before it had built this"


class Step(NamedTuple):
    """The step that a command runs in."""

    context: kit.Context
    definition: Definition
    earlier: Earlier


def _is_error(event: object) -> bool:
    return isinstance(event, DbtResult) and event.status == "error"


class Execution:
    """Runs a command. Outside a step of ours there are no outputs, and it only succeeds or fails.

    Attributes:
        verdicts: Holds dbt's results.
        again: After dbt broke off, groups of outputs that are not to blame. Each group needs a command of its own.
    """

    def __init__(self, command: Command, ledger: kit.Ledger, step: Step | None, outputs: Mapping[str, Output]) -> None:
        self._command, self._ledger, self._step, self._outputs = command, ledger, step, dict(outputs)
        self._report = command.settings.report if command.writes and outputs else ReportOptions()
        self._shared = bool(step and step.definition.shared)
        self._edits = Edits(step.definition, command.settings, ledger.log) if step else None
        self.again: list[list[str]] = []
        self.verdicts = Verdicts(
            ledger,
            outputs,
            writes=command.writes,
            runs_tests=command.does == "build",
            describes=self._report.descriptions,
        )
        if step and command.args.command == "retry":
            self.verdicts.unrecorded |= step.earlier.unrecorded

    def run(self) -> Generator[kit.Result, None, None]:
        with contextlib.ExitStack() as cleanup:
            yield from self._run(cleanup)

    def _run(self, cleanup: contextlib.ExitStack) -> Iterator[kit.Result]:
        command, ledger, verdicts, step = self._command, self._ledger, self.verdicts, self._step
        known_bad, due = ledger.bad_outputs() if step and command.writes else set(), list[str]()
        try:
            with command.locks(self._outputs.values(), ledger.log, hooks=bool(step and step.definition.has_hooks)):
                ledger.has_locks()
                self._mind_the_gate(known_bad)
                requests = self._requests()
                if not (request := next(requests, None)):
                    yield from self._account(code=0, completed=True)
                    return
                ledger.begin_proof(due := self._to_prove())
                if step and self._shared and self._edits and not self._edits.suspected:
                    request = cleanup.enter_context(as_level(request, step.context))
                transcript = yield from self._follow(request, requests)
        except kit.ToolTimeout as timeout:
            ledger.unreported = "not finished in time"
            yield from self._break_off(str(timeout), timeout)
            ledger.end_proof(verdicts.untested(due))
        else:
            code = transcript.returncode or 0
            outcome = f"failed with exit code {code}" if code else "did not build all outputs"
            ledger.title, ledger.unreported = f"dbt {command.args.command} {outcome}", _STOPPED
            final = transcript.final_results(known=verdicts.results)
            error = "\n".join(transcript.errors) or transcript.tail()
            if code and final is None:
                yield from self._break_off(error, refused=transcript.refused and not verdicts.results)
            else:
                yield from verdicts.conclude(final)
                if code and not any(result.failed for result in verdicts.results.values()):
                    ledger.problem(error)
            ledger.end_proof(verdicts.untested(due if final is None else ()))
            yield from self._account(code, completed=final is not None)
        finally:
            if step:
                FailedTests(step.context).note(verdicts.spoilers, rebuilt=self._rebuilt(step))
                step.earlier.remember(command, verdicts)

    def _to_prove(self) -> list[str]:
        """The outputs that this command could leave untested or half built."""
        command = self._command
        return [
            name
            for name, output in self._outputs.items()
            if command.writes and output.kind in plan.WRITES[command.does] and not output.only_tested
            if output.unique_id in output.proofs or (output.proofs and command.does == "build")
        ]

    def _mind_the_gate(self, known_bad: set[str]) -> None:
        """Refuse the bad data that the check at the step's start could not know of.

        Another run may have spoiled an input during the wait for the locks. And that check expects a step to rebuild
        its own outputs, but this command may leave a bad one as it is.
        """
        command, step = self._command, self._step
        if not (step and self._edits and command.writes) or command.args.command == "retry":
            return
        own = set() if self._shared else step.earlier.outputs.keys()
        if not (bad := self._ledger.bad_outputs() - (known_bad - own)):
            return
        built = {name for name, output in self._outputs.items() if output.kind in plan.WRITES[command.does]}
        if plan.is_narrowed(command.args):
            listed = listed_for(command, command.parse_key(step.context.run_id, self._edits.files))
            built = {name for name in built if self._outputs[name].unique_id in listed}
        found = plan.bad_inputs(step.definition, built, bad - built)
        advice = (
            'Rebuild it, or let it pass the tests that it failed. To run this step all the same, give it gate="never".'
        )
        if found and not self._shared:
            names = ", ".join(sorted(set().union(*found.values())))
            raise kit.BadInput(f"dbt {command.does} did not run, because it would read bad data in {names}. {advice}")
        for name, inputs in found.items():
            self.verdicts.refuse(name, f"not built, because it reads bad data in {', '.join(sorted(inputs))}. {advice}")
            del self._outputs[name]

    def _requests(self) -> Iterator[Request]:
        """The definition's own selection is the quickest. If it has grown since, name each output instead."""
        command, args, names = self._command, self._command.args, list(self._outputs)
        if not (self._step and self._edits):
            yield command.request(args, self._report)
            return
        context, definition, earlier = self._step
        if self._shared:
            key = command.parse_key(context.run_id, self._edits.files)
            listed = listed_for(command, key) if plan.selects_for_itself(args) else None
            if chosen := plan.select_steps(args, definition, names, listed, edited=self._edits.suspected):
                # dbt sets up the catalogs only in a command that parses.
                can_keep = not (command.project_dir / "catalogs.yml").exists()
                yield dataclasses.replace(command.request(chosen, self._report), parse_key=key if can_keep else None)
            return
        # Only our worker can check the selection before anything runs.
        if plan.can_select_whole(args, definition, names) and not (
            command.settings.executable and self._edits.suspected
        ):
            only = [output.unique_id for output in self._outputs.values()] if command.does in plan.WRITES else None
            yield command.request(args.plus(*definition.whole), dataclasses.replace(self._report, only=only))
        tests = list(earlier.tests.values())
        if (request := command.request(args, self._report)).is_v2:
            tests += tests_across(self._outputs.values(), definition, prepared_nodes(request))
        yield command.request(plan.select_each(args, definition, names, tests), self._report)

    def _follow(self, request: Request, others: Iterator[Request]) -> Generator[kit.Result, None, Transcript]:
        """Run dbt. Start it again only where it stopped, through no fault of the project, before it ran anything."""
        ledger, verdicts, races = self._ledger, self.verdicts, set[str]()
        self._note_edits()
        while True:
            transcript, strays = Transcript(request, ledger, self._command.level, verdicts.log_of), []
            with self._explaining(transcript), contextlib.closing(transcript.events()) as events:
                for event in events:
                    verdicts.invocation_id, verdicts.version = transcript.invocation_id, transcript.version
                    if isinstance(event, Strays):
                        strays = event.unique_ids
                        continue
                    if self._shared and transcript.is_overdue and _is_error(event):
                        continue  # the stop has cancelled its query, so it counts as still running
                    if isinstance(event, Planned):
                        self._note_edits(look_again=True)
                    elif isinstance(event, DbtResult) and event.resource_type == "seed" and self._edits:
                        verdicts.edited |= self._edits.of_seed(event.unique_id, self._outputs.values())
                    yield from verdicts.hear(event)
            verdicts.invocation_id, verdicts.version = transcript.invocation_id, transcript.version
            race = transcript.refused and _SCHEMA_RACE.search("\n".join(transcript.errors))
            if strays:
                ledger.log.warning(f"Not building {', '.join(strays)}: no output stands for it. {REFRESH_MANIFEST}")
                request = next(others)
            elif race and race[0] not in races and not verdicts.results:
                ledger.log.info("Another step has just created the schema. Starting dbt again.")
                races.add(race[0])
            else:
                return transcript

    @contextlib.contextmanager
    def _explaining(self, transcript: Transcript) -> Iterator[None]:
        """Once dbt has ended, by itself or at a time limit, add the code of each node that failed to its error."""

        def explain() -> None:
            failed = [result for result in self.verdicts.results.values() if result.failed]
            for unique_id, text in transcript.explanations(failed, self._command.settings.report):
                self.verdicts.explain(unique_id, text)

        try:
            yield
        except kit.ToolTimeout:
            explain()
            raise
        explain()

    def _note_edits(self, *, look_again: bool = False) -> None:
        """dbt reads the files at some moment between its start and its plan, so what they hold at either counts."""
        if self._edits and self._command.writes:
            if look_again:
                self._edits.look()
            self.verdicts.edited |= self._edits.among(self._outputs.values())

    def _break_off(
        self, why: str, cause: BaseException | None = None, *, refused: bool = False
    ) -> Iterator[kit.Result]:
        """dbt did not get to its end. `refused` means that it exited by itself, with an error outside any node."""
        if self._shared:
            self.again = regroup(self._outputs, self.verdicts.standings(), refused=refused)
        spared = {name for group in self.again for name in group}
        for name in spared:
            self._ledger.log_of(name).warning(f"dbt broke off, perhaps for another model, and will start again: {why}")
            del self._outputs[name]
        self.verdicts.forget(spared)
        blamed = [name for name in self._ledger.pending if name in self._outputs]
        if not spared:
            self._ledger.problem(why, cause)
        yield from self.verdicts.conclude(None)
        for name in blamed if spared else ():
            if not self.verdicts.is_recorded(name):
                self.verdicts.fail(name, why)
        self._forbid_repeats()

    def _account(self, code: int, *, completed: bool) -> Iterator[rs.Observation]:
        """Say why each remaining output has no result."""
        command, ledger, verdicts = self._command, self._ledger, self.verdicts
        for name in filter(self._outputs.__contains__, ledger.pending):
            output = self._outputs[name]
            if output.file and not (command.project_dir / output.file).exists():
                verdicts.fail(name, f"{output.file} is gone. {REFRESH_MANIFEST}")
            elif code and not completed:
                verdicts.fail(name, _STOPPED)
            elif output.only_tested:
                continue  # reuse gives its verdict
            elif reason := command.why_untouched(output, has_result=output.unique_id in verdicts.results):
                yield self._leave_alone(name, reason)
            else:
                verdicts.fail(name, f"dbt found no such node to build. {REFRESH_MANIFEST}")
        if code:
            self._forbid_repeats()

    def _leave_alone(self, name: str, reason: str) -> rs.Observation:
        command, verdicts = self._command, self.verdicts
        if command.trial:
            return self._ledger.untouched(name, reason, spoiled=self._outputs[name].unique_id in verdicts.results)
        if verdicts.is_tested(name) and self._is_cleared(name):
            self._ledger.passed(name)
        return self._ledger.untouched(name, reason)

    def _is_cleared(self, name: str) -> bool:
        if self._ledger.is_unproven(name):
            return self.verdicts.passes.issuperset(self._outputs[name].proofs)
        return bool(self._step and FailedTests(self._step.context).are_among(name, self.verdicts.passes))

    def _rebuilt(self, step: Step) -> set[str]:
        built = step.earlier.built | (self.verdicts.built if self._command.writes else set())
        return {name for name, output in self._outputs.items() if output.unique_id in built}

    def _forbid_repeats(self) -> None:
        """A selection in the user's arguments would build the finished outputs again in the next attempt."""
        command = self._command
        if self._step and not self._shared and command.writes and plan.selects_for_itself(command.args):
            built = {key for key, result in self.verdicts.results.items() if result.status in BUILT}
            for name, output in self._step.definition.outputs.items():
                if output.appends and output.unique_id in built:
                    self._ledger.failed(name, "built, and this selection would append its rows again", retry=False)
