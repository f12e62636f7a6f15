"""Every use of something that rivers does not document. `test_kit_host.py` pins each."""

import contextlib
import functools
import graphlib
import inspect
import json
import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

import rivers as rs
from rivers.exceptions import StorageError

from rivers_integration_kit.discovery.versions import TestedVersions
from rivers_integration_kit.errors import NoJournal, ToolError
from rivers_integration_kit.process import relay

if TYPE_CHECKING:
    Context = rs.AssetExecutionContext[Any]
else:
    Context = rs.AssetExecutionContext  # rivers would take `Any` for the class of the asset's config

P = ParamSpec("P")
T = TypeVar("T")

RIVERS = TestedVersions("rivers", ("0.6.2",))

_plain_init: Any = rs.CodeRepository.__init__


# Steps and their contexts


def lead_output(context: Context) -> str:
    """The one output whose failure makes rivers skip the step's dependents."""
    return context.output_selection[0]


@functools.cache
def prove_lead_rule() -> None:
    """The gate rests on `lead_output`, so on an untested rivers we try it out."""
    if RIVERS.covers():
        return

    def step(context: Context) -> Iterator[rs.Materialization]:
        others = (name for name in context.output_selection if name != lead_output(context))
        yield from (rs.Materialization(output_name=name) for name in others)

    ran = []
    names = ["first", "second"]
    readers = [rs.Asset(name=f"{name}_reader", deps=[rs.AssetDef.dep(name)])(lambda: ran.append(1)) for name in names]
    assets: list[Any] = [rs.Asset.from_multi(step, output_defs=[rs.AssetDef(name) for name in names]), *readers]
    with rs.CodeRepository(assets, default_executor=rs.Executor.in_process()) as repository:
        repository.resolve(rs.Storage.memory())
        repository.materialize(raise_on_error=False)
    if ran:
        raise RIVERS.lapsed("keep bad data from downstream steps")


def refuse_merged_step(context: Context, own_outputs: Container[str]) -> None:
    """rivers runs multi-assets that share a name as one step, with the first one's body."""
    if others := [name for name in context.output_selection if name not in own_outputs]:
        raise ValueError(
            f"Two steps are named {context.asset_name!r}, so this one was also asked for {', '.join(others)}. "
            "Give each its own name=."
        )


def policy_fields(policy: rs.RetryPolicy) -> dict[str, Any]:
    """A policy shows only `max_retries`, but pickles as JSON."""
    fields: dict[str, Any] = json.loads(policy.__reduce__()[1][0])
    return fields


def standing_in(context: Context, **attributes: Any) -> Context:
    """The context with other attributes. It takes none itself, and a new one would lose what the body registers."""
    return cast(Context, _StandIn(context, attributes))


