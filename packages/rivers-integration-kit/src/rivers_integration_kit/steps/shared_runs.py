"""A step for each output, where the steps that are ready together share one command of the tool.

rivers runs the async steps of a level at once, in the run's process. Each joins a queue, and a thread runs one command
after the other for whoever waits in it.
"""

import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Unpack

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError
from rivers_integration_kit.process.iteration import Stopped, stop_on
from rivers_integration_kit.steps.account import Account, Failure, account_of
from rivers_integration_kit.steps.actions import Offers
from rivers_integration_kit.steps.multi_asset import multi_asset, taking
from rivers_integration_kit.steps.options import StepOptions
from rivers_integration_kit.tables.partitions import partitions_of

Command = Callable[[host.Context, Any], Iterable[Any]]

# How long to wait for another step of the level. A pool, the executor or a failure upstream may keep it away.
_QUIET, _LONGEST_WAIT = 0.1, 2.0


def shared_steps(
    outputs: Iterable[rs.AssetDef | Sequence[rs.AssetDef]],
    command: Command,
    *,
    resource_key: str | None,
    config: type | None = None,
    options_for: Callable[[str], StepOptions] | None = None,
    offers: Offers = (),
    **options: Unpack[StepOptions],
) -> list[rs.MultiAsset]:
    """Build one step for each output. Those of one run that are ready together share one call of `command`.

    Each step keeps its own result, error, retries, pools and gate. Calls for one run never overlap.

    Args:
        outputs: The outputs. Each step takes the name of its own. A list of them is one step, named after the first.
        command: Given a context and the resource, yields a result for each name in `context.output_selection`. It
            runs in a thread of the run's process. With a `Ledger`, each step gets only its own failure, and
            `ledger.log_of(name)` is its log. `context.log` is the log of the first step.
        resource_key: The name of the resource in the repository, if the command needs one.
        config: The class of `context.config`. Only steps with equal config and partition share.
        options_for: Given a step's name, returns options for it alone.
        offers: The actions that the command can run.
        options: Go to `multi_asset`.
    """
    if "name" in options:
        raise ValueError("Each step is named after its output, so name= has no meaning here. Use an asset_def_fn.")
    groups = [[each] if isinstance(each, rs.AssetDef) else list(each) for each in outputs]
    family = Family([output.name or "" for group in groups for output in group], command)
    context_type: Any = rs.AssetExecutionContext

    def step(group: list[rs.AssetDef]) -> rs.MultiAsset:
        name = group[0].name or ""

        async def body(context: host.Context, resource: Any = None) -> AsyncIterator[Any]:
            async with contextlib.aclosing(family.join(Member(name, context, resource))) as results:
                async for result in results:
                    yield result

        taking(body, *filter(None, [resource_key]), context=context_type[config] if config else context_type)
        own: StepOptions = {**options, **(options_for(name) if options_for else {})}
        return multi_asset(body, group, name=name, offers=offers, **own)

    return [step(group) for group in groups]


def steps_follow(context: host.Context) -> bool:
    """In a command of `shared_steps`, whether the run has a later level of those steps. A failure can still skip it."""
    batch = account_of(context)
    if not (isinstance(batch, _Batch) and context.run_id):
        return False
    return host.on_run(context, _has_later_level, context.output_selection[0], batch.family)


class Member:
    """One attempt of one step. Its `end` is a future of its error, if it has one."""

    def __init__(self, name: str, context: host.Context, resource: Any) -> None:
        account = account_of(context)
        assert account
        self.name, self.context, self.resource, self.account = name, context, resource, account
        self.variables = contextvars.copy_context()  # rivers tells the steps' logs apart by them
        self.outputs = context.output_selection
        self.settings = context.config, partitions_of(context)
        self.results: dict[str, Any] = {}
        self.end: Future[BaseException | None] = Future()
        self.end.set_running_or_notify_cancel()
        self.is_cancelled = False
        self.batch: _Batch | None = None

    @property
    def is_waiting(self) -> bool:
        return not (self.is_cancelled or self.end.done())

    @property
    def is_finished(self) -> bool:
        """An observation does not count, because the command may go on to write the output."""
        return all(name in self.results and not self.account.holds(self.results[name]) for name in self.outputs)


