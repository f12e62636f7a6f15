"""Connectors that are built on Airbyte's real CDK."""

import logging
import re

import pytest
import rivers as rs
from airbyte_cdk_site import api, config, daily, retriever, stream
from airbyte_connector_installs import installed

from rivers_airbyte import connector_source
from rivers_airbyte.connectors import protocol
from rivers_dlt import DltSourceAssets
from rivers_integration_kit.testing import materialize

pytestmark = pytest.mark.slow

BRIEFLY = [{"type": "ConstantBackoffStrategy", "backoff_time_in_seconds": 0.05}]
PERSISTENT = {"type": "DefaultErrorHandler", "backoff_strategies": BRIEFLY, "max_retries": 20}


@pytest.fixture
def cdk(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return installed("declarative-manifest")


@pytest.fixture
def heard(monkeypatch):
    """Given words, the lines with all of them that have reached the plugin. The API can so time its answers."""
    lines, parse = [], protocol.Call._parse
    monkeypatch.setattr(protocol.Call, "_parse", lambda call, line: lines.append(line.raw) or parse(call, line))
    return lambda *words: [line for line in lines if all(word in line for word in words)]


def test_an_older_slice_that_answers_last_does_not_replace_a_newer_row(site, cdk, heard):
    def answer(path, fields):
        old = fields["day"] == "2026-02-01"
        if old and len(heard('"RECORD"', '"new"')) < 2:
            return 503, {}
        return 200, [
            {"id": 1, "day": fields["day"], "word": "old" if old else "new"},
            {"id": 2 + old, "day": fields["day"]},
        ]

    with api(answer) as url:
        boats = stream(
            "boats",
            retriever(url, "boats", error_handler=PERSISTENT),
            incremental_sync=daily("2026-02-01", "2026-02-03"),
        )
        berths = boats | {"name": "berths", "primary_key": ["id", "word"]}
        site.pipeline.run(connector_source(cdk, config(boats, berths), name="port"))
    sent = ["new" in line for line in heard('"RECORD"', '"boats"', '"word"')]
    assert sent == [True, False]
    assert site.sql("SELECT day, word FROM raw.boats WHERE id = 1") == [("2026-02-02", "new")]
    assert site.sql("SELECT id FROM raw.berths WHERE word IS NULL ORDER BY id") == [(2,), (3,)]


def test_a_rate_limit_on_a_parent_that_has_completed_does_not_discard_the_read(site, cdk, heard):
    def resumed():
        return re.search("COMPLETE.*RUNNING", "".join(heard("STREAM_STATUS", '"boats"')))

    def answer(path, fields):
        if path == "/boats" and "own" not in fields and not resumed():
            return 429, {}
        return 200, [{"id": 1}]

    with api(answer) as url:
        boats = stream("boats", retriever(url, "boats", request_parameters={"own": "yes"}))
        parent = {"type": "ParentStreamConfig", "parent_key": "id", "partition_field": "boat"}
        parent["stream"] = stream("boats", retriever(url, "boats", error_handler=PERSISTENT))
        router = {"partition_router": {"type": "SubstreamPartitionRouter", "parent_stream_configs": [parent]}}
        crew = stream("crew", retriever(url, "boats/{{ stream_partition.boat }}/crew") | router)
        site.pipeline.run(connector_source(cdk, config(boats, crew), name="port"))
    assert resumed()
    assert site.sql("SELECT id FROM raw.boats UNION ALL SELECT id FROM raw.crew") == [(1,), (1,)]


def test_each_call_sends_the_token_that_the_call_before_it_got_also_in_a_worker(site, cdk, caplog):
    caplog.set_level(logging.INFO)
    sent, stored = [], site.folder / "token"

    def answer(path, fields):
        if path != "/token":
            return 200, {"fields": [{"name": "id"}]} if path == "/fields" else [{"id": 1}]
        if fields["refresh_token"] != f"single-use-{len(sent)}":
            return 400, {"error": "invalid_grant"}
        sent.append(fields["refresh_token"])
        # It has expired on arrival, so that every request logs in again.
        return 200, {"access_token": "short-lived", "refresh_token": f"single-use-{len(sent)}", "expires_in": -60}

    with api(answer) as url:
        login = {
            "type": "OAuthAuthenticator",
            "client_id": "port",
            "client_secret": "port-secret",
            "token_refresh_endpoint": f"{url}/token",
            "refresh_token": "{{ config.credentials.refresh_token }}",
            "refresh_token_updater": {},
        }
        # It asks the API for its fields, so `discover` logs in too.
        loader = {
            "type": "DynamicSchemaLoader",
            "retriever": retriever(url, "fields", authenticator=login),
            "schema_type_identifier": {"schema_pointer": ["fields"], "key_pointer": ["name"]},
        }
        boats = stream("boats", retriever(url, "boats", authenticator=login), schema_loader=loader)
        settings = config(boats, credentials={"refresh_token": "single-use-0"})

        def keep(changed):
            stored.write_text(changed["credentials"]["refresh_token"])

        pipeline = site.pipeline
        port = DltSourceAssets(connector_source(cdk, settings, name="port", on_config=keep), pipeline=pipeline)

        @port.assets()
        def load(context):
            yield from port.load(context, pipeline)

        for executor in (rs.Executor.parallel(2), rs.Executor.in_process()):
            before, outcome = len(sent), materialize([load], executor=executor)
            assert outcome.failed == {}
            assert 0 < before < len(sent)
            assert "single-use" not in outcome.everything + caplog.text
    assert stored.read_text() == f"single-use-{len(sent)}"


def test_a_stream_without_a_key_gets_the_records_of_its_last_day_once(site, cdk, heard):
    rows = [{"id": 1, "day": "2026-02-01"}, {"id": 2, "day": "2026-02-02"}]
    with api(lambda path, fields: (200, [row for row in rows if row["day"] >= fields["day"]])) as url:
        cursor = daily("2026-02-01", "2026-02-28") | {"step": "P1Y"}
        source = connector_source(cdk, config(stream("calls", retriever(url, "calls"), [], incremental_sync=cursor)))
        site.pipeline.run(source)
        rows += [rows[-1], {"id": 3, "day": "2026-02-02"}]
        site.pipeline.run(source)
    assert len(heard('"RECORD"')) == 5
    assert site.sql("SELECT id FROM raw.calls ORDER BY id") == [(1,), (2,), (2,), (3,)]
