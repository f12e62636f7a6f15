"""Runs a plan: expands its wildcards, shares its loads out over processes, and follows their logs."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Generator, Iterator, Mapping, Sequence

import rivers_integration_kit as kit
from rivers_sling.compat import wordings
from rivers_sling.errors import SlingError
from rivers_sling.plan import duckdb, order, refusals
from rivers_sling.plan.loads import Load
from rivers_sling.plan.plan import Plan
from rivers_sling.results.events import LogReader, Message, Outcome, message_of
from rivers_sling.results.metadata import metadata_of
from rivers_sling.results.verdicts import Verdicts
from rivers_sling.run import probes
from rivers_sling.run.api import Fetch
from rivers_sling.run.command import Command, Lane
from rivers_sling.run.destination import Target
from rivers_sling.run.gaps import Gaps
from rivers_sling.run.inspection import Inspection
from rivers_sling.run.leftovers import leftovers
from rivers_sling.run.locks import holding_files, holding_targets
from rivers_sling.run.scratch import Scratch

_ONE_READER_AT_A_TIME = ("", "duckdb", "ducklake", "ftp", "sftp")


@dataclasses.dataclass
class Run:
    """One run of a replication.

    Attributes:
        plan: What to load.
        outputs: The output of each selected stream, by the stream's key.
        command: Starts the processes.
        ledger: Gets the results.
        journal: Keeps notes for later runs.
        max_processes: How many may run at once.
        is_shared: Each output is a step of its own, so nothing that is wrong with one may fail another.
        discovered: The tables of each wildcard that have outputs of their own, so that it stands only for newer ones.
        refreshed: The tables that the step's action has loaded so far. This run adds its own.
    """

    plan: Plan
    outputs: Mapping[str, str]
    command: Command
    ledger: kit.Ledger
    journal: kit.Journal
    max_processes: int
    is_shared: bool
    discovered: Mapping[str, Sequence[str]]
    refreshed: list[str]

    def __post_init__(self) -> None:
        self.route = self.plan.route
        self._late: kit.ToolTimeout | None = None
        self._staged: set[str] = set()
        self._endpoints: dict[str, str] = {}
        self._target = Target(self.route.target, self.command, self.ledger.log)

    def results(self) -> Iterator[kit.Result]:
        route, plan = self.route, self.plan
        if plan.is_on("SLING_DRY_RUN"):
            for output in self.outputs.values():
                self.ledger.failed(
                    output, "SLING_DRY_RUN is set, so Sling would load nothing", retry=False, changed=False
                )
            return
        selected = self._without(plan.refused, set(self.outputs))
        self.command.set_up(route.source, route.target)
        everything, expanded = yield from self._expand(selected)
        selected = self._without(refusals.collisions(everything, selected, route, refreshes=plan.refreshes), selected)
        selected = self._without_second_refresh(everything, selected)
        loads = order.with_safe_staging([load for load in everything if load.stream in selected], everything, route)
        # A file that is empty or cut off is more often a fault than news, so it must not empty its table.
        if route.source.is_database and (not route.target.is_files or all(load.replaces for load in loads)):
            self.command.default("SLING_ALLOW_EMPTY", "true")
        with_hooks = {load.stream for load in loads if plan.config.get("hooks")}
        if fetch := Fetch(loads, plan, self.command, self._target) if route.source.type == "api" else None:
            loads, plan, route = fetch.loads, fetch.plan, fetch.plan.route
            self.plan, self.route = plan, route
            self._endpoints = {load.name: load.endpoint for load in loads}
        if self._can_stage(loads):
            self._staged = {load.name for load in loads if duckdb.can_stage(load, route)}
        self._verdicts = Verdicts(self.ledger, self.outputs, loads, expanded, self.discovered, plan)
        self._owners = {load.name: self.outputs[load.stream] for load in loads}
        self._gaps = Gaps(self.journal, self._owners, route, self._target)
        unsafe = with_hooks | {load.stream for load in loads if load.appends or load.runs_own_code}
        self.ledger.repeatable(output for stream, output in self.outputs.items() if stream not in unsafe)
        try:
            with (
                holding_targets(loads, route, self.ledger.log),
                contextlib.closing(self._rounds(loads, fetch)) as outcomes,
            ):
                self.ledger.has_locks()
                for outcome in outcomes:
                    self._gaps.settle(outcome)
                    for result in self._verdicts.add(outcome):
                        if plan.refreshes:
                            output = self._owners[outcome.name]
                            self.refreshed += [self._place(one) for one in loads if self._owners[one.name] == output]
                        yield result
            if self._late and not self.is_shared:
                raise self._late
        except kit.ToolTimeout:
            self._verdicts.abandon()
            raise

    def _without(self, refused: Mapping[str, str], selected: set[str]) -> set[str]:
        for stream, reason in refused.items():
            if not self.is_shared:
                raise ValueError(reason)
            self.ledger.failed(self.outputs[stream], reason, retry=False, changed=False)
        return selected - refused.keys()

    def _without_second_refresh(self, loads: Sequence[Load], selected: set[str]) -> set[str]:
        """A body may fill one table by several calls, and each would wipe the rows of the one before."""
        again = {load.stream: load for load in loads if load.is_refreshed and self._place(load) in self.refreshed}
        for stream in sorted(selected & again.keys()):
            reason = (
                f"The step loads {again[stream].destination(self.route)} more than once, and it now has only the rows "
                "of the first load. To add the others, drop it and materialize the asset."
            )
            self.ledger.failed(self.outputs[stream], reason, bad_data=True, retry=False, changed=False)
        return selected - again.keys()

    def _place(self, load: Load) -> str:
        return f"{self.route.target.reach}/{load.destination(self.route)}"

    def _expand(self, selected: set[str]) -> Generator[kit.Result, None, tuple[list[Load], set[str]]]:
        """Returns the enabled loads, with one for each match in place of a wildcard, and the keys of the wildcards."""
        patterns = {load.stream: load for load in self.plan.loads if probes.is_wildcard(load)}
        found: dict[str, list[str]] = {}
        problem = None
        if not selected.isdisjoint(patterns):
            try:
                with holding_files(self.route.source, log=self.ledger.log):
                    found = probes.matches(self.plan, selected, self.command)
            except SlingError as error:
                problem = f"its matches could not be listed: {error}"
        for stream in (stream for stream in patterns if stream in selected):
            output, is_rest = self.outputs[stream], stream in self.discovered and not problem
            tables = [*self.discovered.get(stream, ()), *found.get(stream, ())]
            if is_rest and (
                stale := leftovers(patterns[stream], tables, output, self.plan, self.journal, self._target)
            ):
                found[stream] = []
                self.ledger.failed(output, stale, retry=False, changed=False)
            elif is_rest and found[stream]:
                self.ledger.log_of(output).warning(
                    f"{', '.join(found[stream])} appeared after {stream} was discovered. This step loads each of them "
                    "until you discover the tables again."
                )
            elif is_rest:  # a load that found nothing new; as an observation it would stay missing for ever
                metadata = metadata_of(stream, [], is_wildcard=True, to_files=self.route.target.is_files)
                yield self.ledger.written(output, metadata | {"sling/rows_written": 0}, rows_written=0, changed=False)
            elif not found.get(stream):
                why = problem or "it matches no table or file that another stream has not taken"
                self.ledger.failed(output, f"{patterns[stream].name}: {why}", changed=False)
        arrange = list if self.route.source.type == "api" or self.plan.why_undivided(self.plan.loads) else sorted
        loads = [
            dataclasses.replace(load, name=name)
            for load in self.plan.loads
            if load.stream in selected or not load.settings.get("disabled")
            for name in (arrange(found.get(load.stream, ())) if load.stream in patterns else [load.name])
        ]
        return loads, set(patterns)

    def _can_stage(self, loads: Sequence[Load]) -> bool:
        target = self.route.target
        is_writable_file = target.type == "duckdb" and target.file and not target.options.get("read_only")
        return bool(is_writable_file) and not self.plan.why_undivided(loads)

    def _rounds(self, loads: Sequence[Load], fetch: Fetch | None) -> Generator[Outcome, None, None]:
        if fetch:
            loads, failures = fetch.run(functools.partial(self._show, is_labelled=False))
            yield from failures
        if self.plan.why_undivided(loads):
            rounds = [list(loads)] if loads else []
        else:
            rounds = order.in_rounds(loads, self._staged, self.route)
        if len(rounds) > 1 and (why := order.why_in_order(loads, self.route)):
            self.ledger.log.info(f"Running the streams one after another: {why}.")
        for loads in rounds:
            if self._late and not self.is_shared:
                return
            yield from self._round(loads, is_staged=loads[0].name in self._staged)

    def _round(self, loads: Sequence[Load], *, is_staged: bool) -> Iterator[Outcome]:
        route, log = self.route, self.ledger.log
        refused = self._gaps.begin(loads, is_staged=is_staged)
        yield from (Outcome(name, why) for name, why in refused.items())
        if not (loads := [load for load in loads if load.name not in refused]):
            return
        why = self._why_one_process(loads)
        seen = Inspection(
            loads, self.plan, self.command, log, self.max_processes, self.journal, self._owners, staged=is_staged
        )
        self._verdicts.columns |= seen.columns
        yield from (Outcome(name, error) for name, error in seen.errors.items())
        if len(loads) > 1 and (why := why or (None if is_staged else seen.facts.why_in_order(loads, route))):
            log.info(f"Running the streams one after another: {why}.")
        width = 1 if why else self.max_processes
        shares = order.deal(seen.loads, width)
        if not shares:
            return
        if not is_staged:
            yield from seen.ties.recounted(self._load_directly(shares))
            return
        scratch = Scratch(shares, route, self.command, log)
        try:
            lanes = scratch.lanes()
        except SlingError as error:
            yield from (Outcome(load.name, str(error)) for load in seen.loads)
            return
        with holding_files(route.source, log=log):
            outcomes = {outcome.name: outcome for outcome in self._load(lanes)}
        ended = [outcomes[load.name] for load in seen.loads]
        # The target has seen nothing of these.
        yield from (Outcome(one.name, one.error, one.skipped) for one in ended if one.error or one.skipped)
        if finished := [one for one in ended if not (one.error or one.skipped)]:
            yield from scratch.transfer(finished)

    def _load_directly(self, shares: Sequence[Sequence[Load]]) -> Iterator[Outcome]:
        real = {load.name: load.real_object for share in shares for load in share}
        with holding_files(self.route.source, self.route.target, log=self.ledger.log):
            for outcome in self._load([Lane(share, {}) for share in shares]):
                yield dataclasses.replace(outcome, object=real[outcome.name] or outcome.object)

    def _why_one_process(self, loads: Sequence[Load]) -> str | None:
        if self.max_processes == 1:
            return "max_processes is 1"
        if self.route.source.type in _ONE_READER_AT_A_TIME:
            return f"the source is {self.route.source.type or 'of a type that only Sling knows'}"
        return self.plan.why_undivided(loads) or order.why_in_order(loads, self.route)

    def _load(self, lanes: Sequence[Lane]) -> Iterator[Outcome]:
        """Run the lanes. A stream that failed through no fault of its own has written nothing, and goes second."""
        is_undivided = self.plan.why_undivided([load for lane in lanes for load in lane.loads])
        keeps_apart = self.is_shared and not is_undivided
        # A step's limits are not for sharing.
        first = self._one_by_one(lanes) if keeps_apart and self.command.has_limits else self._follow(lanes)
        crowded = {load.name for lane in lanes if len(lane.loads) > 1 and keeps_apart for load in lane.loads}
        again: set[str] = set()
        for outcome in first:
            was_held_up = outcome.name in crowded and outcome.error and not outcome.parts_started
            if (outcome.lost_race and not is_undivided and (self.is_shared or not self._late)) or was_held_up:
                again.add(outcome.name)
            else:
                yield outcome
        yield from self._one_by_one([Lane([one for one in loads if one.name in again], env) for loads, env in lanes])

    def _one_by_one(self, lanes: Sequence[Lane]) -> Iterator[Outcome]:
        """Give each load a process of its own: first the first of every lane, and so on."""
        for turn in range(max(len(lane.loads) for lane in lanes)):
            yield from self._follow([Lane([loads[turn]], env) for loads, env in lanes if turn < len(loads)])

    def _follow(self, lanes: Sequence[Lane]) -> Iterator[Outcome]:
        """Run one Sling process for each lane, all at once."""
        plan = self.plan
        readers = {
            self.command.replication(plan.replication_of(loads), env): LogReader(
                [load.name for load in loads],
                self.command.version,
                held={load.name for load in loads if load.ends_late or plan.config.get("hooks")},
                may_skip={load.name for load in loads if load.target_options.get("ignore_existing")},
                in_order=not plan.is_threaded,
            )
            for loads, env in lanes
        }
        with contextlib.closing(kit.interleave(list(readers), together=False)) as lines:
            for line in lines:
                reader, message = readers[line.process], message_of(line.raw)
                outcome = reader.read(message, time.monotonic())
                if reader.stream and reader.stream not in self._staged and message.text.startswith(wordings.STREAMING):
                    self._verdicts.writing(reader.stream)  # now, in case this run is killed
                if not reader.is_quoting_us:
                    self._show(message, reader.stream, is_labelled=len(readers) > 1)
                if outcome:
                    yield outcome
        for process, reader in readers.items():
            late = process.timed_out
            self._late = late or self._late
            outcomes, problem = reader.finish(process.returncode), str(late) if late else reader.problem
            if self.is_shared and problem and any(outcome.error for outcome in outcomes):
                for outcome in outcomes:
                    outcome.error = outcome.error and f"{outcome.error}\n{problem}"
            elif reader.problem and not late:
                self.ledger.problem(reader.problem)
            yield from outcomes

    def _show(self, message: Message, stream: str, *, is_labelled: bool) -> None:
        if message.text:
            log = self.ledger.log_of(self._owners[stream]) if stream else self.ledger.log
            label = self._endpoints.get(stream, stream)
            log.log(
                message.level,
                f"[{label}] {message.text}" if is_labelled and message.is_record and stream else message.text,
            )
