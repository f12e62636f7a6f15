import json

import pytest
import rivers as rs
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_airbyte import AirbyteConnection, AirbyteStream, connection_assets, sync_task, table_assets
from rivers_airbyte.definition.columns import columns_of
from rivers_integration_kit.testing import materialize


def values(metadata):
    """Stored metadata as plain values."""
    return {key: next(iter(json.loads(text).values())).get("value") for key, text in metadata.items()}


def outputs(asset):
    return {output.name: output for output in asset.output_defs}


def schema_of(columns):
    def described():
        return rs.Materialization(metadata={"rivers/schema": kit.column_schema(kit.Column(*each) for each in columns)})

    return materialize([rs.Asset(described)]).materialized["described"]["rivers/schema"]


def test_mixing_up_a_connection_and_its_id_is_named(server, airbyte):
    connection = airbyte.get_connection(server.add_connection())
    with pytest.raises(TypeError, match=r"get_connection\(id\)"):
        airbyte.connection_asset(connection.connection_id)
    for call in (airbyte.get_connection, airbyte.sync, sync_task, lambda given: table_assets(given, ["boats"])):
        with pytest.raises(TypeError, match=r"connection\.connection_id, not AirbyteConnection"):
            call(connection)


def test_a_misspelt_table_is_told_the_nearest_ones(server, airbyte):
    declared = table_assets(server.add_connection(prefix="in_"), ["in_trip"])
    assert "Its nearest tables: in_trips, in_boats" in materialize([declared], {"airbyte": airbyte}).failed["in_trip"]
    assert server.jobs == []


def test_a_connection_has_the_bundled_names_and_metadata_and_a_schema(server, airbyte, executor):
    key = server.add_connection(f"Tide Log → DW ({type(executor).__name__})", ["port.Boat Trips", "crew"], prefix="T_")
    server.connections[key]["configurations"]["streams"][1] |= {"selectedFields": [{"fieldPath": ["id"]}]}
    asset = airbyte.connection_asset(airbyte.get_connection(key))
    assert asset.name == f"airbyte_tide_log_dw_{type(executor).__name__.lower()}_"
    assert [(each.name, each.kinds) for each in asset.output_defs] == [
        ("T_Boat Trips", ["airbyte"]),
        ("T_crew", ["airbyte"]),
    ]
    outcome = materialize([asset], {"airbyte": airbyte}, executor=executor)
    trips, crew = outcome.materialized["T_Boat Trips"], outcome.materialized["T_crew"]
    assert values(trips).items() >= {
        ("airbyte/stream", "port.Boat Trips"),
        ("table/rows_written", 7),
        ("airbyte/records_committed", 7),
        ("airbyte/bytes_committed", 70),
        ("airbyte/job_id", 41),
        ("airbyte/connection_id", key),
    }
    assert values(crew)["airbyte/records_committed"] == 8
    assert trips["rivers/schema"] == schema_of([("id", "bigint"), ("seen", "timestamptz")])
    assert crew["rivers/schema"] == schema_of([("id", "bigint")])
    assert "airbyte/note" not in trips


def test_json_schemas_become_column_types():
    cases = [
        ("bigint", {"type": "number", "airbyte_type": "integer"}),
        ("double", {"type": ["integer", "number", "null"]}),
        ("timestamp", {"type": "string", "format": "date-time", "airbyte_type": "timestamp_without_timezone"}),
        ("date", {"anyOf": [{"type": "null"}, {"type": "string", "format": "date"}]}),
        ("text", {"type": "string", "format": "time"}),
        ("json", {"type": ["string", "integer"]}),
        ("json", {"type": "array", "items": {}}),
        ("json", {"$ref": "elsewhere"}),
        ("json", True),
    ]
    assert [columns_of({"a": schema})[0].type for _, schema in cases] == [kind for kind, _ in cases]


