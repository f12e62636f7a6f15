import datetime
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import rivers as rs
from rivers.testing import embedded_storage, memory_storage

import rivers_integration_kit as kit
from rivers_integration_kit import host
from rivers_integration_kit.steps.unproven import Unproven
from rivers_integration_kit.testing import materialize, wait_until

DAILY = rs.PartitionsDefinition.daily(datetime.datetime(2024, 3, 1))


def step(name, verdict="written", *, reads=(), metadata=None, pool=None, **options):
    """Stands for a plugin's step. The verdict is a method of the ledger, or that and its keywords."""
    method, keywords = (verdict, {}) if isinstance(verdict, str) else verdict

    def body(context):
        with kit.Ledger(context, [name], title="The tool failed", read_only=method in ("passed", "tested")) as ledger:
            if method == "written":
                yield ledger.written(name, **keywords)
            elif method in ("failed", "tested"):
                ledger.failed(name, "test unique_id failed", **keywords)
            else:
                if method == "passed":
                    ledger.passed(name)
                yield ledger.untouched(name, "nothing to do", **keywords)

    deps = [rs.AssetDef.dep(each) for each in reads]
    output = rs.AssetDef(name, code_version="1", deps=deps, metadata=metadata, pool=pool)
    return kit.multi_asset(body, [output], name=name, **options)


BAD = ("failed", {"bad_data": True})
EMPTY = ("written", {"changed": False})


@pytest.fixture
def run(executor):
    """Each call loads the definitions anew, on one storage. By default b reads a."""
    storage = memory_storage()

    def run(selection, a="written", *, others=None, partition=None, **options):
        assets = [step("a", a, **options), *(others or [step("b", reads="a", **options)])]
        return materialize(assets, selection=list(selection), executor=executor, storage=storage, partition=partition)

    return run


@pytest.mark.parametrize("mended_by", ["written", "passed"])
def test_bad_data_stops_the_readers_of_later_runs_until_it_is_good(run, mended_by):
    run("ab")
    spoiled = run("a", BAD)
    assert spoiled.staleness == {"a": "Missing", "b": "Stale"}
    [bad_run] = [each.run_id for each in spoiled.repo.storage.get_runs() if each.status == "Failure"]
    for verdict in ("untouched", "failed"):
        run("a", verdict)
        error = run("b").failed["b"]
        assert f"a, since run {bad_run}: test unique_id failed" in error
        assert 'gate="never"' in error
    run("a", mended_by)
    assert set(run("b").materialized) == {"b"}


@pytest.mark.parametrize(("end", "is_bad"), [("written", False), ("untouched", False), ("broke off", True)])
def test_a_table_that_is_written_in_place_is_bad_until_the_write_ends(end, is_bad):
    def body(context):
        with kit.Ledger(context, "a", title="") as ledger:
            ledger.overwriting("a", "half replaced")
            assert ledger.bad_outputs() == {"a"}
            if end == "written":
                yield ledger.written("a")
            elif end == "untouched":
                ledger.failed("a", "no connection", changed=False)

    assets = [kit.multi_asset(body, [rs.AssetDef("a")]), step("b", reads="a")]
    first = materialize(assets, selection=["a"], storage=materialize([step("a")]).repo.storage)
    assert (first.staleness["a"] == "Missing", "AssertionError" in first.everything) == (is_bad, False)
    assert ("half replaced" in materialize(assets, selection=["b"], storage=first.repo.storage).everything) == is_bad


@pytest.mark.parametrize(
    ("change", "in_pod", "is_bad"),
    [
        ({}, False, False),
        ({"pid": os.getppid()}, False, False),
        ({"pid": os.getppid(), "since": 0}, False, True),  # the process with that id is younger than the note
        ({"run": "gone"}, False, True),
        ({"machine": "elsewhere"}, False, True),
        ({"machine": "elsewhere"}, True, False),
    ],
)
def test_tables_that_wait_for_their_tests_are_bad_once_their_command_is_gone(monkeypatch, change, in_pod, is_bad):
    names, here, seen = ["a", "b"], Unproven.here, []
    monkeypatch.setattr(Unproven, "here", lambda *fields: here(*fields)._replace(**change))

    def body(context):
        with kit.Ledger(context, "a", title="") as ledger, monkeypatch.context() as patch:
            ledger.begin_proof(names)
            patch.setattr(host, "in_pod", lambda: in_pod)
            seen.append(ledger.bad_outputs())
            ledger.end_proof()
            result = ledger.written("a")
        yield result

    assert materialize([kit.multi_asset(body, [rs.AssetDef("a")])]).success
    assert seen == [set(names) if is_bad else set()]


