"""Leaves out of a command what it could not change, and notes in the journal what it builds."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.definition.project_files import survey
from rivers_dbt.definition.recipes import Recipe
from rivers_dbt.definition.step import Output
from rivers_dbt.errors import DbtError
from rivers_dbt.plan import plan, reuse
from rivers_dbt.plan.reuse import Action, Case, Decision, Look, Note, Situation
from rivers_dbt.results.events import DbtResult
from rivers_dbt.run.cases import Cases, Parse
from rivers_dbt.run.command import Command
from rivers_dbt.run.execution import Execution, Step
from rivers_dbt.run.probes import Probes, compiled_sql
from rivers_dbt.run.reuse_notes import Heard
from rivers_dbt.run.writers import NOTE, Writers

_KEY = "dbt/reuse"
_NOT_WRITTEN = "nothing was written: a view holds no rows, and this one now shows those of its new inputs"
_KEPT_RUNS = 8


@dataclasses.dataclass
class _Run:
    """What the commands of one run share. Losing it costs only time, and the count in the log."""

    parses: dict[str, Parse] = dataclasses.field(default_factory=dict)
    versions: dict[str, str | None] = dataclasses.field(default_factory=dict)
    decided: set[str] = dataclasses.field(default_factory=set)
    saved: dict[str, float] = dataclasses.field(default_factory=dict)


_runs: dict[str, _Run] = {}


def applies(command: Command, step: Step) -> bool:
    is_plain = command.writes and command.args.command in ("build", "run", "seed") and not kit.action_of(step.context)
    return command.settings.reuse and is_plain and bool(step.context.run_id)


class Reuse:
    """Wraps one command: call `begin`, pass each `Execution` of what is `left` through `follow`, and call `end`.

    Attributes:
        step: The step, with a definition that selects only what is left.
        left: The outputs that dbt must still build or test.
        results: One for each output that was kept.
    """

    def __init__(
        self, command: Command, ledger: kit.Ledger, step: Step, outputs: Mapping[str, Output], writers: Writers
    ) -> None:
        self.step, self.left = step, dict(outputs)
        self.results: list[DbtResult] = []
        self._command, self._ledger, self._probes = command, ledger, Probes(command, ledger)
        self._writers = writers
        self._run = _runs.setdefault(step.context.run_id or "", _Run())
        for run_id in list(_runs)[:-_KEPT_RUNS]:
            _runs.pop(run_id, None)
        self._names = [name for name, output in outputs.items() if output.kind in plan.WRITES[command.does]]
        self._files = survey(command.project_dir).fingerprint
        self._why_off = reuse.why_off(command.args)
        self._is_narrowed = False
        self._decisions: dict[str, Decision] = {}  # by name
        self._heard = Heard()
        self._succeeded: set[str] = set()
        self._to_note: dict[str, str] = {}  # data versions, by name

    @property
    def has_work(self) -> bool:
        """Whether dbt must run. It also must if nothing was kept, for the sake of the project's hooks."""
        has_tests = self._command.does == "build" and bool(self.step.earlier.tests)
        return has_tests or not self._is_narrowed or not self.left.keys().isdisjoint(self._names)

    def begin(self) -> Iterator[kit.Result]:
        """Decide, and yield the results of the outputs that need nothing."""
        self._run.decided.update(self._names)
        if self._why_off or not self._names or not (parse := self._parse()):
            return
        self._cases = Cases(self._command, self._ledger, self.step, parse, self._run.versions)
        self._situation = self._cases.gather(self._names)
        decisions = self._decide(parse)
        self._decisions = {self._situation.cases[key].name: decision for key, decision in decisions.items()}
        self._is_narrowed = any(decision.action is not Action.BUILD for decision in decisions.values())
        if self._is_narrowed:
            self._narrow()
        for name, decision in self._decisions.items():
            if decision.action is Action.REUSE:
                yield self._keep(name)
            elif decision.action is Action.BUILD:
                self._writers.write([(name, self._case(name).recipe.relation)])

    def follow(self, execution: Execution) -> Iterator[kit.Result]:
        """Run it, and add to each materialization why it was built."""
        for result in execution.run():
            name = result.output_name or ""
            self._run.versions[name] = result.data_version
            self._succeeded.add(name)
            if isinstance(result, rs.Materialization):
                why = self._decisions[name].reason if name in self._decisions else self._why_off or "it is new to dbt"
                metadata = {**(result.metadata or {}), _KEY: self._ledger.masker.mask(f"built: {why}")}
                result = rs.Materialization(output_name=name, metadata=metadata, data_version=result.data_version)
                if name in self._decisions and result.data_version:
                    self._to_note[name] = result.data_version
            yield result
        self._heard.results |= execution.verdicts.results
        if self._decisions:
            self._heard.sql |= compiled_sql(self._command.target_path, execution.verdicts.invocation_id)

    def end(self) -> Iterator[kit.Result]:
        """Yield the results of the outputs that were only tested, and write the notes."""
        ledger, pending = self._ledger, set(self._ledger.pending)
        for name in () if self.has_work else pending & self.left.keys():
            if why := self._command.why_untouched(self.left[name], has_result=False):
                yield ledger.untouched(name, why)
        for name, decision in self._decisions.items():  # parents come first
            if name not in pending or decision.action is Action.BUILD:
                continue
            if why := self._why_held_up(self._case(name)):
                ledger.failed(name, why, changed=False)
                continue
            yield (result := self._keep(name))
            note, is_new = self._case(name).note, isinstance(result, rs.Materialization)
            if result.data_version and note and (is_new or result.data_version == note.version):
                self._to_note[name] = result.data_version
        # What a microbatch model ran is only its last batch. A look compiles it without one.
        batched = [recipe for name in self._to_note if (recipe := self._case(name).recipe).is_batched]
        if self._command.partition:
            self._heard.sql |= self._probes.compile(recipe for recipe in batched if not recipe.obstacle) or {}
        # After an edit, nothing says which of the two versions of a file dbt has read.
        if self._to_note and survey(self._command.project_dir).fingerprint == self._files:
            self._write_notes()
        run, so_far = self._run, " so far" if self.step.definition.shared else ""
        ledger.log.info(
            f"Reused {len(run.saved)} of {len(run.decided)} models in this run{so_far}, "
            f"which saved about {sum(run.saved.values()):.1f} s of queries."
        )

    def _parse(self) -> Parse | None:
        """In a step of the user's, anything can happen between two commands."""
        key = self._command.parse_key(None, self._files)
        if self.step.definition.shared and key in self._run.parses:
            return self._run.parses[key]
        try:
            parse = Parse(self._probes.recipes())
        except (DbtError, kit.ToolTimeout, OSError, ValueError, LookupError) as error:
            self._ledger.log.warning(f"Cannot tell which models have changed: {error}")
            self._why_off = "dbt could not parse the project beforehand"
            return None
        self._run.parses = {key: parse} if self.step.definition.shared else {}
        return parse

    def _decide(self, parse: Parse) -> dict[str, Decision]:
        situation = self._situation
        if _unseen(situation, parse):
            # Each look costs two commands, so one serves the later levels too, as far as they can be foreseen.
            outputs = self.step.definition.outputs if self.step.definition.shared else {}
            later = [name for name in kit.Inputs(self.step.context).selection() if name in outputs]
            later = [name for name in later if name not in self._run.decided]
            ahead = self._cases.gather([*self._names, *later]) if later else situation
            hoped = _unseen(ahead, parse) | _unseen(situation, parse)
            cases = {**ahead.cases, **situation.cases}
            views = [key for key, decision in hoped.items() if decision.action is Action.RENEW]
            tested = {key for key, decision in hoped.items() if decision.action is Action.REUSE}
            found = self._probes.look(parse.recipes, [cases[key] for key in hoped], views, tested)
            parse.looks |= {key: (_state(cases[key]), look) for key, look in found.items()}
        looks = {key: look for key, case in situation.cases.items() if (look := _look(case, parse))}
        return reuse.decide(situation, looks)

    def _narrow(self) -> None:
        """Without the kept outputs, dbt would no longer find all the tests that the command is to run."""
        definition, nodes = self.step.definition, self._situation.recipes.nodes
        is_whole = len(self.left) == len(definition.outputs)
        at_hand = {output.unique_id for output in self.left.values()}
        for name, decision in self._decisions.items():
            output, duties = self.left[name], self._case(name).duties
            if decision.action is Action.REUSE:
                del self.left[name]
            elif decision.action is Action.BUILD:
                checks = (key for key in output.checks if key in duties)
                due = [key for key in checks if is_whole or at_hand.issuperset(_tables(nodes[key]))]
                self.left[name] = output._replace(guards={**output.guards, **{key: output.checks[key] for key in due}})
            elif duties:
                tests = {key: nodes[key].pattern for key in duties}
                self.left[name] = output._replace(only_tested=True, needs={}, guards=tests)
            else:
                del self.left[name]
        if is_whole and self._command.does == "build":
            self.step.earlier.tests |= definition.loose_tests
        narrowed = dataclasses.replace(definition, outputs={**definition.outputs, **self.left}, whole=())
        self.step = self.step._replace(definition=narrowed)

    def _keep(self, name: str) -> kit.Result:
        case, decision = self._case(name), self._decisions[name]
        assert case.note
        tests = self._heard.tests_of(case)
        spent = sum(test.execution_time for test in tests)
        seconds = self._run.saved[name] = max(case.note.builds[self._situation.partition].seconds - spent, 0.0)
        metadata: dict[str, Any] = {
            _KEY: f"reused: {decision.reason}",
            "dbt/time_saved": rs.MetadataValue.duration(seconds),
            "dbt/tests": {test.name: test.status for test in tests} or None,
        }
        if decision.action is Action.RENEW:  # only a materialization tells rivers which inputs it now shows
            result = self._ledger.written(name, {"reason": _NOT_WRITTEN, **metadata})
        else:
            result = self._ledger.untouched(name, metadata[_KEY], metadata)
        self._run.versions[name] = result.data_version
        self._succeeded.add(name)
        self.step.earlier.settled.add(name)
        key, recipe = case.recipe.unique_id, case.recipe
        about: dict[str, Any] = {
            "name": recipe.label,
            "resource_type": key.partition(".")[0],
            "relation": recipe.relation,
        }
        self.results.append(DbtResult(unique_id=key, status="reused", message=decision.reason, **about))
        return result

    def _case(self, name: str) -> Case:
        return self._situation.cases[self.step.definition.outputs[name].unique_id]

    def _why_held_up(self, case: Case) -> str:
        cases = self._situation.cases
        if failed := [test for test in self._heard.tests_of(case) if test.failed]:
            return f"the test {failed[0].name} failed: {failed[0].message}"
        parents = (cases[key].name for key in case.reads if key in cases)
        if not self._heard.has_passed(case) or not all(name in self._succeeded for name in parents):
            return "skipped: something upstream of it failed"
        return ""

    def _write_notes(self) -> None:
        cases = [self._case(name) for name in self._to_note]
        after = self._cases.versions({key for case in cases for key in (*case.inputs, *case.test_inputs)})
        written_here = {case.recipe.unique_id for case in cases}

        def read_by_dbt(before: reuse.Versions) -> reuse.Versions:
            return {key: after[key] if key in written_here or after[key] == before[key] else None for key in before}

        journal = kit.Journal(self.step.context)
        for case in cases:
            note = self._note(case, read_by_dbt(case.inputs), read_by_dbt(case.test_inputs))
            self._writers.note(case.name, case.recipe.relation)
            journal.write(case.name, NOTE, reuse.noted(case, self._decisions[case.name], note).as_json())

    def _note(self, case: Case, inputs: reuse.Versions, test_inputs: reuse.Versions) -> Note:
        situation, version = self._situation, self._to_note[case.name]
        if case.note and self._decisions[case.name].action is not Action.BUILD:
            kept, doubt = case.note.builds[situation.partition], case.note.doubt
        else:  # a run's vars can make a model append
            appends = case.recipe.appends or self.step.definition.outputs[case.name].appends
            kept, doubt = None, self._heard.doubt(situation.recipes, case, version, appends=appends)
        builds = {situation.partition: self._heard.build(situation, case, test_inputs, kept)}
        return Note(version, case.code, case.recipe.parents, inputs, self._ledger.masker.mask(doubt), builds)


def _unseen(situation: Situation, parse: Parse) -> dict[str, Decision]:
    """The decisions that still hang on a look."""
    hoped = reuse.decide(situation, {})
    return {
        key: each for key, each in hoped.items() if reuse.needs_look(each) and not _look(situation.cases[key], parse)
    }


def _look(case: Case, parse: Parse) -> Look | None:
    """A look is out of date once the output or an input was written: that can change its SQL, or drop a view."""
    state, look = parse.looks.get(case.recipe.unique_id, (None, None))
    return look if state == _state(case) else None


def _state(case: Case) -> object:
    return case.note and case.note.version, case.inputs, case.test_inputs


def _tables(test: Recipe) -> Iterable[str]:
    return (key for key in test.parents if not key.startswith("source."))