@pytest.mark.parametrize(
    ("destination", "fields", "expected"),
    [
        (("postgres", {"database": "d", "schema": "s"}), {"prefix": "x-"}, ("d", "s", "x_boats")),
        (("snowflake", {"database": "D", "schema": "S"}), {"namespaceDefinition": "source"}, ("D", "PORT", "BOATS")),
        (
            ("bigquery", {"project_id": "p", "dataset_id": "p:s"}),
            {"namespaceDefinition": "custom_format", "namespaceFormat": "in_${SOURCE_NAMESPACE}"},
            ("p", "in_port", "boats"),
        ),
        (("bigquery", {"project_id": "p", "dataset_id": "p:s"}), {}, ("p", "s", "boats")),
        (("mysql", {"database": "d"}), {}, (None, "d", "boats")),
        (("postgres", {}), {"prefix": "1 \tÅ-é船"}, (None, "public", "_1_A_e_boats")),
        (("redshift", {"schema": "S"}), {"prefix": "1 Å"}, (None, "s", "_1_aboats")),
        (("clickhouse", {"database": "d-1"}), {"prefix": "1 Å"}, (None, "d_1", "_1_Aboats")),
        (("databricks", {"database": "c", "schema": "S"}), {"prefix": "1 Å"}, ("c", "s", "1_aboats")),
        (("bigquery", {"dataset_id": "9s"}), {"prefix": "9"}, (None, "9s", "_9boats")),
        (("bigquery", {"dataset_id": "-s"}), {}, (None, "n_s", "boats")),
        (("motherduck", {}), {"namespaceDefinition": "source", "prefix": "1 Å"}, (None, "main", "_1__boats")),
        (("duckdb", {}), {"namespaceDefinition": "source"}, (None, "main", "_airbyte_raw_boats")),
    ],
)
def test_outputs_say_where_their_table_is(server, airbyte, destination, fields, expected):
    target = server.add_destination(destination[0], **destination[1])
    connection = airbyte.get_connection(server.add_connection(streams=["port.boats"], destinationId=target, **fields))
    [output] = airbyte.connection_asset(connection).output_defs
    assert tuple(output.metadata.get(f"table/{key}") for key in ("database", "schema", "name")) == expected
    assert ("duckdb/table" in output.metadata) == ("duck" in destination[0])


@pytest.mark.parametrize(
    ("kind", "settings", "stream", "pattern"),
    [
        ("postgres", {"schema": "raw"}, "Boat Trips", None),
        ("postgres", {"schema": "raw"}, "b" * 64, f"raw.{'b' * 20}*"),
        ("teradata", {"schema": "raw"}, "boat_trips", None),
        ("teradata", {"schema": "raw"}, "1 Båt-Trips", "raw.*1*B*t*Trips"),
        ("teradata", {}, "boats", "*.boats"),
    ],
)
def test_an_output_says_when_its_table_may_have_another_name(server, airbyte, kind, settings, stream, pattern):
    key = server.add_connection(streams=[stream], destinationId=server.add_destination(kind, **settings))
    [output] = airbyte.connection_asset(airbyte.get_connection(key)).output_defs
    assert (output.metadata.get("table/pattern"), "table/unknown" in output.metadata) == (pattern, bool(pattern))


def test_asset_def_fn_and_a_runs_overrides_hold(server, airbyte, make_airbyte):
    def define(connection, stream):
        return connection.output_def(stream, name=f"in_{stream.name}", metadata={"table/name": "mine"})

    connection = airbyte.get_connection(server.add_connection())
    asset = airbyte.connection_asset(connection, name="load", asset_def_fn=define, resource_key="ab", group="raw")
    assert outputs(asset)["in_boats"].metadata.items() >= {("table/name", "mine"), ("table/schema", "landing")}
    server.next_job = {"seconds": 600}
    overrides = {"resources": {"ab": {"poll_timeout": 0.1}}}
    outcome = materialize([asset], {"ab": make_airbyte()}, config=overrides)
    assert "did not finish within 0.1 s" in outcome.failed["in_boats"]
    assert server.jobs[0].status == "cancelled"


def test_one_selected_stream_says_that_the_whole_connection_was_synced(server, airbyte):
    asset = airbyte.connection_asset(airbyte.get_connection(server.add_connection()))
    outcome = materialize([asset], {"airbyte": airbyte}, selection=["trips"])
    assert list(outcome.materialized) == ["trips"]
    assert "syncs the whole connection" in outcome.materialized["trips"]["airbyte/note"]
    assert "It also writes: boats" in outcome.log


