import asyncio
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import rivers as rs
from pydantic import BaseModel, SecretStr
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_integration_kit.steps import shared_runs
from rivers_integration_kit.testing import materialize, still_running, wait_until

PARALLEL = rs.Executor.parallel(2)


class Tool(kit.ToolResource):
    password: SecretStr = SecretStr("hunter-two")


def outputs(*names, **fields):
    """`b<a` reads a."""
    parts = [name.split("<") for name in names]
    return [rs.AssetDef(name, deps=list(map(rs.AssetDef.dep, reads)), **fields) for name, *reads in parts]


def shared(defs, failures=None, **options):
    """The steps, and the commands that they run. `failures` has the keywords of each output's next failures."""
    commands = []

    def run(context, tool):
        commands.append(sorted(context.output_selection))
        with kit.Ledger(context, context.output_selection, title="The tool failed") as ledger:
            for name in ledger.pending:
                ledger.log_of(name).info(f"working on {name} with {tool.password.get_secret_value()}")
                if left := (failures or {}).get(name):
                    ledger.failed(name, f"{name} is broken", **left.pop(0))
                else:
                    yield ledger.written(name)

    return kit.shared_steps(defs, run, resource_key="tool", **options), commands


def run(assets, **options):
    return materialize(assets, {"tool": Tool()}, **{"executor": PARALLEL} | options)


def test_each_level_is_one_command_and_each_step_has_its_own_log():
    first = [f"a{number}" for number in range(40)]
    assets, commands = shared(outputs(*first, "b<a1", "c<a2", "d<b<c"))
    outcome = run(assets)
    assert (outcome.failed, len(outcome.materialized)) == ({}, 43)
    assert commands == [sorted(first), ["b", "c"], ["d"]]
    [record] = outcome.repo.storage.get_runs()
    logs = {row.step_key: row.logs for row in outcome.repo.storage.get_run_logs(record.run_id)}
    assert all(logs[name].count("working on") == 1 and f"working on {name} with ***" in logs[name] for name in first)


def test_a_command_knows_whether_the_run_has_a_later_level_of_its_steps():
    def command(context, tool):
        follow.append(kit.steps_follow(context))
        yield from (rs.Materialization(output_name=name) for name in context.output_selection)

    follow = []
    assets = kit.shared_steps(outputs("a", "b<a", "c<b"), command, resource_key="tool")
    others, _ = shared(outputs("d<c"))
    assert run([*assets, *others]).success
    assert run(assets, selection=["a", "b"]).success
    assert follow == [True, True, False, True, False]


def test_one_outputs_failure_is_no_others(executor):
    assets, _ = shared(outputs("a", "b", "c", "x<a", "y<b", "z<c"), {"a": [{"bad_data": True}], "b": [{}]})
    outcome = run(assets, executor=executor)
    assert set(outcome.materialized) == {"c", "z"}
    assert "a is broken" in outcome.failed["a"]
    assert "a is broken" not in outcome.failed["b"]
    later = run(assets, executor=executor, selection=["x", "y"], storage=outcome.repo.storage)
    assert (set(later.materialized), set(later.failed)) == ({"y"}, {"x"})


def test_steps_that_are_retried_share_the_next_command():
    failures = {"a": [{}, {}], "b": [{}], "c": [{"retry": False}]}
    assets, commands = shared(outputs(*"abcd"), failures, retry=rs.RetryPolicy(2))
    assert set(run(assets).failed) == {"c"}
    assert commands == [["a", "b", "c", "d"], ["a", "b"], ["a"]]


def test_a_pool_and_the_executor_limit_who_shares():
    assets, commands = shared(outputs(*"abc", pool="two"))
    assert run(assets, pool_limits={"two": 2}).success
    assert max(map(len, commands)) <= 2
    assets, commands = shared(outputs(*"abcdefgh"))
    assert run(assets, executor=rs.Executor.in_process()).success
    assert max(map(len, commands)) == 4


def test_an_exception_fails_only_the_steps_without_a_result_and_is_masked():
    def command(context, tool):
        with kit.Ledger(context, context.output_selection, title="failed") as ledger:
            ledger.masker.add("learned-late")
            yield ledger.written("a")
            raise OSError("learned-late and hunter-two")

    outcome = run(kit.shared_steps(outputs(*"abc"), command, resource_key="tool"))
    assert (set(outcome.materialized), set(outcome.failed)) == ({"a"}, {"b", "c"})
    assert "*** and ***" in outcome.failed["b"]
    assert "learned" not in outcome.failed["b"] + outcome.failed["c"]


def test_a_problem_of_the_whole_command_fails_the_run():
    def command(context, _):
        with kit.Ledger(context, context.output_selection, title="failed") as ledger:
            yield from map(ledger.written, ledger.pending)
            ledger.problem("the closing hook failed")

    outcome = run(kit.shared_steps(outputs(*"ab"), command, resource_key=None))
    assert (outcome.success, set(outcome.materialized)) == (False, {"a", "b"})
    assert "the closing hook failed" in outcome.everything