class Family:
    """The steps of one call of `shared_steps`."""

    def __init__(self, names: Collection[str], command: Command) -> None:
        self._names, self._command = frozenset(names), command
        self._changed = threading.Condition()
        self._queues: dict[str | None, _Queue] = {}

    async def join(self, member: Member) -> Any:
        import asyncio

        run_id = member.context.run_id
        with self._changed:
            if not (queue := self._queues.get(run_id)):
                queue = self._queues[run_id] = _Queue()
                threading.Thread(target=self._serve, args=(run_id, queue), daemon=True).start()
            if member.outputs[0] not in queue.level:  # the queue of the level before may not have closed yet
                queue.expect(self._level_of(member))
            queue.add(member)
            if queue.is_complete:
                self._changed.notify_all()
        try:
            error = await asyncio.wrap_future(member.end)
        except asyncio.CancelledError:
            with self._changed:
                member.is_cancelled = True
            if member.batch and member.batch.stop_if_deserted():
                await asyncio.shield(asyncio.wrap_future(member.batch.ended))
            raise
        for result in member.results.values():
            yield result
        if error:
            raise error

    def _level_of(self, member: Member) -> set[str]:
        return (
            host.on_run(member.context, _same_level, member.outputs[0], self._names) if member.context.run_id else set()
        )

    def _gather(self, queue: "_Queue") -> None:
        """Wait while steps keep coming, or while this process is so busy that rivers may still be starting them."""
        last_arrival = time.monotonic()
        while not queue.is_complete:
            count, cpu_time = len(queue.members), time.process_time()
            self._changed.wait_for(lambda: queue.is_complete, _QUIET)  # other runs notify too
            if len(queue.members) > count:
                last_arrival = time.monotonic()
            elif time.monotonic() - last_arrival > _LONGEST_WAIT or _is_idle(time.process_time() - cpu_time):
                return

    def _serve(self, run_id: str | None, queue: "_Queue") -> None:
        while True:
            with self._changed:
                self._gather(queue)
                members = queue.take()
                batch = _Batch(members, self._names) if members else None
            if batch:
                batch.members[0].variables.copy().run(batch.run, self._command)
            with self._changed:
                if not queue.members:
                    del self._queues[run_id]
                    return


def _is_idle(cpu_time: float) -> bool:
    """A process that waits for a core uses little CPU too. Linux tells: more threads than this one want to run."""
    wanting = 0
    for stat in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            wanting += stat.read_bytes().rpartition(b") ")[2].startswith(b"R")
    return cpu_time < _QUIET / 4 and wanting <= 1


def _same_level(run: host.Run, name: str, family: Collection[str]) -> set[str]:
    return {other for other, level in run.levels.items() if level == run.levels.get(name) and other in family}


def _has_later_level(run: host.Run, name: str, family: Collection[str]) -> bool:
    return any(level > run.levels.get(name, 0) and other in family for other, level in run.levels.items())


class _Queue:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self.expect(set())

    def expect(self, level: set[str]) -> None:
        self.level, self._expected = level, set(level)
        self._has_retries = False

    @property
    def is_complete(self) -> bool:
        """Whether nobody else can come. Who else is retried is unknown."""
        return not self._expected and not self._has_retries

    def add(self, member: Member) -> None:
        self.members.append(member)
        self._expected.difference_update(member.outputs)
        self._has_retries |= getattr(member.context, "kit_failures", 0) > 0

    def take(self) -> list[Member]:
        waiting = [member for member in self.members if member.is_waiting]
        taken = [member for member in waiting if member.settings == waiting[0].settings]
        self.members = [member for member in waiting if member.settings != waiting[0].settings]
        return sorted(taken, key=lambda member: member.name)


class _StepLog(logging.Logger):
    """Logs to a step from another thread."""

    def __init__(self, member: Member, masker: logging.Filter) -> None:
        super().__init__(member.context.log.name, logging.DEBUG)
        self._target, self._variables = member.context.log, member.variables
        self.addFilter(masker)

    def handle(self, record: logging.LogRecord) -> None:
        self.filter(record)
        self._variables.copy().run(self._target.handle, record)