def test_shared_names_of_connections_and_streams_give_distinct_steps_and_outputs(server, airbyte):
    keys = [server.add_connection("Twin", streams) for streams in (["north.boats", "south.boats"], ["crew"])]
    for order in (keys, keys[::-1]):
        assets = [airbyte.connection_asset(airbyte.get_connection(key)) for key in order]
        assert [asset.name for asset in assets] == [f"airbyte_twin_{key[:8]}" for key in order]
    assert len(server.seen("GET .*/connections$")) == 1
    outcome = materialize(assets, {"airbyte": airbyte})
    counts = {name: values(found)["airbyte/records_committed"] for name, found in outcome.materialized.items()}
    assert counts == {"north_boats": 7, "south_boats": 8, "crew": 7}


def test_a_stream_that_the_joined_job_lacks_is_not_recorded(server, airbyte):
    key = server.add_connection()
    theirs = server.add_job(key, seconds=600)
    theirs.streams.pop()
    server.after("GET .*/jobs/41", theirs.end)
    outcome = materialize([airbyte.connection_asset(airbyte.get_connection(key))], {"airbyte": airbyte})
    assert values(outcome.materialized["boats"])["airbyte/joined_running_job"] is True
    assert "did not include the stream trips" in outcome.failed["trips"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"prefix": "new_"}, "now writes to other tables"),
        ({"status": "inactive"}, "The connection is inactive"),
        ({"configurations": {"streams": [{"name": "other"}]}}, "no longer syncs the stream boats"),
    ],
)
def test_a_connection_that_cannot_write_the_outputs_starts_no_job(server, airbyte, edit, message):
    key = server.add_connection()
    asset = airbyte.connection_asset(airbyte.get_connection(key))
    server.connections[key] |= edit
    assert message in materialize([asset], {"airbyte": airbyte}).failed["boats"]
    assert not server.jobs


@pytest.mark.parametrize("status", [401, 404, 500])
def test_without_the_configuration_api_there_is_less_metadata(server, airbyte, status):
    server.fail("/api/v1/", status, times=1000)
    outcome = materialize(
        [airbyte.connection_asset(airbyte.get_connection(server.add_connection()))], {"airbyte": airbyte}
    )
    assert set(outcome.materialized["boats"]) == {
        f"airbyte/{key}" for key in ("stream", "job_id", "connection_id", "job_url")
    }
    assert outcome.log.count("less detail") == 1


def test_an_append_of_everything_is_not_recorded_unchecked_unless_the_user_says_so(server, make_airbyte):
    server.fail("/api/v1/", 500, times=1000)
    asset = table_assets(server.add_connection(mode="full_refresh_append"), ["boats"], retry=rs.RetryPolicy(1))
    assert "did not say whether it took" in materialize([asset], {"airbyte": make_airbyte()}).failed["boats"]
    assert len(server.jobs) == 1
    assert materialize([asset], {"airbyte": make_airbyte(configuration_api_url="")}).success


@pytest.mark.parametrize("destination", ["hubspot", "unreadable"])
def test_what_an_application_may_have_rejected_is_not_recorded_unchecked(server, make_airbyte, destination):
    server.fail("/api/v1/", 500, times=1000)
    if destination == "unreadable":
        server.fail("destinations/", 403, times=1000)
    else:
        server.warehouse = server.add_destination(destination)
    asset = table_assets(server.add_connection(), ["boats"], retry=rs.RetryPolicy(1))
    failure = materialize([asset], {"airbyte": make_airbyte()}).failed["boats"]
    assert "did not say whether the destination rejected records of boats" in failure
    assert len(server.jobs) == 1
    assert materialize([asset], {"airbyte": make_airbyte(configuration_api_url="")}).success


def test_rejected_records_fail_their_output_with_no_retry(server, airbyte):
    server.rejected = 2
    asset = table_assets(server.add_connection(), ["boats"], retry=rs.RetryPolicy(max_retries=1))
    assert "rejected 2 records of boats" in materialize([asset], {"airbyte": airbyte}).failed["boats"]
    assert len(server.jobs) == 1


