"""Finds a step's run. A context leads to no storage, so we note which repositories are running something."""

import functools
import logging
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import rivers as rs

from rivers_integration_kit.errors import NoJournal, ToolError
from rivers_integration_kit.host.pods import in_pod
from rivers_integration_kit.host.runs import Run, unsettled
from rivers_integration_kit.host.steps import RIVERS, Context
from rivers_integration_kit.process import relay
from rivers_integration_kit.process.first_process import end_cleanly_on_sigterm

P = ParamSpec("P")
T = TypeVar("T")

_KEPT_RUNS = 64
_running: dict[object, rs.CodeRepository] = {}
_owners: dict[str, rs.CodeRepository] = {}  # of jobs, which do not know their repository
_runs: dict[str, Run] = {}
_finding = threading.Lock()


def on_run(context: Context, function: Callable[Concatenate[Run, P], T], *args: P.args, **options: P.kwargs) -> T:
    """Call a module's function with the step's run. From a worker, the call travels to the run's process."""
    call = functools.partial(_on_run_here, context.run_id or "", function, args, options)
    try:
        return call() if _find_run(context.run_id or "") else relay.call_parent(call)
    except (ConnectionError, FileNotFoundError) as error:
        raise NoJournal(RIVERS.lapsed("reach the journal in the run's storage")) from error


def outside_runs(sensor: str) -> Run:
    """The storage of the repository that is evaluating this sensor, as a run with no steps."""
    for repository in reversed(list(_running.values())):
        if any(each.name == sensor for each in repository.sensors):
            return Run(repository, types.SimpleNamespace(run_id="", node_names=[]))
    raise NoJournal(RIVERS.lapsed("reach the journal from a sensor"))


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
    for run in list(unsettled):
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
            @functools.wraps(plain)
            def call(*args: Any, **options: Any) -> Any:
                try:
                    return wrapper(functools.partial(plain, *args, **options), *args, **options)
                except ToolError as error:
                    while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
                        error.__traceback__ = error.__traceback__.tb_next  # these frames explain nothing
                    raise

            return call

        for name in names:
            if hasattr(owner, name):  # without it, a step says that it cannot reach the journal
                setattr(owner, name, around(getattr(owner, name)))

    repository, daemon = rs.CodeRepository, rs._core.AutomationDaemon
    wrap(_while_running, repository, "materialize", "observe", "run_action", "evaluate_sensor")
    wrap(_while_running, repository, "backfill", "rerun_backfill", "execute_backfill", "execute_backfill_queued")
    wrap(_get_job, repository, "get_job")
    wrap(_execute_job, rs.Job, "execute", "_execute_run")
    wrap(_serve, repository, "_start_grpc_server")
    wrap(_make_daemon, daemon, "__init__")
    wrap(_stop, daemon, "stop")
    wrap(_stop, repository, "shutdown", "__exit__")
    if in_pod():
        end_cleanly_on_sigterm()
