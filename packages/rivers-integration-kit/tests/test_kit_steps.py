import asyncio
import datetime
import json
import os
import time

import pytest
import rivers as rs
from pydantic import BaseModel, SecretStr

import rivers_integration_kit as kit
from rivers_integration_kit import host
from rivers_integration_kit.steps import ledger
from rivers_integration_kit.steps.retries import retry_delay
from rivers_integration_kit.testing import materialize, wait_until


class Vault(kit.ToolResource):
    password: SecretStr = SecretStr("hunter-two")


def outputs(*names):
    return [rs.AssetDef(name) for name in names]


def tool(context, verdicts):
    """Stands for a plugin: each selected output is written, unless `verdicts` has arguments for its failure."""
    with kit.Ledger(context, context.output_selection, title="The tool failed") as account:
        for name in context.output_selection:
            if name in verdicts:
                account.failed(name, "no such table", **verdicts[name])
            else:
                yield account.written(name, {"rows": 1})


def reader_of(name):
    @rs.Asset(name="reader", deps=[rs.AssetDef.dep(name)])
    def reader() -> rs.Materialization:
        return rs.Materialization()

    return reader


@pytest.mark.parametrize("is_async", [False, True])
def test_a_retry_runs_the_body_again_with_only_the_unfinished_outputs(executor, tmp_path, is_async):
    trace = tmp_path / "trace"
    trace.touch()

    def attempt(context):
        try:
            yield from tool(context, {} if trace.read_text() else {"b": {}})
        finally:
            trace.write_text(trace.read_text() + "".join(context.output_selection) + " ")

    async def async_attempt(context):
        async for result in kit.Iteration(attempt(context)):
            yield result

    policy = rs.RetryPolicy(max_retries=2)
    asset = kit.multi_asset(async_attempt if is_async else attempt, outputs("a", "b", "c"), retry=policy)
    outcome = materialize([asset], executor=executor)
    assert (outcome.failed, set(outcome.materialized)) == ({}, {"a", "b", "c"})
    assert trace.read_text() == "abc b "


def test_retries_wait_and_end_with_the_last_error():
    started = []

    def body(context):
        started.append(time.monotonic())
        yield from tool(context, {"b": {}})

    policy = rs.RetryPolicy(max_retries=2, backoff=rs.Backoff.constant(0.1))
    outcome = materialize([kit.multi_asset(body, outputs("a", "b"), retry=policy)])
    assert len(started) == 3
    assert started[2] - started[0] >= 0.2
    assert set(outcome.materialized) == {"a"}
    assert "- b: no such table" in outcome.failed["b"]


def test_an_output_that_could_double_its_rows_is_not_retried():
    attempts = []

    def body(context):
        attempts.append(1)
        yield from tool(context, {"b": {"retry": False}})

    outcome = materialize([kit.multi_asset(body, outputs("a", "b"), retry=rs.RetryPolicy(3))])
    assert attempts == [1]
    assert "Not retrying" in outcome.log


def test_a_step_whose_outputs_all_finished_is_not_run_again():
    attempts = []

    def body(context):
        attempts.append(1)
        yield from tool(context, {})
        raise OSError("clean-up failed")

    outcome = materialize([kit.multi_asset(body, outputs("a"), retry=rs.RetryPolicy(3))])
    assert (attempts, outcome.success, set(outcome.materialized)) == ([1], False, {"a"})


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [
        (None, [0, 0, 0]),
        (rs.Backoff.constant(1.5), [1.5, 1.5, 1.5]),
        (rs.Backoff.linear(2, initial=1, max_delay=6), [3, 5, 6]),
        (rs.Backoff.exponential(1, factor=3), [1, 3, 9]),
        (rs.Backoff.fixed([4, 7]), [4, 7, 7]),
    ],
)
def test_each_backoff_gives_rivers_own_delays(backoff, expected):
    policy = host.policy_fields(rs.RetryPolicy(3, backoff=backoff))
    assert [retry_delay(policy, OSError(), failures) for failures in (1, 2, 3, 4)] == [*expected, None]