@pytest.mark.parametrize(("mode", "jobs"), [("incremental_append", 2), ("full_refresh_append", 1)])
def test_a_failed_job_records_nothing_and_is_retried_unless_rows_would_double(server, airbyte, mode, jobs):
    server.next_job = {"outcome": "failed", "failures": [{"externalMessage": "The disk is full"}]}
    asset = table_assets(server.add_connection(mode=mode), ["boats", "trips"], retry=rs.RetryPolicy(max_retries=1))
    outcome = materialize([asset], {"airbyte": airbyte})
    assert not outcome.materialized
    assert "The disk is full" in outcome.failed["trips"]
    assert len(server.jobs) == jobs


@pytest.mark.parametrize("reply_lost", [False, True])
def test_no_retry_doubles_an_unselected_stream_or_follows_a_start_that_may_have_worked(server, airbyte, reply_lost):
    key = server.add_connection()
    server.connections[key]["configurations"]["streams"][1]["syncMode"] = "full_refresh_append"
    server.next_job = {"outcome": "failed"}
    if reply_lost:
        server.fail("POST .*/jobs$", None, handled=True)
        server.after("POST .*/jobs$", lambda: server.fail("GET .*/jobs$", 400))
    outcome = materialize([table_assets(key, ["boats"], retry=rs.RetryPolicy(max_retries=1))], {"airbyte": airbyte})
    assert "may have appended rows of trips" in outcome.failed["boats"]
    assert len(server.jobs) == 1


@pytest.mark.parametrize(("earlier_rows", "jobs"), [(500, 1), (0, 2)])
def test_the_rows_of_every_attempt_count_as_appended(server, airbyte, earlier_rows, jobs):
    server.next_job = {"outcome": "failed", "logs": [[], []], "earlier_rows": earlier_rows, "rows": 0}
    asset = table_assets(
        server.add_connection(mode="full_refresh_append"), "boats", retry=rs.RetryPolicy(max_retries=1)
    )
    assert "boats" in materialize([asset], {"airbyte": airbyte}).failed
    assert len(server.jobs) == jobs


def test_a_job_whose_second_attempt_appended_the_rows_of_its_first_again_is_not_recorded(server, airbyte):
    key = server.add_connection()
    server.connections[key]["configurations"]["streams"][1]["syncMode"] = "full_refresh_append"
    server.next_job = {"logs": [[], []], "earlier_rows": 5}
    outcome = materialize([table_assets(key, ["boats", "trips"], gate="never")], {"airbyte": airbyte})
    assert list(outcome.materialized) == ["boats"]
    assert "appended 5 rows of trips, and then read the stream again" in outcome.failed["trips"]


def test_after_half_an_append_no_run_syncs_until_someone_else_has(server, airbyte):
    key = server.add_connection(mode="full_refresh_append")
    server.add_job(key, outcome="cancelled")
    asset = table_assets(key, ["boats"])
    assert "job 41, ended as 'cancelled'" in materialize([asset], {"airbyte": airbyte}).failed["boats"]
    assert len(server.jobs) == 1
    airbyte.sync(key)
    assert materialize([asset], {"airbyte": airbyte}).success


def test_a_step_with_deps_does_not_take_a_sync_that_began_before_they_finished(server, airbyte):
    key = server.add_connection()
    theirs = server.add_job(key, seconds=600)
    server.after("GET .*/jobs/41", theirs.end)
    upstream = rs.Asset(name="timetable")(lambda: rs.Materialization())
    outcome = materialize([upstream, table_assets(key, ["boats"], deps=[upstream])], {"airbyte": airbyte})
    assert (values(outcome.materialized["boats"])["airbyte/job_id"], theirs.status) == (42, "succeeded")


def test_a_misspelt_field_is_an_error_by_hand_and_not_in_a_reply():
    for typo in ({"primary_keys": [["id"]]}, {"mode": "incremental_append"}):
        with pytest.raises(ValueError, match=f"has no field '{next(iter(typo))}'. It has: name, namespace, sync_mode"):
            AirbyteStream(name="u", **typo)
    with pytest.raises(ValueError, match="has no field 'stream'"):
        AirbyteConnection(connection_id="a", name="a", stream=[])
    assert AirbyteStream.model_validate({"name": "u", "new": 1, "syncMode": "x"}) == AirbyteStream(
        name="u", syncMode="x"
    )


