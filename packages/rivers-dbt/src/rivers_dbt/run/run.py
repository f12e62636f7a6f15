"""One dbt command, as users iterate it or wait for it."""

from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from pathlib import Path

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.definition.step import Definition, Output
from rivers_dbt.errors import DbtError
from rivers_dbt.plan import plan
from rivers_dbt.plan.args import Args
from rivers_dbt.results.events import DbtResult
from rivers_dbt.run import reuse
from rivers_dbt.run.command import Command
from rivers_dbt.run.engines import runs_here
from rivers_dbt.run.execution import Execution, Step
from rivers_dbt.run.history import Earlier
from rivers_dbt.run.settings import Settings
from rivers_dbt.run.transcript import LOG
from rivers_dbt.run.writers import Writers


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
        self._context, self._command = context, Args.parse(args, {}).command
        self._outputs: dict[str, Output] = {}
        self._step: Step | None = None
        if context and definition:
            self._outputs = {name: definition.outputs[name] for name in context.output_selection}
            memory = None if definition.shared else kit.memory_of(context)
            earlier = Earlier() if memory is None else memory.setdefault("dbt/earlier", Earlier())
            earlier.outputs |= {name: definition.outputs[name] for name in (memory or {}).get("kit/finished", ())}
            earlier.outputs |= self._outputs
            # A retry leaves out what `dbt run` has finished, although the body may never have got to testing it.
            if self._command == "test":
                self._outputs = dict(earlier.outputs)
            self._step = Step(context, definition, earlier)
        self._started = False
        self._executions: list[Execution] = []
        self._reused: list[DbtResult] = []

    @property
    def results(self) -> list[DbtResult]:
        """What dbt has reported so far for each node, tests included. It is also there after a failure."""
        return [*self._reused, *(result for each in self._executions for result in each.verdicts.results.values())]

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
        read_only, step = not plan.may_write(self._command), self._step
        # A ledger on a seed that `dbt seed` has loaded would make its new data version untrue during `dbt run`.
        done = step.earlier.settled if step and self._command in plan.WRITES else ()
        kinds = plan.WRITES.get(self._command, ())
        ledger = kit.Ledger(
            self._context,
            [name for name, output in self._outputs.items() if name not in done or output.kind in kinds],
            title="dbt failed",
            error=DbtError,
            log=LOG,
            read_only=read_only,
            gate="never" if read_only else "bad_data",
        )
        with ledger, kit.private_dir(in_memory=runs_here(self._settings.executable)) as scratch:
            ledger.repeatable(name for name in ledger.pending if not self._outputs[name].appends)
            command = Command(
                self._settings,
                self._words,
                kit.partition_of(self._context),
                ledger.masker,
                kept=self._target_path,
                scratch=scratch,
                last_run=step.earlier.run_results if step else b"",
            )
            ledger.title = f"dbt {command.args.command} failed"
            if step and command.writes:
                self._spare_other_kinds(command, ledger, step.earlier)
            for result in self._results(command, ledger):
                if step and isinstance(result, rs.Materialization):
                    step.earlier.settled.add(result.output_name or "")
                yield result

    def _results(self, command: Command, ledger: kit.Ledger) -> Iterator[kit.Result]:
        step, outputs, sparing = self._step, self._outputs, None
        writers = Writers(step.context, command) if step and command.does in plan.WRITES else None
        if step and writers and reuse.applies(command, step):
            sparing = reuse.Reuse(command, ledger, step, outputs, writers)
            self._reused = sparing.results
            yield from sparing.begin()
            step, outputs = sparing.step, sparing.left
        if writers:
            writers.write((name, output.relation) for name, output in outputs.items())
        names = {output.unique_id: name for name, output in outputs.items()}
        groups = [list(outputs)] if not sparing or sparing.has_work else []
        while groups:
            execution = Execution(command, ledger, step, {name: outputs[name] for name in groups.pop(0)})
            self._executions.append(execution)
            yield from sparing.follow(execution) if sparing else execution.run()
            groups += execution.again
            if writers:  # a run's vars can move a model
                results = execution.verdicts.results.items()
                writers.write((names.get(key, ""), each.relation) for key, each in results if each.relation)
        if sparing:
            yield from sparing.end()

    def _spare_other_kinds(self, command: Command, ledger: kit.Ledger, earlier: Earlier) -> None:
        """Whatever becomes of `dbt run`, it does not fail a seed that `dbt seed` has loaded."""
        for name in ledger.pending:
            if (output := self._outputs[name]).unique_id in earlier.built and output.kind not in plan.WRITES[
                command.does
            ]:
                ledger.untouched(name, "an earlier command built it")
