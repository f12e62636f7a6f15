"""What a pod decides, with runs of one id in place of pods. `test_kit_cluster.py` has the real ones."""

import datetime
import logging
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import rivers as rs

import rivers_integration_kit as kit
from rivers_integration_kit import host
from rivers_integration_kit.host import slots
from rivers_integration_kit.steps import handover
from rivers_integration_kit.steps.retries import for_dead_pods
from rivers_integration_kit.testing import wait_until

LOG = logging.getLogger(__name__)


class Killed(BaseException):
    """Nothing of the kit's catches it, so nothing more reaches the journal."""


class Pods:
    """Each call of `start` is a new pod for one step, in which the body follows the next script."""

    def __init__(self, **options):
        self.storage, self.options, self.selections = rs.Storage.memory(), options, []

    def start(self, script):
        def body(context):
            self.selections.append(sorted(context.output_selection))
            yield from script(context)

        step = kit.multi_asset(body, [rs.AssetDef(name) for name in "abc"], **self.options)
        repo = rs.CodeRepository([step], default_executor=rs.Executor.in_process())
        repo.resolve(self.storage)
        return dict(repo.materialize(run_id_override="run", raise_on_error=False).failed_assets)

    def materialized(self):
        events = self.storage.get_events_for_run("run")
        return sorted(event.asset_key for event in events if event.event_type == "Materialization")


def load(*, fails="", dies_at="", repeatable="", retry=True, read_only=False):
    def script(context):
        with kit.Ledger(context, sorted(context.output_selection), title="failed", read_only=read_only) as ledger:
            ledger.repeatable(repeatable)
            for name in ledger.pending:
                if name == dies_at:
                    raise Killed
                if name in fails:
                    ledger.failed(name, "broken", retry=retry)
                else:
                    yield ledger.untouched(name, "looked") if read_only else ledger.written(name)

    return script


@pytest.fixture(autouse=True)
def in_a_step_pod(monkeypatch):
    # Not through the environment: rivers reads that once for each process.
    monkeypatch.setattr(host, "in_pod", lambda: True)
    monkeypatch.setattr(host, "in_step_pod", lambda: True)


def test_a_new_pod_records_the_lead_that_the_last_one_held_back():
    pods = Pods(gate="never")
    assert sorted(pods.start(load(fails="c"))) == ["a", "c"]
    assert pods.start(load()) == {}
    assert (pods.selections[-1], pods.materialized()) == (["c"], ["a", "b", "c"])


def test_a_new_pod_repeats_the_error_that_may_not_be_retried():
    pods = Pods()
    pods.start(load(fails="c", retry=False))
    failed = pods.start(load())
    assert (len(pods.selections), sorted(failed)) == (1, ["a", "c"])
    assert "c: broken\nNot retrying: another attempt could write the rows of c twice" in failed["c"]


@pytest.mark.parametrize(("repeatable", "second"), [("", []), ("ab", []), ("c", [["c"]])])
def test_after_a_kill_only_what_is_repeatable_runs_again(repeatable, second):
    pods = Pods()
    pods.start(load(dies_at="c", repeatable=repeatable))
    assert bool(pods.start(load())) != bool(second)
    assert pods.selections[1:] == second


def test_a_pod_that_died_before_its_tool_started_is_always_retried():
    def dies(context):
        raise Killed
        yield

    pods = Pods()
    pods.start(dies)
    assert pods.start(load()) == {}


def test_a_kill_while_finished_outputs_are_being_tested_is_not_retried():
    def builds_and_tests(context):
        yield from load(repeatable="abc")(context)
        yield from load(dies_at="a", read_only=True)(context)

    pods = Pods()
    pods.start(builds_and_tests)
    assert "a retry would skip b, c" in pods.start(load())["a"]


def test_a_lead_is_not_recorded_for_a_body_that_never_got_to_its_end():
    def dies_last(context):
        yield from load(repeatable="abc")(context)
        raise Killed

    pods = Pods()
    pods.start(dies_last)
    assert pods.start(load()) == {}
    assert pods.selections[-1] == ["a"]


