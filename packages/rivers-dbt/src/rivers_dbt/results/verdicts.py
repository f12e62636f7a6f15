"""Turns dbt's results into a verdict on each output."""

import logging
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Literal

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import BUILT, OUTPUT_TYPES
from rivers_dbt.compat.versions import RELEASES
from rivers_dbt.definition.step import Output
from rivers_dbt.plan.regrouping import Standing
from rivers_dbt.results.events import DbtResult, Described, Planned, Progress, Raised, Started, Unreported
from rivers_dbt.results.metadata import metadata_of

# What dbt says, as a success, of a clone that exists and of a materialized view that it would not change.
_LEFT_ALONE = re.compile(r"No-op$|skip ")
# PostgreSQL's tags. A count of 0 alone is also what a table gives that was rebuilt empty.
_NO_ROW = ("INSERT 0 0", "MERGE 0")
_TEST_STATUSES: dict[str, Literal["pass", "warn", "fail", "skipped", "error"]] = {
    "pass": "pass",
    "warn": "warn",
    "fail": "fail",
    "skipped": "skipped",
}


class Verdicts:
    """Follows one command. An output is materialized once it is built, described, and through its tests.

    Args:
        outputs: The run's outputs, by name.
        writes: The command's successes mean that data was written.
        runs_tests: The command runs an output's tests after it has built it.
        describes: A `Described` follows each success.

    Attributes:
        results: The last word on each node so far, by unique id.
        unrecorded: The outputs that were built, but have no materialization.
        edited: The unique ids of the outputs whose code is not the code that was loaded.
        spoilers: For each output with bad data, by name, the unique ids of the nodes whose failure says so.
        passes: The unique ids of the data tests that passed.
    """

    def __init__(
        self, ledger: kit.Ledger, outputs: Mapping[str, Output], *, writes: bool, runs_tests: bool, describes: bool
    ) -> None:
        self.results: dict[str, DbtResult] = {}
        self.unrecorded: dict[str, DbtResult] = {}
        self.edited: set[str] = set()
        self.spoilers: dict[str, set[str]] = {}
        self.passes: set[str] = set()
        self.planned = Planned()
        self.invocation_id = ""
        self._ledger, self._outputs = ledger, outputs
        self._names = {output.unique_id: name for name, output in outputs.items()}
        self._writes, self._runs_tests, self._describes = writes, runs_tests, describes
        self._described: dict[str, Described] = {}
        self._raised: dict[str, list[str]] = {}
        self._awaited: dict[str, set[str]] = {}
        self._tests: dict[str, dict[str, str]] = {}
        self._failed: set[str] = set()
        self._recorded: set[str] = set()
        self._started: set[str] = set()
        self._unowned: dict[str, DbtResult] = {}  # failures of other nodes than the outputs and their tests
        self._explanations: dict[str, list[str]] = {}
        self._warned_of_place = False
        self._early: list[Progress] | None = []  # what came before the plan
        self._missed_a_result = False
        self.version = "(version unknown)"

    @property
    def built(self) -> set[str]:
        return {key for key, result in self.results.items() if result.status in BUILT}

    def untested(self, due: Iterable[str]) -> list[str]:
        """The outputs that dbt built and left with a test to run, and those of `due` that it may have been building."""
        keys = {key for key in self.built if self._awaited.get(key)}
        running = {self._outputs[name].unique_id for name in due} - self.results.keys()
        keys |= running if "" in self._started else running & self._started
        return [name for name, each in self._outputs.items() if each.unique_id in keys and name not in self.spoilers]

    def is_recorded(self, name: str) -> bool:
        return self._outputs[name].unique_id in self._recorded

    def is_tested(self, name: str) -> bool:
        return self._outputs[name].unique_id in self._tests

    def log_of(self, unique_id: str) -> list[logging.Logger]:
        """The logs of the steps that a node's messages concern."""
        keys = self._owners(unique_id) if unique_id in self.planned.tests else [unique_id]
        logs = [self._ledger.log_of(self._names[key]) for key in keys if key in self._names]
        return list(dict.fromkeys(logs)) or [self._ledger.log]

    def hear(self, event: Progress) -> Iterator[kit.Result]:
        if self._early is not None and not isinstance(event, Planned):
            self._early.append(event)  # without the plan, nothing says which tests an output must wait for
            return
        match event:
            case Planned():
                self.planned = event
                for key in event.tests if self._runs_tests else ():
                    for owner in self._owners(key) if key.startswith("test.") else ():  # unit tests come first
                        self._awaited.setdefault(owner, set()).add(key)
                early, self._early = self._early or [], None
                for each in early:
                    yield from self.hear(each)
            case Unreported():
                self._missed_a_result = True
            case Started():
                self._started.add(event.unique_id)
            case Raised():
                self._raised.setdefault(event.unique_id, []).append(event.message)
            case Described():
                self._described[event.unique_id] = event
                yield from self._release([event.unique_id])
            # Each batch is reported under its model's id, so only the final results tell how the model did.
            case DbtResult() if event.unique_id in self.planned.batched:
                self._started.add(event.unique_id)
            case DbtResult() if event.resource_type != "source":
                yield from self._release(self._judge(event))

    def explain(self, unique_id: str, text: str) -> None:
        """Add to the error of a node that has failed. Call it before `conclude`."""
        if unique_id in self._unowned:
            self._explanations.setdefault(unique_id, []).append(text)
            return
        for key in self._owners(unique_id) if unique_id in self.planned.tests else {unique_id} & self._names.keys():
            self._ledger.failed(self._names[key], text, changed=False)

    def conclude(self, final: list[DbtResult] | None) -> Iterator[kit.Result]:
        """Take the further results that dbt wrote at its end. None means that it did not get there."""
        ran_nodes = self._early or any(result.resource_type in (*OUTPUT_TYPES, "test") for result in final or ())
        if self._early is not None and ran_nodes:
            yield from self._hear_without_a_plan()
        started = self._may_have_started(final)
        for key in started - {result.unique_id for result in final or () if result.status != "skipped"}:
            if key not in self.results or (final is None and self.results[key].failed):
                self._may_have_appended(key, "dbt stopped while it was building this, so ")
        for result in final or ():
            if result.unique_id not in self.results:
                self._judge(result, ran=result.status != "skipped")
        for key in (started & self.planned.batched) - self.results.keys():
            why = "".join(f": {message}" for message in dict.fromkeys(self._raised.get(key, ())))
            self._fail(key, f"dbt stopped before it had confirmed all its batches{why}", spoiler=self._if_written(key))
        if final is None and self._missed_a_result:
            self._distrust_untested(started)
        self._describes = False
        if final is not None and not self.planned.exact:
            self._awaited = {key: tests & self.results.keys() for key, tests in self._awaited.items()}
        yield from self._release(list(self.unrecorded))
        for key in self.unrecorded:
            if key not in self._failed:
                self._fail(key, "dbt built it, but stopped before its tests had finished")
            if self._outputs[self._names[key]].appends:
                self._fail(key, "its new rows are in the table", retry=False)
        self._explain_skips()

    def fail(self, name: str, reason: str) -> None:
        self._fail(self._outputs[name].unique_id, reason)

    def refuse(self, name: str, reason: str) -> None:
        """The command will not build this output after all."""
        self._fail(self._outputs[name].unique_id, reason, retry=False)
        self.forget({name})

    def standings(self) -> dict[str, Standing]:
        """By name, for a command that broke off."""
        running = self._started - self.results.keys()
        running |= {owner for key in running & self.planned.tests.keys() for owner in self._owners(key)}
        in_doubt = "" in self._started or self._missed_a_result or bool(self._early)

        def standing(key: str) -> Standing:
            if in_doubt or key in self._recorded or key in self._failed:
                return Standing.SETTLED
            if key in running:
                return Standing.RUNNING
            return Standing.BUILT if key in self.results else Standing.WAITING

        return {name: standing(key) for key, name in self._names.items()}

    def forget(self, names: Container[str]) -> None:
        """Another command will give the verdict on these outputs."""
        self._names = {key: name for key, name in self._names.items() if name not in names}
        self.unrecorded = {key: result for key, result in self.unrecorded.items() if key in self._names}

    def owed_tests(self) -> dict[str, list[str]]:
        """By unique id, the fqn of each data test that was to run and did not pass."""
        settled = {key for key, result in self.results.items() if result.status in ("pass", "warn")}
        owed = (self.planned.tests if self.planned.exact else self.results).keys() - settled
        return {key: test.fqn for key, test in self.planned.tests.items() if key in owed and key.startswith("test.")}

    def _hear_without_a_plan(self) -> Iterator[kit.Result]:
        for key in self._names:
            self._lapse(key, "tell whether this has passed its tests", spoiler=self._if_written(key))
        yield from self.hear(Planned())

    def _lapse(self, key: str, promise: str, *, spoiler: str = "") -> None:
        reason = str(kit.TestedVersions("dbt-core", RELEASES).lapsed(promise, self.version))
        self._fail(key, reason, spoiler=spoiler, retry=False)

    def _if_written(self, key: str) -> str:
        return key if self._writes else ""

    def _explain_skips(self) -> None:
        """Give the failure of a source's test, an ephemeral model or a function to the outputs that it held up."""
        skipped = [key for key in self._names if key in self.results and self.results[key].status == "skipped"]
        for culprit, result in self._unowned.items():
            reason = _reason(result) if culprit in self.planned.tests else f"{result.name}: {_reason(result)}"
            reason = "; ".join([reason, *self._explanations.get(culprit, ())])
            about = {culprit, *result.tested}
            held_up = [key for key in skipped if not about.isdisjoint(self._outputs[self._names[key]].reads)]
            for key in held_up:
                self._fail(key, reason)
            if not held_up:
                self._ledger.problem(f"- {reason}")

    def _distrust_untested(self, started: set[str]) -> None:
        for test_id in self.planned.tests.keys() - self.results.keys():
            for key in self._owners(test_id) if test_id.startswith("test.") else ():
                if key in started or not self._writes:
                    self._fail(key, "a test of it may have failed: dbt stopped before it could say", spoiler=test_id)

    def _judge(self, result: DbtResult, *, ran: bool = True) -> list[str]:
        """Note a result, and return the outputs that it may have completed."""
        key, test = result.unique_id, self.planned.tests.get(result.unique_id)
        message = "; ".join(dict.fromkeys(self._raised.get(key, ()))) if result.failed_batches else ""
        changes = {
            "message": self._ledger.masker.mask(message or result.message),
            "tested": () if not test else (test.attached,) if test.attached else tuple(test.parents),
        }
        result = self.results[key] = result.model_copy(update=changes)
        if test:
            return self._judge_test(result, ran)
        if result.failed or (result.status == "skipped" and result.resource_type != "exposure"):
            if key in self._names:
                is_half_built = result.status == "partial success"
                if result.failed or key not in self._failed:  # or its own unit test has held it back
                    self._fail(key, _reason(result), spoiler=self._if_written(key) if is_half_built else "")
                if result.failed and self._outputs[self._names[key]].fails_late:
                    self._may_have_appended(key)
            else:
                self._unowned[key] = result
        elif result.status == "success" and _LEFT_ALONE.match(result.message):
            return []
        elif self._writes and result.status in BUILT and key in self._names:
            self.unrecorded[key] = result
            self._check_place(result)
            if self._outputs[self._names[key]].appends and self._started.isdisjoint((key, "")):
                self._lapse(key, "tell when a model starts to append, which a safe retry needs")
        elif self._writes and self._names and result.resource_type in ("model", "seed", "snapshot"):
            self._ledger.log.warning(f"dbt built {key}, which is not an output of this run. It is not recorded.")
        return [key]

    def _may_have_started(self, final: list[DbtResult] | None) -> set[str]:
        """The outputs that dbt began. A start that names no node can be that of any."""
        if "" not in self._started:
            return self._started & self._names.keys()
        # A skip has a message when --fail-fast caused it, which also cancels running nodes.
        never_ran = {each.unique_id for each in final or () if each.status == "skipped" and not each.message}
        selected = self._names.keys() if final is None else {each.unique_id for each in final} - never_ran
        return (self._started | selected) & self._names.keys()

    def _may_have_appended(self, key: str, why: str = "") -> None:
        if self._writes and self._outputs[self._names[key]].appends:
            self._fail(key, f"{why}its new rows may be in the table", retry=False)

    def _check_place(self, result: DbtResult) -> None:
        expected = self._outputs[self._names[result.unique_id]].relation
        if result.relation not in (None, expected) and not self._warned_of_place:
            self._warned_of_place = True
            self._ledger.log.warning(
                f"dbt built {result.relation}, but the asset's metadata says {expected}. Assets that read it through "
                "an IO handler will look there. Give the DbtProject the same profile and target as this command."
            )

    def _judge_test(self, result: DbtResult, ran: bool) -> list[str]:
        owners = self._owners(result.unique_id)
        # A test on a source or an ephemeral model is shown on the first output that reads that.
        readers = (key for key, name in self._names.items() if set(result.tested) & set(self._outputs[name].reads))
        if shown_on := next(iter(owners), None) or next(readers, None):
            status = _TEST_STATUSES.get(result.status, "error")
            self._ledger.tested(self._names[shown_on], [kit.TestResult(result.name, status, result.failures)])
        if result.status in ("pass", "warn"):
            self.passes.add(result.unique_id)
        for owner in owners:
            self._tests.setdefault(owner, {})[result.name] = result.status
            if ran:
                self._awaited.get(owner, set()).discard(result.unique_id)
            if result.failed:
                self._fail(owner, _reason(result), spoiler=result.unique_id if result.resource_type == "test" else "")
            if (
                self._writes
                and result.status == "fail"
                and result.unique_id in self._outputs[self._names[owner]].key_tests
            ):
                self._fail(owner, "a retry would insert its rows with a null key again", retry=False)
        if result.failed and not owners:
            self._unowned[result.unique_id] = result
        return owners

    def _owners(self, test_id: str) -> list[str]:
        """The outputs that answer for a test: the one that declares it, or else all that it reads."""
        test = self.planned.tests[test_id]
        return [test.attached] if test.attached in self._names else [key for key in test.parents if key in self._names]

    def _fail(self, key: str, reason: str, *, spoiler: str = "", retry: bool = True) -> None:
        """`spoiler` is the node whose failure shows that the output holds bad data, if it does."""
        name = self._names[key]
        self._failed.add(key)
        if spoiler:
            self.spoilers.setdefault(name, set()).add(spoiler)
        has_run = key in self.results and self.results[key].status != "skipped"
        changed = has_run or not self._started.isdisjoint((key, "")) or bool(self._early)
        edited = changed and key in self.edited
        self._ledger.failed(name, reason, bad_data=bool(spoiler), retry=retry, changed=changed, edited=edited)

    def _release(self, keys: Iterable[str]) -> Iterator[kit.Result]:
        for key in keys:
            waits = self._awaited.get(key) or (self._describes and key not in self._described)
            if key in self.unrecorded and key not in self._failed and not waits:
                result, about = self.unrecorded.pop(key), self._described.pop(key, Described(key, []))
                metadata = metadata_of(result, about, self._tests.get(key), self.invocation_id, self._ledger.masker)
                name = self._names[key]
                self._recorded.add(key)
                yield self._ledger.written(
                    name,
                    metadata,
                    rows_written=result.rows_affected,
                    columns=None if about.is_declared else about.columns,
                    changed=not (self._outputs[name].only_adds and (about.kept_its_rows or result.message in _NO_ROW)),
                    edited=key in self.edited,
                )


def _reason(result: DbtResult) -> str:
    if result.resource_type in ("test", "unit_test"):
        nodes = ", ".join(key.split(".", 2)[-1] for key in result.tested)
        rows = "" if result.failures is None else f" with {result.failures} failing row{'s' * (result.failures != 1)}"
        verb = "failed" if result.status == "fail" else "could not run"
        return f"the test {result.name}{f' on {nodes}' if nodes else ''} {verb}{rows}: {result.message}".rstrip(": ")
    if result.failed_batches:
        batches = ", ".join(f"{start:%Y-%m-%d %H:%M}".removesuffix(" 00:00") for start, _ in result.failed_batches)
        return f"{result.status}, these batches are not built: {batches}: {result.message}"
    if result.status == "skipped":
        return f"skipped: {result.message or 'something upstream of it failed'}"
    if result.resource_type == "source" and result.max_loaded_at:
        return f"the source is stale: its newest row is from {result.max_loaded_at.isoformat(' ', 'seconds')}"
    return result.message or result.status
