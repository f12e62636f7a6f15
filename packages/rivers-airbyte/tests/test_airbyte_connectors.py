import copy
import datetime
import json
import logging
import os
import stat
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import dlt
import duckdb
import psutil
import pytest
from airbyte_connector_installs import installed
from airbyte_site import SCRIPTED, Site, described, error, position, record, state, status
from dlt.pipeline.exceptions import PipelineStepFailed
from pydantic import SecretStr

from rivers_airbyte import AirbyteError, AirbyteStream, connector_source
from rivers_airbyte.compat import dlt_schema
from rivers_dlt import DltSourceAssets
from rivers_integration_kit import ToolError
from rivers_integration_kit.testing import materialize

EXAMPLE = Path(__file__).parents[3] / "docs/examples/airbyte_connectors.py"
KEY = "sk/Live@" + "4242"


@pytest.mark.slow
def test_the_example_loads_both_real_connectors(tmp_path):
    env = os.environ | {"SOURCE_FAKER": str(installed("faker")), "SOURCE_FILE": str(installed("file"))}
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines()[-3:] == ["users 200", "purchases 200", "tides 3"], done.stderr
    with duckdb.connect(tmp_path / "harbour.duckdb") as database:
        tides = database.execute("SELECT port, high_water, metres FROM landing.tides ORDER BY metres").fetchall()
        assert tides == [("Oban", "06:12", 3.9), ("Mallaig", "06:31", 4.8), ("Uig", "07:05", 5.1)]
        types = database.execute(
            "SELECT typeof(age), typeof(created_at), typeof(address) FROM landing.users"
        ).fetchone()
        assert types == ("BIGINT", "TIMESTAMP WITH TIME ZONE", "JSON")


def test_the_real_faker_resumes_from_its_state_and_reads_only_the_selection(site):
    config = {"count": 30, "seed": 1, "parallelism": 1, "always_updated": False}
    streams = [AirbyteStream(name=name, sync_mode="incremental_append") for name in ("users", "products")]
    shop = DltSourceAssets(connector_source(installed("faker"), config, streams), pipeline=site.pipeline)

    @shop.assets()
    def load(context):
        yield from shop.load(context, site.pipeline)

    assert list(materialize([load], selection=["faker_users"]).materialized) == ["faker_users"]
    assert ("products",) not in site.sql("SELECT table_name FROM duckdb_tables()")
    assert set(materialize([load]).materialized) == {"faker_users", "faker_products"}
    assert site.sql("SELECT count(*), count(DISTINCT id) FROM raw.users") == [(30, 30)]
    assert site.sql("SELECT count(*) FROM raw.products") == [(30,)]


def test_the_real_file_connectors_reason_is_in_the_error(tmp_path):
    config = {"dataset_name": "x", "format": "csv", "url": str(tmp_path / "gone.csv"), "provider": {"storage": "local"}}
    with pytest.raises(AirbyteError, match=r"(?s)`source-file discover` failed.*gone\.csv"):
        connector_source(installed("file"), config)


def test_state_is_kept_only_with_the_rows_that_it_covers(site):
    source = site.source([described("boats"), described("crew", incremental=False)])
    site.run(source, record("boats", id=1), state("boats", 1), record("crew", id=1))
    assert "state" not in site.last_call
    assert len((site.folder / "calls").read_text().splitlines()) == 1
    rows = [*(record("boats", id=n) for n in range(2, 1500)), state("boats", 2), record("crew", id=2)]
    for message, ending in (
        ("exit code 3", [3]),
        ("The source is down", [error("The source is down")]),
        ("did not say that it completed crew", [status("boats"), status("crew", "INCOMPLETE")]),
        ("not JSON", ['{"type": "RECORD", "record": {"stream": "boats", "da']),
    ):
        site.fails(message, source, *rows, *ending)
    site.fails("did not say that it completed boats, crew", source)
    assert site.sql("SELECT id FROM raw.boats UNION ALL SELECT id FROM raw.crew") == [(1,), (1,)]

    # Another machine, which has the state only from the destination.
    other = Site(site.folder)
    other.pipeline = other.pipeline.drop()
    other.run(source, "Starting {up}", record("boats", id=2), status("boats"), status("crew"))
    assert site.last_call["state"] == [state("boats", 1)["state"]]
    assert site.sql("SELECT id FROM raw.boats UNION ALL SELECT id FROM raw.crew") == [(1,), (2,)]