class _StandIn:
    def __init__(self, context: Context, attributes: Mapping[str, Any]) -> None:
        vars(self).update(attributes, _context=context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return rs.AssetExecutionContext


def set_aside(context: Context) -> Callable[[], None]:
    """Take what the body registered for the output that it just yielded. The returned function puts it back."""
    metadata: Mapping[str, Any] = context.output_metadata or {}
    version = context.drain_data_version()

    def restore() -> None:
        context.add_output_metadata(dict(metadata))
        if version is not None:
            context.register_data_version(version)

    return restore


def injected_parameters(body: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that rivers fills. It passes them all by position, keyword-only ones too."""
    parameters = inspect.signature(body).parameters.values()
    return [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def is_context(parameter: inspect.Parameter) -> bool:
    return parameter.name == "context" or "AssetExecutionContext" in str(parameter.annotation)


def function_of(step: rs.Asset) -> Any:
    return step._asset_fn  # a property, although the stub has a method


def output_names(step: rs.Asset) -> list[str]:
    return [output.name or "" for output in step.output_defs] if isinstance(step, rs.MultiAsset) else [step.name]


def shared_deps(step: rs.Asset) -> list[str]:
    """The names that all of a step's outputs wait for. Its parameters may also name resources."""
    names = [dep.name for dep in step.deps or ()]
    with contextlib.suppress(ValueError):  # a built-in function has no signature
        names += inspect.signature(function_of(step)).parameters
    return names


def check_each_repository(check: Callable[[Sequence[rs.Asset]], None]) -> None:
    """Call `check` with the steps of each new `CodeRepository`. A step cannot see the graph, and rivers has no hook."""

    def initialize(repository: rs.CodeRepository, assets: Any = (), *args: Any, **options: Any) -> None:
        if _plain_init is not object.__init__:
            _plain_init(repository, assets, *args, **options)
        check([asset for asset in assets or () if isinstance(asset, rs.Asset) and not asset.is_external])

    rs.CodeRepository.__init__ = initialize  # type: ignore[method-assign, assignment]


# The run, and its storage. A context leads to neither, so we note which repositories are running something.


def _nothing(context: Any) -> None:
    pass


MARK_MISSING = rs.AssetAction(
    "mark_missing",
    rs.Outcome.Unmaterialize,
    description="Show the asset as missing, as after bad data. The table itself is not touched.",
)(_nothing)


class Run:
    """A run that is under way, in the process that drives it."""

    def __init__(self, repository: rs.CodeRepository, record: Any) -> None:
        self.id: str = record.run_id
        self.storage = repository.storage
        self.location = os.environ.get("RIVERS_CODE_LOCATION_ID") or "default"
        self.repository = repository
        self._selection: list[str] = record.node_names
        self._missing: dict[tuple[str, rs.PartitionKey | None], int] = {}
        self._settling = threading.RLock()
        self._sets: dict[str, tuple[float, list[str]]] = {}

    @functools.cached_property
    def steps(self) -> Mapping[str, rs.Asset]:
        return self.repository.assets

    @functools.cached_property
    def reads(self) -> Mapping[str, list[str]]:
        """Each asset's deps."""
        if not (stored := self.storage.kv_get(f"graph_topology:{self.location}")):
            raise RIVERS.lapsed("tell what a step reads")
        graph = json.loads(stored)
        reads: dict[str, list[str]] = {node["name"]: [] for node in graph["nodes"]}
        for reader, read in graph["edges"]:
            reads[reader].append(read)
        return reads

    @functools.cached_property
    def levels(self) -> Mapping[str, int]:
        """For each selected asset, how many steps must end, one after the other, before its own starts."""
        step_of = {name: id(self.steps[name]) if name in self.steps else name for name in self._selection}
        needs: dict[object, set[object]] = {step: set() for step in step_of.values()}
        levels: dict[object, int] = {}
        with contextlib.suppress(graphlib.CycleError, ToolError):  # a wrong level costs only time
            for name, step in step_of.items():
                needs[step] |= {step_of[read] for read in self.reads.get(name, ()) if read in step_of} - {step}
            for each in graphlib.TopologicalSorter(needs).static_order():
                levels[each] = max((levels[need] + 1 for need in needs[each]), default=0)
        return {name: levels.get(step, 0) for name, step in step_of.items()}

    def records(self, names: Sequence[str]) -> Mapping[str, Any]:
        """What rivers now holds on these assets, if it knows them. Many are faster to read all at once."""
        found = self.storage.get_asset_records() if len(names) > _MANY else map(self.storage.get_asset_record, names)
        return {record.asset_key: record for record in found if record}

    def code_versions(self, names: Sequence[str]) -> Mapping[str, str | None]:
        """Those that rivers would record for these assets."""
        records = self._first_records if len(self._selection) > _MANY else self.records(names)
        return {name: records[name].code_version for name in names if name in records}

    @functools.cached_property
    def _first_records(self) -> Mapping[str, Any]:
        return self.records(self._selection)

    def definition(self, name: str) -> Any:
        """The `AssetDef` or the asset that has this asset's metadata, if the repository has one."""
        step = self.steps.get(name)
        return next((output for output in getattr(step, "output_defs", ()) if output.name == name), step)

    def reads_own_partition(self, reader: str, read: str) -> bool:
        owners = (self.steps.get(reader), self.definition(reader))
        mappings = [(getattr(owner, "partition_mapping", None) or {}).get(read) for owner in owners]
        return all(isinstance(mapping, rs.PartitionMapping.Identity | None) for mapping in mappings)

    def store(self, write: Callable[P, object], *args: P.args, **options: P.kwargs) -> None:
        """Call a method of the storage that writes. Of two that touch one key at once, rivers fails one."""
        for attempts_left in reversed(range(20)):
            try:
                write(*args, **options)
                return
            except StorageError as error:
                if not attempts_left or not re.search("[Cc]onflict|already contains", str(error)):
                    raise
                time.sleep(random.uniform(0, 0.02))

    def members(self, name: str, always: str, max_age: float = 0.0) -> list[str]:
        """A set that many runs can change at once, which `kv_set` cannot give. rivers warns of an empty one."""
        if name not in self._sets and not self.storage.has_dynamic_partition(name, always):
            self.store(self.storage.add_dynamic_partitions, name, [always])
        read_at, members = self._sets.get(name, (-math.inf, []))
        if (now := time.monotonic()) - read_at >= max_age:
            members = [member for member in self.storage.get_dynamic_partitions(name) if member != always]
            self._sets[name] = now, members
        return members

    def add_member(self, name: str, member: str) -> None:
        self.store(self.storage.add_dynamic_partitions, name, [member])
        self._sets.pop(name, None)

    def show_as_missing(self, name: str, partitions: Sequence[rs.PartitionKey | None], missing: bool = True) -> None:
        """Only an action can do that, and only once the run has recorded its results and freed its pools."""
        for partition in partitions:
            if missing:
                self._missing[name, partition] = time.time_ns()
            else:
                self._missing.pop((name, partition), None)
        if self._missing and _unsettled.setdefault(self, waiter := threading.Event()) is waiter:
            threading.Thread(target=self._settle_later, args=(waiter,), daemon=True).start()

    def settle(self) -> None:
        record = self.storage.get_run(self.id)
        if not record or record.end_time or os.environ.get("RIVERS_STEP_POD"):
            with self._settling:
                missing, self._missing = self._missing, {}
                for partition in {partition for _, partition in missing}:
                    due = [n for (n, p), since in missing.items() if p == partition and self._still_shows(n, p, since)]
                    if due:
                        self.repository.run_action(MARK_MISSING.name, due, partition, raise_on_error=False)
                _unsettled.pop(self, threading.Event()).set()

    def _settle_later(self, settled: threading.Event) -> None:
        while not settled.wait(0.5):  # a server's runs end without a call of Python
            self.settle()

    def _still_shows(self, name: str, partition: rs.PartitionKey | None, since: int) -> bool:
        """Whether the asset has the action, and a materialization that no later run has replaced."""
        if MARK_MISSING.name not in [action.name for action in getattr(self.definition(name), "actions", None) or ()]:
            return False
        last = self.storage.get_latest_materialization(name, str(partition) if partition else None)
        return last is not None and (last.run_id == self.id or last.timestamp < since)


_KEPT_RUNS = 64
_MANY = 100
_running: dict[object, rs.CodeRepository] = {}
_owners: dict[str, rs.CodeRepository] = {}  # of jobs, which do not know their repository
_runs: dict[str, Run] = {}
_unsettled: dict[Run, threading.Event] = {}
_finding = threading.Lock()


def on_run(context: Context, function: Callable[Concatenate[Run, P], T], *args: P.args, **options: P.kwargs) -> T:
    """Call a module's function with the step's run. From a worker, the call travels to the run's process."""
    call = functools.partial(_on_run_here, context.run_id or "", function, args, options)
    try:
        return call() if _find_run(context.run_id or "") else relay.call_parent(call)
    except (ConnectionError, FileNotFoundError) as error:
        raise NoJournal(RIVERS.lapsed("reach the journal in the run's storage")) from error


def _on_run_here(run_id: str, function: Callable[..., T], args: Sequence[Any], options: Mapping[str, Any]) -> T:
    if not (run := _find_run(run_id)):
        raise ConnectionError(f"No repository of this process has the run {run_id}.")
    return function(run, *args, **options)


def _find_run(run_id: str) -> Run | None:
    with _finding:
        for repository in [] if run_id in _runs else reversed(list(_running.values())):
            if record := repository.storage.get_run(run_id):
                _runs[run_id] = Run(repository, record)
                if len(_runs) > _KEPT_RUNS:
                    del _runs[next(iter(_runs))]
                break
        return _runs.get(run_id)


def _start(token: object, repository: rs.CodeRepository) -> None:
    relay.serve()
    _running[token] = repository


def _end(token: object) -> None:
    for run in list(_unsettled):
        try:
            run.settle()
        except Exception:  # the gate holds without it, and the run's own result must reach the caller
            logging.getLogger(__name__).exception(f"Cannot show the bad data of run {run.id} as missing.")
    with _finding:
        _running.pop(token, None)
        # A repository that we held on to would keep its storage open.
        for run_id in [key for key, run in _runs.items() if run.repository not in _running.values()]:
            del _runs[run_id]


def _while_running(plain: Callable[[], T], repository: rs.CodeRepository, /, *_: Any, **__: Any) -> T:
    _start(token := object(), repository)
    try:
        return plain()
    finally:
        _end(token)


def _get_job(plain: Callable[[], rs.Job], repository: rs.CodeRepository, /, *_: Any, **__: Any) -> rs.Job:
    _owners[(job := plain()).name] = repository
    return job


def _execute_job(plain: Callable[[], T], job: rs.Job, /, *_: Any, **__: Any) -> T:
    return _while_running(plain, _owners[job.name]) if job.name in _owners else plain()


def _serve(plain: Callable[[], T], repository: rs.CodeRepository, /, *_: Any, **__: Any) -> T:
    _start(id(repository), repository)
    return plain()


def _make_daemon(_plain: object, daemon: object, /, repo: rs.CodeRepository, *_: Any, **__: Any) -> None:
    _start(id(daemon), repo)  # `__new__` has done the rest


def _stop(plain: Callable[[], T], stopped: object, /, *_: Any, **__: Any) -> T:
    try:
        return plain()
    finally:
        for token in [id(stopped), *(token for token, each in list(_running.items()) if each is stopped)]:
            _end(token)
        for name in [name for name, owner in _owners.items() if owner is stopped]:
            del _owners[name]


@functools.cache
def watch_repositories() -> None:
    """Wrap every way in which rivers starts runs. It must happen before the run, so defining a step does it."""

    def wrap(wrapper: Callable[..., Any], owner: type, *names: str) -> None:
        def around(plain: Callable[..., Any]) -> Callable[..., Any]:
            return functools.wraps(plain)(lambda *a, **k: wrapper(functools.partial(plain, *a, **k), *a, **k))

        for name in names:
            if hasattr(owner, name):  # without it, a step says that it cannot reach the journal
                setattr(owner, name, around(getattr(owner, name)))

    repository, daemon = rs.CodeRepository, rs._core.AutomationDaemon
    wrap(_while_running, repository, "materialize", "observe", "run_action")
    wrap(_while_running, repository, "backfill", "rerun_backfill", "execute_backfill", "execute_backfill_queued")
    wrap(_get_job, repository, "get_job")
    wrap(_execute_job, rs.Job, "execute", "_execute_run")
    wrap(_serve, repository, "_start_grpc_server")
    wrap(_make_daemon, daemon, "__init__")
    wrap(_stop, daemon, "stop")
    wrap(_stop, repository, "shutdown", "__exit__")
