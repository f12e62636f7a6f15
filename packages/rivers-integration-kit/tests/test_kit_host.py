"""Pins what the kit works around. When one of these fails, a release of rivers may let us delete the workaround."""

import datetime
import subprocess
import sys

import pyarrow as pa
import pytest
import rivers as rs
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_integration_kit.testing import materialize


def plain_asset(body, **options):
    return rs.Asset.from_multi(body, output_defs=[rs.AssetDef("a"), rs.AssetDef("b")], **options)


def test_rivers_does_not_retry_a_generator():
    attempts = []

    def body():
        attempts.append(1)
        raise OSError
        yield

    assert not materialize([plain_asset(body, retry=rs.RetryPolicy(2))]).success
    assert attempts == [1]


@pytest.mark.parametrize(("succeeds", "dependents_run"), [(0, True), (1, False)])
def test_rivers_skips_dependents_only_when_the_lead_fails(executor, succeeds, dependents_run):
    def body(context):
        yield rs.Materialization(output_name=context.output_selection[succeeds])

    @rs.Asset(deps=[rs.AssetDef.dep("a"), rs.AssetDef.dep("b")])
    def reader() -> rs.Materialization:
        return rs.Materialization()

    assert ("reader" in materialize([plain_asset(body), reader], executor=executor).materialized) == dependents_run


def test_rivers_passes_keyword_only_parameters_by_position():
    def body(context, *, tool):
        yield

    assert "positional argument" in materialize([plain_asset(body)], {"tool": rs.Resource()}).failed["a"]


def test_a_policy_hides_its_backoff_and_a_context_cannot_be_narrowed():
    assert not hasattr(rs.RetryPolicy(backoff=rs.Backoff.constant(1)), "backoff")
    with pytest.raises(AttributeError):
        rs.AssetExecutionContext("a", output_selection=["a", "b"]).output_selection = ["a"]


def test_rivers_gives_no_window_for_a_run_of_several_partitions():
    daily = rs.PartitionsDefinition.daily(datetime.datetime(2024, 3, 1))
    keys = [rs.PartitionKey.single("2024-03-01"), rs.PartitionKey.single("2024-03-02")]
    assert rs.PartitionContext(keys, daily).time_window() is None


def test_an_output_def_can_be_completed_and_keeps_what_the_user_set():
    output = rs.AssetDef("a", metadata={"table/name": "mine"}, code_version="1", deps=[rs.AssetDef.dep("x")])
    kit.complete(output, metadata=kit.table_metadata("raw", "a", duckdb=True), code_version="2", deps=["x", "y"])
    assert output.metadata == {"table/name": "mine", "table/schema": "raw", "duckdb/schema": "raw", "duckdb/table": "a"}
    assert (output.code_version, [dep.name for dep in output.deps]) == ("1", ["x", "y"])


def test_rivers_takes_a_schema_made_without_pyarrow():
    types = {
        "DECIMAL(10, 2)": pa.decimal128(10, 2),
        "timestamp with time zone": pa.timestamp("us", "UTC"),
        "timestamp without time zone": pa.timestamp("us"),
        "TIMESTAMP_NTZ": pa.timestamp("us"),
        "INTEGER[]": pa.list_(pa.int32()),
        "double precision": pa.float64(),
        "geometry": pa.string(),
    }
    schema = pa.schema(kit.column_schema(kit.Column(name, name, "About it") for name in types).raw_value())
    assert dict(zip(schema.names, schema.types, strict=True)) == types
    assert schema.field("geometry").metadata == {b"type": b"geometry", b"description": b"About it"}


def test_two_steps_of_one_name_are_refused_because_rivers_merges_them():
    def body(context):
        yield from (rs.Materialization(output_name=name) for name in context.output_selection)

    outcome = materialize([kit.multi_asset(body, [rs.AssetDef(name)]) for name in "ab"])
    assert outcome.materialized == {}
    assert "Two steps are named 'body'" in outcome.failed["a"]


def test_rivers_runs_an_asset_between_two_outputs_of_a_step_out_of_order():
    ran = []

    def body():
        for name in "ab":
            ran.append(name)
            yield rs.Materialization(output_name=name)

    @rs.Asset(deps=[rs.AssetDef.dep("a")])
    def between() -> rs.Materialization:
        ran.append("between")
        return rs.Materialization()

    step = rs.Asset.from_multi(
        body, output_defs=[rs.AssetDef("a"), rs.AssetDef("b", deps=[rs.AssetDef.dep("between")])]
    )
    assert materialize([step, between]).success
    assert ran != ["a", "between", "b"]


def test_an_observation_without_a_version_makes_rivers_forget_the_data():
    def body(result):
        yield result(output_name="a")

    def run(result, storage=None):
        step = rs.Asset.from_multi(lambda: (yield from body(result)), [rs.AssetDef("a")], name="a")
        return materialize([step], storage=storage)

    first = run(rs.Materialization)
    assert first.staleness == {"a": "UpToDate"}
    assert run(rs.Observation, first.repo.storage).staleness == {"a": "Missing"}


def test_neither_a_context_nor_a_job_leads_to_the_storage():
    assert not [name for owner in (rs.AssetExecutionContext, rs.Job) for name in dir(owner) if "storage" in name]
    with pytest.raises(AttributeError):
        rs.AssetExecutionContext("a").note = 1


def test_a_result_cannot_say_which_code_version_made_it():
    with pytest.raises(TypeError):
        rs.Materialization(code_version="1")


def test_rivers_storage_cannot_list_or_swap_keys_and_warns_of_an_empty_set():
    assert {name for name in dir(rs.Storage) if name.startswith("kv_")} == {"kv_get", "kv_set"}
    with pytest.warns(UserWarning, match="No dynamic partitions"):
        memory_storage().get_dynamic_partitions("none")


def test_importing_the_kit_leaves_rivers_as_it_is():
    program = """
import rivers as rs
before = dict(vars(rs.CodeRepository)), dict(vars(rs.Job))
import rivers_integration_kit
assert before == (vars(rs.CodeRepository), vars(rs.Job))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