def test_dead_pods_and_errors_draw_on_one_count_of_attempts():
    pods = Pods(retry=rs.RetryPolicy(max_retries=2))
    pods.start(load(dies_at="a", repeatable="abc"))
    pods.start(load(fails="c"))
    assert "no more than 3 attempts" in pods.start(load())["c"]
    assert len(pods.selections) == 3


@pytest.mark.parametrize(
    ("retry_on", "reasons"),
    [
        (rs.RetryOn.ALL, ["infrastructure", "out_of_memory"]),
        ([rs.FailureReason.OUT_OF_MEMORY, ValueError], ["out_of_memory"]),
        ([ValueError], []),
    ],
)
def test_rivers_gets_only_the_part_of_a_policy_that_is_about_dead_pods(retry_on, reasons):
    own = host.policy_fields(rs.RetryPolicy(3, backoff=rs.Backoff.exponential(5), retry_on=retry_on))
    given = host.policy_fields(for_dead_pods(own))
    assert given["retry_on"]["match"].get("reasons", []) == reasons
    assert not given["retry_on"]["match"].get("exceptions")
    assert given | {"retry_on": None} == own | {"retry_on": None}


def test_a_held_result_comes_back_from_the_journal_as_it_was():
    kinds, day = rs.MetadataValue, datetime.datetime(2030, 5, 7)
    values = [kinds.sql("select 1", None), kinds.date_range(day, day), kinds.null(), kinds.duration(1.5), 3, "text"]
    values += [kinds.list_([kinds.md("*a*")]), kit.column_schema([kit.Column("id", "integer")], kit.Masker())]
    metadata = {f"key{number}": value for number, value in enumerate(values)}
    result = handover.unpacked("a", handover.packed(rs.Materialization(metadata=metadata), {}, "v1"))
    assert (repr(result.metadata), result.data_version) == (repr(metadata), "v1")


@pytest.fixture
def storage(monkeypatch):
    shared = rs.Storage.memory()
    monkeypatch.setattr(slots, "in_pod", lambda: True)
    monkeypatch.setattr(slots, "_storage", lambda pid: shared)
    monkeypatch.setenv("RIVERS_RUN_ID", "run")
    monkeypatch.setenv("RIVERS_SURREAL_ENDPOINT", "ws://127.0.0.1:1")
    return shared


def test_a_pod_that_waits_for_one_of_many_tables_holds_none(storage):
    tables, waits = [f"table {number:03}" for number in range(130)], []

    def write_all():
        with host.turn_across_pods(tables, waits.append, LOG):
            return sum(pool.claimed_count for pool in storage.get_all_pool_infos())

    with ThreadPoolExecutor() as pool, host.turn_across_pods(["TABLE 129"], waits.append, LOG):
        writing = pool.submit(write_all)
        wait_until(lambda: waits and not storage.get_pool_slot_holders("writer of table 000"))
    assert (writing.result(), set(waits)) == (130, {"table 129"})
    assert not any(pool.claimed_count or pool.pending_count for pool in storage.get_all_pool_infos())


def test_a_pod_that_has_lost_its_turn_stops(storage, monkeypatch):
    monkeypatch.setattr(slots, "_RENEW_EVERY", 0.01)
    signals = []
    monkeypatch.setattr(slots.os, "kill", lambda pid, number: signals.append(number))
    with host.turn_across_pods(["table"], print, LOG):
        [holder] = storage.get_pool_slot_holders("writer of table")
        wait_until(lambda: storage._free_concurrency_slots_for_run(holder.run_id) or signals)
    assert signals == [signal.SIGTERM]


@pytest.mark.parametrize("hook", slots._HOOKS)
def test_without_rivers_slots_a_pod_refuses_to_write(storage, monkeypatch, hook):
    monkeypatch.delattr(rs.Storage, hook)
    with pytest.raises(kit.ToolError, match="take turns across pods"), kit.locked(tables=["table"]):
        pass