def test_the_gate_stays_closed_when_other_definitions_replace_the_stored_graph():
    first = materialize([step("a", BAD), step("b", reads="a")], selection=["a"])
    rs.CodeRepository([step("other")]).resolve(first.repo.storage)
    failed = dict(first.repo.materialize(["b"], raise_on_error=False).failed_assets)
    assert "does not say what b reads" in failed["b"]


def test_a_clean_failure_leaves_no_mark(run):
    run("ab")
    assert run("a", "failed").staleness == {"a": "UpToDate", "b": "UpToDate"}
    assert run("b").success


def test_gate_never_neither_minds_marks_nor_leaves_them(run):
    run("a", BAD)
    assert run("b", others=[step("b", reads="a", gate="never")]).success
    run("a", BAD, gate="never")
    assert run("b").success


def test_a_mark_is_kept_by_partition(run):
    def day(number, selection, verdict="written", **options):
        return run(selection, verdict, partition=f"2024-03-0{number}", partitions_def=DAILY, **options)

    day(1, "ab"), day(2, "ab"), day(1, "a", BAD), day(2, "a")
    assert "a, partition 2024-03-01, since" in day(1, "b").failed["b"]
    outcome = day(2, "b")
    assert outcome.success
    assert list(map(str, outcome.repo.storage.get_materialized_partitions("a"))) == ["2024-03-02"]
    every = [rs.AssetDef.dep("a", rs.PartitionMapping.all_partitions())]
    assert "bad data" in day(2, "b", others=[step("b", partitions_def=DAILY, deps=every)]).failed["b"]
    assert "bad data" in run("b", others=[step("b", deps=every)], partitions_def=DAILY).failed["b"]
    day(1, "a")
    assert day(1, "b").success


def test_the_gate_looks_through_a_view_but_not_through_a_table(run):
    others = [
        step("v", reads="a", metadata={"table/view": "true"}),
        step("t", reads="a"),
        step("x", reads="v"),
        step("y", reads="t"),
    ]
    run("avtxy", others=others), run("a", BAD, others=others)
    assert set(run("xy", others=others).failed) == {"x"}


def test_a_plain_asset_minds_the_gate_with_one_line(run):
    @rs.Asset(deps=[rs.AssetDef.dep("a")])
    def p(context: rs.AssetExecutionContext) -> rs.Materialization:
        kit.check_gate(context)
        return rs.Materialization()

    assert run("ap", others=[p]).success
    run("a", BAD, others=[p])
    assert "bad data" in run("p", others=[p]).failed["p"]


def test_a_model_that_is_recorded_and_then_fails_its_test_turns_missing(executor):
    def body(context):
        with kit.Ledger(context, "ab", title="run") as ledger:
            yield from map(ledger.written, "ab")
        with kit.Ledger(context, [], title="test", read_only=True) as ledger:
            ledger.failed(context.output_selection[1], "unique", bad_data=True)

    asset = kit.multi_asset(body, [rs.AssetDef("a", pool="one"), rs.AssetDef("b", pool="one")])
    outcome = materialize([asset], executor=executor, pool_limits={"one": 1})
    assert outcome.staleness == {"a": "Missing", "b": "Missing"}


@pytest.mark.parametrize("verdict", ["untouched", "passed", EMPTY])
def test_a_run_that_changes_nothing_leaves_everything_as_fresh_or_stale_as_it_was(run, verdict):
    run("ab")
    assert run("a", verdict).staleness == {"a": "UpToDate", "b": "UpToDate"}
    run("a")
    assert run("a", verdict).staleness == {"a": "UpToDate", "b": "Stale"}


def test_a_step_with_many_outputs_keeps_their_versions_too():
    def versions(changed, storage):
        def body(context):
            with kit.Ledger(context, context.output_selection, title="") as ledger:
                yield from (ledger.written(name, changed=changed) for name in ledger.pending)

        materialize(
            [kit.multi_asset(body, [rs.AssetDef(f"t{n}", code_version="1") for n in range(120)])], storage=storage
        )
        return {record.last_data_version for record in storage.get_asset_records()}

    first = versions(True, storage := memory_storage())
    assert len(first) == 120
    assert versions(False, storage) == first
    assert versions(True, storage).isdisjoint(first)