class _Batch(Account):
    """One command. The first step stays until it has ended, so that what fails at its end still fails the run."""

    def __init__(self, members: list[Member], family: Collection[str]) -> None:
        first = members[0]
        super().__init__([], first.context.log, first.account.gate, {})
        self.members, self.family = members, family
        self.ended: Future[None] = Future()
        self.masker.add_from([first.context.config, first.resource])
        self._by_name = {name: member for member in members for name in member.outputs}
        self._failures: list[Failure] = []
        self._stop = threading.Event()
        for member in members:
            member.batch, member.account.masker = self, self.masker
            member.account.log = _StepLog(member, self.masker)
        self.log = first.account.log

    def of(self, output: str) -> Account:
        member = self._by_name.get(output)
        return member.account if member and member.is_waiting else self

    def starting(self, outputs: Collection[str], *, read_only: bool) -> None:
        for account, own in self._by_step(outputs).items():
            account.starting(own, read_only=read_only)

    def repeatable(self, outputs: Collection[str]) -> None:
        for account, own in self._by_step(outputs).items():
            account.repeatable(own)

    def _by_step(self, outputs: Collection[str]) -> dict[Account, list[str]]:
        steps: dict[Account, list[str]] = {}
        for output in outputs:
            if (account := self.of(output)) is not self:
                steps.setdefault(account, []).append(output)
        return steps

    def raised(self, failure: Failure) -> None:
        self._failures.append(failure)

    def stop_if_deserted(self) -> bool:
        if is_deserted := not any(member.is_waiting for member in self.members):
            self._stop.set()
        return is_deserted

    def run(self, command: Command) -> None:
        first, error = self.members[0], None
        context = host.standing_in(first.context, output_selection=list(self._by_name), log=self.log, kit_account=self)
        stop_on(self._stop)
        try:
            for member in self.members[1:]:
                member.account.log.info(
                    f"One command runs {len(self.members)} steps. {first.name} has its general log."
                )
            for result in command(context, first.resource):
                self._deliver(result)
        except BaseException as raised:
            error = raised
        errors = {} if isinstance(error, Stopped) else self._errors(error)
        for member in self.members:
            if not member.end.done():
                member.end.set_result(errors.get(member))
        self.ended.set_result(None)

    def _deliver(self, result: Any) -> None:
        member = self._by_name[result.output_name]
        if not member.end.done():
            member.results[result.output_name] = result
            if member.is_finished and member is not self.members[0] and self.members[0].is_waiting:
                member.end.set_result(None)

    def _errors(self, error: BaseException | None) -> Mapping[Member, BaseException]:
        """Each waiting step's own part of what failed. What belongs to none of them goes to the first."""
        waiting = [member for member in self.members if member.is_waiting]
        errors: dict[Member, BaseException] = {}
        for failure in self._failures if waiting else ():
            escaped = failure.error is error  # the command may have caught the others, and tried again
            blamed: dict[Member, list[str]] = {}
            for name in failure.outputs:
                member = self._by_name.get(name)
                if member and member.is_waiting and (escaped or name not in member.results):
                    blamed.setdefault(member, []).append(name)
                elif escaped:
                    blamed.setdefault(waiting[0], []).append(name)
            for member, names in (blamed or ({waiting[0]: []} if escaped else {})).items():
                errors[member] = own = failure.only(names)
                member.account.raised(failure._replace(error=own))
        if error and all(error is not failure.error for failure in self._failures):
            unfinished = [member for member in waiting if not member.is_finished] or waiting[:1]
        else:  # those that no ledger had
            unfinished = [member for member in waiting if error and not member.results]
        return {member: _copy(error) for member in unfinished if error} | errors


def _copy(error: BaseException) -> ToolError:
    """Each step needs an exception of its own. Retry policies see the original, as its cause."""
    copy = ToolError(str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}")
    copy.__cause__ = error
    return copy