def test_a_declared_table_may_have_the_name_that_the_destination_made_of_its_stream(server, airbyte):
    asset = table_assets(server.add_connection(streams=["2026 Båtar"]), ["_2026_batar"])
    assert list(materialize([asset], {"airbyte": airbyte}).materialized) == ["_2026_batar"]


def test_declared_tables_need_no_network_and_are_checked_in_the_run(server, airbyte):
    @rs.Asset
    def timetable():
        assert not server.exchanges

    key = server.add_connection(streams=["port.Boat Trips", "a.crew", "b.crew"], prefix="in_")
    asset = table_assets(
        key,
        ["in_boat_trips", AirbyteStream(name="in_crew", namespace="b"), "in_typo"],
        database="harbour",
        schema="landing",
        deps=[timetable],
        name_prefix="raw_",
        normalization_tables={"in_boat_trips": ["in_boat_trips_stops"]},
        columns={"in_boat_trips": {"fare": "decimal(8,2)"}, "in_crew": {"properties": {"a": {"type": "boolean"}}}},
    )
    where = outputs(asset)["raw_in_boat_trips_stops"].metadata
    assert where == {"table/database": "harbour", "table/schema": "landing", "table/name": "in_boat_trips_stops"}
    outcome = materialize([asset, timetable, table_assets(key, ["crew"], deps="timetable")], {"airbyte": airbyte})
    written = outcome.materialized
    assert set(written) == {"timetable", "raw_in_boat_trips", "raw_in_boat_trips_stops", "raw_in_crew"}
    assert "it could be a.crew or b.crew" in outcome.failed["crew"]
    assert "in_typo" in outcome.failed["raw_in_typo"]
    assert values(written["raw_in_crew"])["airbyte/records_committed"] == 9
    assert "airbyte/records_committed" not in written["raw_in_boat_trips_stops"]
    assert written["raw_in_boat_trips"]["rivers/schema"] == schema_of([("fare", "decimal(8,2)")])
    assert written["raw_in_crew"]["rivers/schema"] == schema_of([("a", "boolean")])


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ([], {}, "no enabled streams"),
        (["a", "a"], {}, "both get the output name 'a'"),
        (["a"], {"columns": {"b": {"id": "int"}}}, "name b, which is not"),
    ],
)
def test_bad_declarations_are_refused(tables, options, message):
    with pytest.raises(ValueError, match=message):
        table_assets("any", tables, **options)


def test_a_body_of_ones_own_can_be_async_but_needs_the_decorator(server, airbyte):
    streams = [AirbyteStream(name="boats")]
    connection = AirbyteConnection(connection_id=server.add_connection(), name="Own", streams=streams)

    @connection_assets(connection)
    async def own(context, airbyte):
        async for result in airbyte.sync_outputs(context):
            yield result

    @rs.Asset
    def plain(context: rs.AssetExecutionContext, airbyte):
        airbyte.sync_outputs(context)

    outcome = materialize([own, plain], {"airbyte": airbyte})
    assert list(outcome.materialized) == ["boats"]
    assert "connection_assets()" in outcome.failed["plain"]


def test_tasks_sync_in_order_in_a_job_without_assets(server, airbyte):
    keys, seen = [server.add_connection(), server.add_connection()], []

    @rs.Task
    async def report(second):
        seen.append(second.job_id)

    tasks = [sync_task(keys[1], name="second", after=["first"]), sync_task(keys[0], name="first"), report]
    late = sync_task(keys[0], poll_timeout=0.1)
    jobs = [rs.Job(name="both", assets=tasks), rs.Job(name="late", assets=[late])]
    repo = rs.CodeRepository(assets=[], tasks=[*tasks, late], jobs=jobs, resources={"airbyte": airbyte})
    repo.resolve(memory_storage())
    assert repo.get_job("both").execute().success
    assert [job.connection["connectionId"] for job in server.jobs] == keys
    assert seen == [42]
    server.next_job = {"seconds": 600}
    assert not repo.get_job("late").execute(raise_on_error=False).success
    assert server.jobs[-1].status == "cancelled"