def test_an_observation_of_the_bodys_own_keeps_the_version_too(run):
    def body():
        yield rs.Observation(output_name="a")

    assets = [kit.multi_asset(body, [rs.AssetDef("a", code_version="1")]), step("b", reads="a")]
    outcome = materialize(assets, selection=["a"], storage=run("ab").repo.storage)
    assert (set(outcome.observed), outcome.staleness) == ({"a"}, {"a": "UpToDate", "b": "UpToDate"})


def test_a_spoiled_table_shows_as_missing(run):
    run("ab")
    assert run("a", ("untouched", {"spoiled": True})).staleness == {"a": "Missing", "b": "Stale"}


def test_an_observation_leaves_a_missing_asset_missing(run):
    assert run("a", "untouched").staleness["a"] == "Missing"


@pytest.mark.parametrize(
    ("failure", "b"), [("failed", "Stale"), (("failed", {"changed": False}), "UpToDate"), ("tested", "UpToDate")]
)
@pytest.mark.parametrize("verdict", ["untouched", EMPTY])
def test_after_a_failure_that_may_have_written_the_version_is_new(run, failure, verdict, b):
    run("ab"), run("a", failure)
    assert run("a", verdict).staleness == {"a": "UpToDate", "b": b}
    run("b")
    assert run("a", verdict).staleness["b"] == "UpToDate"


def test_after_a_kill_the_version_is_new_and_the_mark_is_there(tmp_path):
    def run(selection, a):
        assets = [step("a", a), step("b", reads="a"), step("c"), step("d", reads="c")]
        outcome = materialize(assets, selection=selection, storage=embedded_storage(str(tmp_path)))
        return outcome.staleness, outcome.failed

    run(None, "written")
    program = """
import os, sys, rivers as rs, rivers_integration_kit as kit
from rivers_integration_kit.testing import materialize
def body(context):
    with kit.Ledger(context, "ac", title="") as ledger:
        ledger.failed("c", "half written", bad_data=True)
        os.kill(os.getpid(), 9)
        yield
outputs = [rs.AssetDef(name, code_version="1") for name in "ac"]
materialize([kit.multi_asset(body, outputs)], storage=rs.Storage.embedded(sys.argv[1]))
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -signal.SIGKILL
    staleness, failed = run(["a", "d"], EMPTY)
    assert staleness["b"] == "Stale"
    assert "half written" in failed["d"]


def test_a_version_that_rivers_recorded_before_there_was_a_journal_is_kept():
    plain = rs.Asset(name="a", code_version="1")(lambda: rs.Materialization())
    before = materialize([plain, step("b", reads="a")])
    after = materialize([step("a", EMPTY), step("b", reads="a")], selection=["a"], storage=before.repo.storage)
    assert after.staleness == {"a": "UpToDate", "b": "UpToDate"}


def test_a_version_of_the_tools_own_is_recorded_and_kept(run):
    run("a", ("written", {"data_version": "v7"}))
    assert run("a", "untouched").repo.storage.get_asset_record("a").last_data_version == "v7"


def test_edited_code_is_not_recorded_under_the_loaded_codes_version(run):
    run("ab")
    outcome = run("ab", ("written", {"edited": True}))
    assert (outcome.success, set(outcome.materialized)) == (True, {"b"})
    assert "edited after" in outcome.observed["a"]["reason"]
    assert outcome.staleness == {"a": "Missing", "b": "Stale"}
    assert run("ab").staleness == {"a": "UpToDate", "b": "UpToDate"}
    assert run("a", ("failed", {"edited": True})).staleness["a"] == "Missing"


def test_a_worker_that_imports_edited_definitions_does_not_record_them_as_the_loaded_ones(tmp_path, monkeypatch):
    (tmp_path / "version").write_text("1")
    (tmp_path / "edited_definitions.py").write_text("""
import pathlib, rivers as rs, rivers_integration_kit as kit
def a(context):
    yield rs.Materialization(output_name="a")
a = kit.multi_asset(a, [rs.AssetDef("a", code_version=pathlib.Path("version").read_text())])
""")
    program = """