@pytest.mark.parametrize("mode", ["full_refresh_overwrite", "incremental_append"])
def test_a_field_that_changes_its_type_never_has_its_values_changed(site, mode):
    def load(price, kind, *values, **options):
        catalog = [described("Fares", {"Price": {"type": price}, "kind": {"type": kind}})]
        source = site.source(catalog, [AirbyteStream(name="Fares", sync_mode=mode)])
        site.run(source, *(record("Fares", Price=value, kind=7) for value in values), status("Fares"), **options)

    load("integer", "string", 10)
    # No value is at risk in these two, and neither may make the next load forget what the table has.
    load("number", "integer")
    load("number", "integer", 12, None)
    for price, value in (("number", 10.6), ("string", "007")):
        with pytest.raises(PipelineStepFailed, match=r"Price of Fares is now \w+, but its column is bigint"):
            load(price, "string", value)
    assert site.sql("SELECT price, kind FROM raw.fares WHERE price > 10") == [(12, "7")]

    load("number", "string", 10.6, refresh="drop_resources")
    with pytest.raises(PipelineStepFailed, match=r"a double would round.*drop_resources"):
        load("integer", "string", 2**53 + 1)
    assert site.sql("SELECT price FROM raw.fares") == [(10.6,)]


def test_a_merged_stream_keeps_each_keys_last_record_and_its_types(site):
    properties = {
        "id": {"type": "integer"},
        "Tons": {"type": "number"},
        "built": {"type": "string", "format": "date"},
        "code": {"type": "string"},
        "stops": {"type": "array"},
        "_ab_cdc_deleted_at": {"type": ["null", "string"]},
    }
    source = site.source([described("boats", properties, source_defined_primary_key=[["id"]]), described("idle")])
    last = record("boats", id=1, Tons=2.5, built="1999-12-31", code="2020-01-01T00:00:00Z", stops=[{"at": "Uig"}])
    done = [status("boats"), status("idle")]
    site.run(source, record("boats", id=1, Tons=1), record("boats", id=2), last, record("unasked", id=1), *done)
    site.run(source, record("boats", id=2), record("boats", id=2, _ab_cdc_deleted_at="now"), *done)
    assert site.sql("SELECT id, tons, built, code, stops FROM raw.boats") == [
        (1, 2.5, datetime.date(1999, 12, 31), "2020-01-01T00:00:00Z", '[{"at":"Uig"}]')
    ]
    assert site.sql("SELECT id FROM raw.idle") == []


def test_the_highest_cursor_wins_however_it_is_spelled_and_of_equal_ones_the_last(site):
    older_and_newer = [
        ("2026-02-01", "2026-02-02"),
        ("2026-02-01T10:00:00+02:00", "2026-02-01T09:00:00Z"),
        ("2026-02-01T09:00:00Z", "2026-02-01T09:00:00.5Z"),
        (9, 10),
        ("9", "10"),
        (2**62, 2**62 + 1),
        (0.5, 1.5),
        ("apple", "pear"),
        (None, -1),
    ]
    lines = [record("boats", id=-1, at={"seen": 1}, word=word) for word in ("old", "new")]
    for id, (older, newer) in enumerate(older_and_newer):
        old, new = ({"at": {"seen": seen}, "word": word} for seen, word in ((older, "old"), (newer, "new")))
        lines += [record("boats", id=id, **fields) for fields in (old, new, old)]
    catalog = [described("boats", source_defined_primary_key=[["id"]], default_cursor_field=["at", "seen"])]
    site.run(site.source(catalog), *lines)
    assert site.sql("SELECT id, word FROM raw.boats ORDER BY id") == [(id, "new") for id in range(-1, 9)]