def test_jitter_spreads_the_delay_within_its_fraction():
    policy = host.policy_fields(rs.RetryPolicy(backoff=rs.Backoff.constant(10, jitter=0.2)))
    delays = {retry_delay(policy, OSError(), 1) for _ in range(20)}
    assert len(delays) > 1
    assert all(8 <= delay <= 12 for delay in delays)


def caused_by(cause):
    error = kit.ToolError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("retry_on", "error", "retried"),
    [
        (rs.RetryOn.TRANSIENT, ValueError(), False),
        (rs.RetryOn.TRANSIENT, caused_by(kit.ToolTimeout()), True),
        ([ConnectionError], ConnectionResetError(), True),
        ([ConnectionError], caused_by(ConnectionResetError()), True),
        ([ConnectionError], kit.ToolError(), False),
        ([rs.FailureReason.OUT_OF_MEMORY], MemoryError(), True),
        ([rs.FailureReason.ERROR], ValueError(), True),
    ],
)
def test_retry_on_holds(retry_on, error, retried):
    assert (retry_delay(host.policy_fields(rs.RetryPolicy(retry_on=retry_on)), error, 1) is not None) == retried


@pytest.mark.parametrize(("options", "message"), [({"retry": "patient"}, "by name"), ({"gate": "all"}, "bad_data")])
def test_options_that_cannot_work_are_refused_at_definition(options, message):
    with pytest.raises(ValueError, match=message):
        kit.multi_asset(lambda context: (), outputs("a"), **options)


@pytest.mark.parametrize(
    ("gate", "bad_data", "closed"),
    [("bad_data", True, True), ("bad_data", False, False), ("any_failure", False, True), ("never", True, False)],
)
def test_the_gate_decides_whether_downstream_runs(executor, gate, bad_data, closed):
    def body(context):
        yield from tool(context, {"b": {"bad_data": bad_data}})

    outcome = materialize([kit.multi_asset(body, outputs("a", "b", "c"), gate=gate), reader_of("b")], executor=executor)
    assert set(outcome.materialized) == ({"c"} if closed else {"a", "c", "reader"})
    assert ("a is reported as failed although it finished" in outcome.failed["b"]) == closed


def test_the_gate_closes_even_when_the_body_swallows_the_error():
    def body(context):
        try:
            yield from tool(context, {"b": {"bad_data": True}})
        except kit.ToolError:
            context.log.info("carrying on")

    outcome = materialize([kit.multi_asset(body, outputs("a", "b")), reader_of("b")])
    assert outcome.materialized == {}
    assert "bad data in b" in outcome.failed["a"]


def test_a_retry_that_replaces_the_bad_data_opens_the_gate():
    verdicts = [{}, {"b": {"bad_data": True}}]

    def body(context):
        yield from tool(context, verdicts.pop())

    outcome = materialize([kit.multi_asset(body, outputs("a", "b"), retry=rs.RetryPolicy()), reader_of("b")])
    assert set(outcome.materialized) == {"a", "b", "reader"}


def test_what_the_body_registers_on_its_context_stays_with_its_output_through_gate_and_retry():
    failures = [OSError()]

    def body(context):
        assert isinstance(context, rs.AssetExecutionContext)
        for name in context.output_selection:
            if name == "c" and failures:
                raise failures.pop()
            context.add_output_metadata({"about": name})
            context.register_data_version(f"v-{name}")
            yield rs.Materialization(output_name=name)

    outcome = materialize([kit.multi_asset(body, outputs("a", "b", "c"), retry=rs.RetryPolicy())])
    for name in "abc":
        assert outcome.repo.storage.get_latest_materialization(name).data_version == f"v-{name}"
        assert name in outcome.materialized[name]["about"].split('"')


def test_bodies_of_every_shape_run(executor):
    def keyword_only(context, *, vault: Vault, unused=1):
        yield rs.Materialization(output_name="keyword", metadata={"length": len(vault.password)})

    def without_context(vault):
        yield rs.Materialization(output_name="bare")

    def returns_iterator(ctx: kit.Context):
        return tool(ctx, {})

    async def returns_dict() -> dict:
        await asyncio.sleep(0)
        return {"mapped": rs.Materialization(metadata={"rows": 7})}

    bodies = {"keyword": keyword_only, "bare": without_context, "returned": returns_iterator, "mapped": returns_dict}
    assets = [kit.multi_asset(body, outputs(name)) for name, body in bodies.items()]
    outcome = materialize(assets, {"vault": Vault()}, executor=executor)
    assert (outcome.failed, set(outcome.materialized)) == ({}, set(bodies))
    assert "7" in outcome.materialized["mapped"]["rows"]