import pathlib, rivers as rs, edited_definitions
from rivers_integration_kit.testing import materialize
pathlib.Path("version").write_text("2")
outcome = materialize([edited_definitions.a], executor=rs.Executor.parallel(2))
assert (outcome.success, outcome.staleness) == (True, {"a": "Missing"}), outcome
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def counter(context):
    journal = kit.Journal(context)
    journal.write("a", "test/runs", runs := (journal.read("a", "test/runs") or 0) + 1)
    yield rs.Materialization(output_name="a", metadata={"runs": runs, "pid": os.getpid()})


def test_a_plugin_keeps_notes_from_run_to_run(executor):
    storage = memory_storage()
    *_, last = (
        materialize([kit.multi_asset(counter, [rs.AssetDef("a")])], executor=executor, storage=storage) for _ in "123"
    )
    assert "3" in last.materialized["a"]["runs"]
    assert (str(os.getpid()) in last.materialized["a"]["pid"]) == isinstance(executor, rs.Executor.InProcess)
    stored = storage.kv_get('rivers-integrations:["default", "note", "a", "test/runs"]')
    assert json.loads(stored) == {"format": 1, "value": 3}


def test_many_threads_can_write_one_note_and_one_mark_at_once():
    @rs.Asset
    def a(context: rs.AssetExecutionContext) -> rs.Materialization:
        def write(number):
            kit.Journal(context).write("a", "test/last", number)
            kit.Ledger(context, [], title="").failed("b", "unique", bad_data=True)
            kit.Ledger(context, [], title="").passed("b")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(100)))
        return rs.Materialization()

    assert materialize([a, step("b")], selection=["a"]).failed == {}


def test_an_entry_of_a_later_format_is_refused():
    storage = memory_storage()
    storage.kv_set('rivers-integrations:["default", "version", "a"]', b'{"format": 2}')
    assert "Upgrade rivers-integration-kit" in materialize([step("a")], storage=storage).failed["a"]


def test_a_job_and_a_backfill_reach_the_journal():
    a, b = step("a", BAD, partitions_def=DAILY), step("b", reads="a", partitions_def=DAILY)
    days = [rs.PartitionKey.single(f"2024-03-0{number}") for number in (1, 2)]
    with rs.CodeRepository(assets=[a, b], jobs=[rs.Job("only_a", assets=[a])]) as repo:
        repo.get_job("only_a").execute(partition_key=days[0], raise_on_error=False)
        repo.backfill(["b"], partition_keys=days)
        assert repo.storage.get_materialized_partitions("b") == days[1:]


def test_a_run_that_rivers_daemon_starts_reaches_the_journal():
    a = step("a", BAD)
    storage = materialize([step("a")]).repo.storage
    sensor = rs.Sensor(name="now", job_name="only_a", minimum_interval="1h", default_status=rs.SensorStatus.Running)
    sensor = sensor(lambda context: rs.RunRequest())
    with rs.CodeRepository(assets=[a], jobs=[rs.Job("only_a", assets=[a])], sensors=[sensor]) as repo:
        repo.resolve(storage)
        daemon = rs._core.AutomationDaemon(repo=repo, storage=storage)
        daemon.start()
        try:
            wait_until(lambda: storage.compute_staleness()["a"][0] == "Missing", 30)
        finally:
            daemon.stop()


def test_a_step_that_cannot_reach_the_journal_fails_and_names_the_version(monkeypatch):
    asset = step("a")
    monkeypatch.setattr(rs.CodeRepository, "materialize", rs.CodeRepository.materialize.__wrapped__)
    assert f"journal in the run's storage with rivers {host.RIVERS.installed}" in materialize([asset]).failed["a"]


@pytest.mark.parametrize("lead", [0, -1])
def test_on_an_untested_rivers_the_lead_rule_is_tried_out(monkeypatch, request, lead):
    monkeypatch.setattr(host.steps, "RIVERS", kit.TestedVersions("rivers", ("0.1",)))
    monkeypatch.setattr(host.steps, "lead_output", lambda context: context.output_selection[lead])
    host.prove_lead_rule.cache_clear()
    request.addfinalizer(host.prove_lead_rule.cache_clear)
    error = materialize([step("a")]).failed.get("a", "")
    assert (f"downstream steps with rivers {host.RIVERS.installed}" in error) == (lead != 0)