CALLS = described(
    "calls",
    {"boat": {"type": "number"}, "at": {"type": ["null", "string"], "format": "date-time"}, "n": {"type": "integer"}},
    source_defined_primary_key=[["boat"], ["at"]],
)


def test_a_null_in_a_composite_key_is_a_value_like_any_other(site):
    source, noon = site.source([CALLS]), "2026-02-01T12:00:00Z"
    site.run(source, *(record("calls", boat=boat, at=at, n=1) for boat, at in ((1, None), (2, None), (1, noon))))
    site.pipeline = site.pipeline.drop()
    site.run(source, record("calls", boat=1.0, n=2), record("calls", boat=1, at="2026-02-01T13:00:00.000+01:00", n=3))
    assert site.sql('SELECT boat, "at" IS NULL, n FROM raw.calls ORDER BY n') == [
        (2, True, 1),
        (1, True, 2),
        (1, False, 3),
    ]
    # Tables hold it, so it must be the same in every release.
    assert site.sql("SELECT _airbyte_key FROM raw.calls WHERE n = 1") == [("b32793accad88998f876e6f728633bf8",)]
    single = site.source([described("boats", source_defined_primary_key=[["id"]])])
    site.fails("has no id, which is in its table's key", single, record("boats", id=None))


def test_a_table_of_the_first_release_goes_on_merging_by_its_fields(site, monkeypatch):
    def call(n, at="2026-02-01T12:00:00Z"):
        return record("calls", boat=1, at=at, n=n)

    with monkeypatch.context() as first_release:
        first_release.setattr("rivers_airbyte.connectors.source._choose_key", lambda chosen, resource: None)
        site.run(site.source([CALLS]), call(1))
    source = site.source([CALLS])
    site.run(source, call(2))
    assert site.sql("SELECT n FROM raw.calls") == [(2,)]
    site.fails("has no at, .*drop_resources", source, call(3, None))
    site.run(site.source([CALLS]), call(2), call(3, None), refresh="drop_resources")
    assert site.sql("SELECT n FROM raw.calls ORDER BY n") == [(2,), (3,)]


def test_a_long_fraction_is_not_rounded(site):
    def fare(text):
        return f'{{"type": "RECORD", "record": {{"stream": "fares", "data": {{"sum": {text}}}}}}}'

    source = site.source([described("fares", {"sum": {"type": "number"}})])
    site.run(
        source,
        *map(fare, ["0.10000000000000001", "0.30000000000000004", "2.500000000000000000", "1.2345678901234567E20"]),
    )
    assert site.sql("SELECT sum FROM raw.fares ORDER BY sum") == [
        (0.1,),
        (0.1 + 0.2,),
        (2.5,),
        (1.2345678901234567e20,),
    ]
    long = "12345678901234567.89"
    site.fails('a double would round.*"decimal"', source, fare(long))
    source = site.source([described("fares", {"sum": {"type": "number"}})])
    source.resources["fares"].apply_hints(columns={"sum": {"data_type": "decimal", "precision": 38, "scale": 18}})
    site.run(source, fare(long), refresh="drop_resources")
    assert site.sql("SELECT sum FROM raw.fares") == [(Decimal(long),)]