def test_one_step_per_output_skips_exactly_the_dependents_of_a_failure(executor):
    defs = [*outputs("a", "b"), *(rs.AssetDef(f"after_{name}", deps=[rs.AssetDef.dep(name)]) for name in "ab")]
    assets = kit.asset_per_output(defs, lambda name: lambda context, _: tool(context, {"b": {}}), resource_key="vault")
    outcome = materialize(assets, {"vault": Vault()}, executor=executor)
    assert set(outcome.materialized) == {"a", "after_a"}


def test_a_resources_secret_reaches_no_log_error_traceback_or_metadata(executor):
    def body(context, vault: Vault):
        password = vault.password.get_secret_value()
        context.log.info("logging in with %s", password)
        with kit.Ledger(context, ["a", "b"], title="failed") as account:
            sql = rs.MetadataValue.sql(f"LOGIN {password}")
            yield account.written("a", {"text": password, "sql": sql, "json": {"deep": [password]}, "none": None})
            try:
                raise OSError(2, "refused", password)
            except OSError as error:
                raise KeyError(password) from error

    outcome = materialize([kit.multi_asset(body, outputs("a", "b"))], {"vault": Vault()}, executor=executor)
    assert set(outcome.materialized["a"]) == {"text", "sql", "json"}
    assert "logging in with ***" in outcome.log
    assert "refused" in outcome.log
    assert "hunter" not in outcome.everything


def test_an_output_that_the_tool_never_mentions_fails_and_one_left_alone_is_only_observed():
    def body(context):
        with kit.Ledger(context, context.output_selection, title="The tool failed") as account:
            yield account.untouched("a", "unchanged")

    outcome = materialize([kit.multi_asset(body, outputs("a", "b"))])
    assert (outcome.materialized, set(outcome.observed), set(outcome.failed)) == ({}, {"a"}, {"b"})
    assert "b: the tool did not report it as written" in outcome.failed["b"]


def test_the_error_names_every_output_and_stays_bounded():
    names = [f"table_{number}" for number in range(2000)]
    with pytest.raises(kit.ToolError) as raised, kit.Ledger(None, names, title="failed") as account:
        for name in names:
            account.failed(name, f"{name} " + "x" * 20_000)
    assert all(f"{name}:" in str(raised.value) or f"{name}," in str(raised.value) for name in names)
    assert len(str(raised.value)) < 700_000


def test_outside_a_step_the_ledger_still_masks_errors():
    with pytest.raises(kit.ToolError) as raised, kit.Ledger(None, [], title="failed") as account:
        account.masker.add("hunter-two")
        raise OSError(2, "refused", "hunter-two")
    assert str(raised.value) == "FileNotFoundError: [Errno 2] refused: '***'"
    assert raised.value.__context__ is None


def test_a_long_step_logs_its_progress_and_what_it_waits_for(monkeypatch, caplog):
    monkeypatch.setattr(ledger, "PROGRESS_EVERY", 0.01)
    caplog.set_level("INFO")
    with kit.Ledger(None, ["a", "b"], title="failed") as account:
        account.written("a")
        wait_until(lambda: "1 of 2 done, waiting for b" in caplog.text)
        account.written("b")
    assert "b: written (2 of 2 done)" in caplog.text


def partition_in(definition, *keys):
    return kit.partition_of(rs.AssetExecutionContext("a", partition=rs.PartitionContext(list(keys), definition)))