def test_a_level_that_starts_before_the_last_command_has_returned_is_still_one_command(monkeypatch):
    def lingering(batch, command):
        run_batch(batch, command)
        if commands == [["a"]]:
            wait_until(arrived.is_set)

    def adding(queue, member):
        add(queue, member)
        if member.name != "a":
            found_complete.append(queue.is_complete)
            arrived.set()

    run_batch, add, arrived, found_complete = shared_runs._Batch.run, shared_runs._Queue.add, threading.Event(), []
    monkeypatch.setattr(shared_runs._Batch, "run", lingering)
    monkeypatch.setattr(shared_runs._Queue, "add", adding)
    assets, commands = shared(outputs("a", "b<a", "c<a"))
    assert run(assets).success
    assert (found_complete, commands) == ([False, True], [["a"], ["b", "c"]])


def test_two_runs_at_once_share_nothing():
    both, runs = threading.Barrier(2), []

    def command(context, _):
        runs.append((context.partition_key, sorted(context.output_selection)))
        both.wait(30)
        yield from (rs.Materialization(output_name=name) for name in context.output_selection)

    places = rs.PartitionsDefinition.static_(["east", "west"])
    repo = rs.CodeRepository(assets=kit.shared_steps(outputs(*"ab"), command, resource_key=None, partitions_def=places))
    repo.resolve(memory_storage())
    threads = [
        threading.Thread(target=repo.materialize, kwargs={"partition_key": rs.PartitionKey.single(key)})
        for key in ("east", "west")
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(runs) == [("east", ["a", "b"]), ("west", ["a", "b"])]


@pytest.mark.parametrize("cancelled", ["a", "ab"])
def test_a_cancelled_step_harms_no_other_and_the_last_one_stops_the_tool(cancelled):
    tasks, ended, go_on = {}, [], threading.Event()

    def command(context, _):
        for name in cancelled:
            tasks[name].get_loop().call_soon_threadsafe(tasks[name].cancel)
        if cancelled == "a":
            tasks["a"].get_loop().call_soon_threadsafe(go_on.set)
        try:
            while not go_on.is_set():
                kit.sleep(0.01)
        finally:
            ended.append(go_on.is_set())
        yield from (rs.Materialization(output_name=name) for name in context.output_selection)

    class Noting:
        """rivers cancels no step itself, so the test needs each step's task."""

        def __init__(self, join):
            self.join = join

        def __get__(self, family, owner):
            def join(member):
                tasks[member.name] = asyncio.current_task()
                return self.join(family, member)

            return join

    from rivers_integration_kit.steps.shared_runs import Family

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Family, "join", Noting(Family.join))
        outcome = run(kit.shared_steps(outputs(*"ab"), command, resource_key=None))
    assert (set(outcome.failed), ended) == (set(cancelled), [cancelled == "a"])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_run_ends_the_shared_tool(tmp_path, how):
    program = """
import sys, rivers as rs, rivers_integration_kit as kit
def command(context, _):
    with kit.Ledger(context, context.output_selection, title="failed"):
        yield from kit.Process(["sh", "-c", "echo $$ > draft; mv draft pid; exec sleep 120"])
steps = kit.shared_steps([rs.AssetDef("a"), rs.AssetDef("b")], command, resource_key=None)
rs.CodeRepository(assets=steps).materialize()
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as process:
        wait_until((tmp_path / "pid").exists)
        tool = psutil.Process(int((tmp_path / "pid").read_text()))
        process.send_signal(how)
        try:
            wait_until(lambda: not still_running([tool]), 20)
            assert process.wait(20) != 0
        finally:
            process.kill()


def test_a_list_of_outputs_is_one_step_that_shares_too():
    a, b, c = outputs(*"abc")
    assets, commands = shared([[b, c], a], {"c": [{}]}, retry=rs.RetryPolicy(1))
    assert ([asset.name for asset in assets], set(run(assets).materialized)) == (["b", "a"], set("abc"))
    assert commands == [["a", "b", "c"], ["c"]]


def test_a_command_may_catch_a_ledgers_error_and_try_the_others_again():
    def command(context, _):
        with pytest.raises(kit.ToolError), kit.Ledger(context, "abc", title="crashed") as ledger:
            ledger.failed("b", "b made it crash")
        with kit.Ledger(context, "ac", title="failed") as ledger:
            yield from map(ledger.written, "ac")

    outcome = run(kit.shared_steps(outputs(*"abc"), command, resource_key=None))
    assert (set(outcome.materialized), list(outcome.failed)) == ({"a", "c"}, ["b"])
    assert "b made it crash" in outcome.failed["b"]


class Settings(BaseModel):
    fast: bool = False


def test_only_steps_with_equal_config_share():
    commands = []

    def command(context, _):
        commands.append((context.config.fast, context.output_selection))
        yield from (rs.Materialization(output_name=name) for name in context.output_selection)

    steps = kit.shared_steps(outputs(*"abc"), command, resource_key=None, config=Settings)
    assert run(steps, config={"assets": {"b": {"config": {"fast": True}}}}).success
    assert sorted(commands) == [(False, ["a", "c"]), (True, ["b"])]