def test_a_config_function_is_asked_for_each_run_and_changes_are_kept_until_it_has_others(site):
    stored = {
        "streams": [described("boats")],
        "script": str(site.folder / "script"),
        "calls": str(site.folder / "calls"),
    }
    source = connector_source(SCRIPTED, lambda: stored, name="port")
    control = {"type": "CONTROL", "control": {"connectorConfig": {"config": {"token": "${NOT_A_VARIABLE}"}}}}
    site.run(source, control, status("boats"))
    site.run(source, status("boats"))
    assert site.last_call["config"] == stored | {"token": "${NOT_A_VARIABLE}"}
    stored["token"] = "from-the-vault"
    site.run(source, status("boats"))
    assert site.last_call["config"] == stored


def test_a_long_id_is_not_rounded_and_a_long_record_is_not_cut(site):
    source = site.source([described("boats", {"id": {"type": "number"}, "log": {"type": "string"}})])
    line = record("boats", id=2**53 + 1, log="é" * 1_000_000)
    site.fails("a double would round", source, line)
    source.resources["boats"].apply_hints(columns={"id": {"data_type": "bigint"}})
    site.run(source, line)
    assert site.sql("SELECT id, length(log) FROM raw.boats") == [(2**53 + 1, 1_000_000)]


def test_one_name_in_two_namespaces_gives_two_tables(site):
    source = site.source([described("crew", namespace="north"), described("crew", namespace="south")])
    site.run(source, record("crew", "north", id=1), record("crew", "south", id=2))
    assert site.sql("SELECT n.id, s.id FROM raw.north_crew n, raw.south_crew s") == [(1, 2)]
    site.fails("in which namespace", source, record("crew", id=3))


def test_a_state_that_all_streams_share_moves_only_when_all_are_read(site):
    def shared(*streams):
        positions = [position(stream, 1) for stream in streams]
        return {"type": "GLOBAL", "global": {"shared_state": {"lsn": 9}, "stream_states": positions}}

    catalog = [described("boats", default_cursor_field=["id"]), described("crew")]
    lines = [record("boats", id=1), {"type": "STATE", "state": shared("boats", "crew")}]
    site.fails("Also select: crew", site.source(catalog).with_resources("boats"), *lines)
    site.run(site.source(catalog), *lines)
    site.fails("Also select: boats", site.source(catalog).with_resources("crew"), "hang")
    site.run(site.source(catalog), *lines)
    assert site.last_call["state"] == [shared("boats", "crew")]
    source = site.source(catalog)
    source.resources["crew"].apply_hints(write_disposition="replace")
    site.run(source, *lines)
    assert site.last_call["state"] == [shared("boats")]


def test_a_legacy_state_goes_back_as_it_came(site):
    source = site.source([described("boats")])
    for _ in range(2):
        site.run(source, {"type": "STATE", "state": {"data": {"boats": 5}}})
    assert site.last_call["state"] == {"boats": 5}
    site.fails("would repeat the rows of boats", site.source([described("boats"), described("crew")]))


def test_a_field_of_several_types_or_none_keeps_its_values_in_its_column(site):
    source = site.source([described("boats", {"id": {"type": ["string", "integer"]}, "free": {}})])
    site.run(source, record("boats", id="007", free={"a": 1}), record("boats", id=5, free=1.5))
    assert site.sql("SELECT id, free FROM raw.boats ORDER BY id") == [("007", '{"a":1}'), ("5", "1.5")]


def test_state_is_kept_when_only_the_catalog_has_the_namespace(site):
    source = site.source([described("boats", namespace="port", default_cursor_field=["id"])])
    for ending in ([], [status("boats")]):
        site.run(source, record("boats", id=1), state("boats", 1), *ending)
    assert site.last_call["state"] == [state("boats", 1)["state"]]


def test_a_connectors_version_is_no_part_of_the_name_that_its_state_is_under():
    launcher = ["sh", "-c", 'exec "$1" "$2" "$3" "$5" ${6:+"$6" "$7"}', "sh", *SCRIPTED]
    for word in ("airbyte/source-quay:6.2.1", "source-quay==7.0", "bin/source-quay"):
        assert connector_source([*launcher, word], {"streams": [described("boats")]}).name == "quay"