def test_a_partition_is_a_key_and_a_half_open_window():
    def day(number):
        return datetime.datetime(2024, 3, number)

    daily, regions = rs.PartitionsDefinition.daily(day(1)), rs.PartitionsDefinition.static_(["east", "west"])
    first, second, fourth = (rs.PartitionKey.single(f"2024-03-0{number}") for number in (1, 2, 4))
    assert kit.partition_of(rs.AssetExecutionContext("a")) is None
    assert partition_in(daily, first) == kit.Partition("2024-03-01", day(1), day(2))
    assert partition_in(daily, second, first) == kit.Partition("2024-03-01..2024-03-02", day(1), day(3))
    assert partition_in(regions, rs.PartitionKey.single("east")) == kit.Partition("east")
    both = rs.PartitionsDefinition.multi({"day": daily, "region": regions})
    key = rs.PartitionKey.multi({"day": "2024-03-02", "region": "east"})
    assert partition_in(both, key) == kit.Partition("day=2024-03-02|region=east", day(2), day(3))
    with pytest.raises(ValueError, match="unbroken"):
        partition_in(daily, first, fourth)


def test_json_metadata_stays_json_when_a_number_is_a_secret():
    with kit.Ledger(None, ["a"], title="failed") as account:
        account.masker.add("1")
        result = account.written("a", {"counts": rs.MetadataValue.json('{"rows": 1, "code": "1"}')})
    assert json.loads(result.metadata["counts"].value) == {"rows": 1, "code": "***"}


def leave_alone(context):
    with kit.Ledger(context, context.output_selection, title="The tool failed") as account:
        for name in context.output_selection:
            yield account.untouched(name, "not this command's work")


def test_a_lone_output_can_be_left_alone(executor):
    outcome = materialize([kit.multi_asset(leave_alone, outputs("a"))], executor=executor)
    assert (outcome.success, set(outcome.observed)) == (True, {"a"})


def test_of_several_commands_the_one_that_writes_or_fails_an_output_decides():
    def body(context):
        yield from leave_alone(context)
        yield from tool(context, {"b": {}})

    def other_order(context):
        yield from tool(context, {})
        yield from leave_alone(context)

    outcome = materialize([kit.multi_asset(body, outputs("a", "b")), kit.multi_asset(other_order, outputs("c"))])
    assert (set(outcome.materialized), outcome.observed, set(outcome.failed)) == ({"a", "c"}, {}, {"b"})


def test_outputs_left_alone_do_not_succeed_when_the_body_breaks_off():
    def body(context):
        yield from leave_alone(context)
        raise OSError

    assert set(materialize([kit.multi_asset(body, outputs("a", "b"))]).failed) == {"a", "b"}


def test_a_plugins_memory_lasts_through_retries():
    def body(context):
        memory = kit.memory_of(context)
        memory["attempt"] += 1
        yield from tool(context, {} if memory["attempt"] == 2 else {"a": {}})

    asset = kit.multi_asset(body, outputs("a"), retry=rs.RetryPolicy(), memory={"attempt": 0})
    assert [materialize([asset]).success for _ in range(2)] == [True, True]


class Settings(BaseModel):
    rows: int = 1


def test_a_body_gets_its_config_and_a_reference_as_override(executor):
    def body(context: rs.AssetExecutionContext[Settings], vault: "Vault"):
        with kit.Ledger(context, ["a"], title="failed") as account:
            path = kit.resolve(vault.password, account.masker)
            yield account.written("a", {"rows": context.config.rows, "resolved": path == os.environ["PATH"]})

    config = {"assets": {"a": {"config": {"rows": 42}}}, "resources": {"vault": {"password": "${PATH}"}}}
    outcome = materialize([kit.multi_asset(body, outputs("a"))], {"vault": Vault()}, executor=executor, config=config)
    assert outcome.failed == {}
    assert ("42" in outcome.materialized["a"]["rows"], "true" in outcome.materialized["a"]["resolved"]) == (True, True)


def test_a_step_gets_its_partition_under_each_executor(executor):
    def body(context):
        yield rs.Materialization(output_name="a", metadata={"end": str(kit.partition_of(context).end)})

    daily = rs.PartitionsDefinition.daily(datetime.datetime(2024, 3, 1))
    asset = kit.multi_asset(body, outputs("a"), partitions_def=daily)
    outcome = materialize([asset], executor=executor, partition="2024-03-05")
    assert outcome.success
    assert "2024-03-06 00:00:00" in outcome.materialized["a"]["end"]