def test_the_config_is_private_masked_and_removed(site, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("PORT_PIN", "pin-" + "from-env")
    config = {"login": {"api_key": KEY}, "pin": "${PORT_PIN}", "other": SecretStr("wrapped-" + "value")}
    updates = []
    source = site.source([described("boats")], config=config, on_config=updates.append)
    rotated = {"login": {"api_key": "rotated-" + "key"}}
    control = {"type": "CONTROL", "control": {"type": "CONNECTOR_CONFIG", "connectorConfig": {"config": rotated}}}
    said = f"{KEY} pin-from-env wrapped-value rotated-key"
    message = site.fails("refused", source, control, said, record("boats", id=31337), error(f"refused {said}"), 1)
    assert "refused *** *** *** ***" in message
    assert "*** *** *** ***" in caplog.messages
    assert not any(text in message + caplog.text for text in (*said.split(), "31337"))
    assert [update["login"] for update in updates] == [rotated["login"]]
    call = site.last_call
    assert (call["config"]["pin"], call["config"]["other"]) == ("pin-from-env", "wrapped-value")
    assert list(map(stat.S_IMODE, call["modes"])) == [0o600, 0o700]
    assert not Path(call["path"]).parent.exists()


def test_a_connector_that_hangs_or_is_left_is_stopped(site):
    source = site.source([described("boats")], idle_timeout=2)
    message = site.fails("(?s)idle_timeout.*last words", source, "last words", record("boats", id=31337), "hang")
    assert "31337" not in message
    assert not psutil.pid_exists(site.last_call["pid"])
    source = site.source([described("boats")])
    source.resources["boats"].add_map(lambda row: row["missing"])
    site.fails("missing", source, state("boats", 1), *[record("boats", id=1)] * 5000, "hang")
    assert not psutil.pid_exists(site.last_call["pid"])
    assert "airbyte" not in json.dumps(site.pipeline.state.get("sources", {}))


@pytest.mark.parametrize(
    ("catalog", "streams", "message"),
    [
        ([described("boats")], ["bots"], "no streams named 'bots'. It has: boats"),
        ([described("a", namespace="x"), described("a", namespace="y")], ["a"], "2 streams named 'a'"),
        ([described("a", incremental=False)], [AirbyteStream(name="a", sync_mode="incremental_append")], "not supp"),
        ([described("a")], [AirbyteStream(name="a", sync_mode="incremental_deduped_history")], "needs a primary_key"),
        ([described("a")], [AirbyteStream(name="a", sync_mode="merge")], "must be one of"),
        ([described("a", {"名前": {}, "住所": {}})], None, "would name both"),
        ([described("Boats"), described("boats")], None, "would name both"),
        ([], None, "no stream to read"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(site, catalog, streams, message):
    with pytest.raises(ValueError, match=message):
        site.source(catalog, streams)


@pytest.mark.parametrize(
    ("command", "message"), [("no-such-connector", "Cannot start"), ([sys.executable, "-c", ""], "sent no spec")]
)
def test_a_program_that_is_no_connector_is_named(command, message):
    with pytest.raises(AirbyteError, match=message):
        connector_source(command, {})


def test_a_dlt_that_no_longer_hands_out_its_schema_or_hints_is_named(site, monkeypatch):
    def load(kind):
        site.run(site.source([described("fares", {"id": {"type": kind}})]), record("fares", id=len(kind)))

    load("integer")
    tables = dlt_schema._tables
    monkeypatch.setattr(dlt_schema, "_tables", lambda *given, **more: copy.deepcopy(tables(*given, **more)))
    with pytest.raises(PipelineStepFailed, match=f"Cannot keep the types .* with dlt {dlt.__version__}"):
        load("number")
    with pytest.raises(ToolError, match=f"Cannot find a stream's key with dlt {dlt.__version__}"):
        dlt_schema.primary_key(object())
