"""Connections, variables, secrets, and finding the binary."""

import base64
import json
import os
import sys
import uuid
from pathlib import Path
from urllib.parse import quote

import pytest
import rivers as rs
from pydantic import SecretStr, ValidationError
from sling_site import replication, rows_written, step, value

import rivers_sling
from rivers_integration_kit.testing import materialize
from rivers_sling import SlingConnection, SlingError, SlingReplication, SlingResource
from rivers_sling.definition.connections import Endpoint
from rivers_sling.run import binaries

PASSWORD = "s3cr@t/x!"


def run_with(site, config, resource, executor, **variables):
    """Sets the variables inside the step, since a worker keeps the environment that it started with."""
    defined = SlingReplication(config)

    @defined.assets()
    def load(context, sling):
        os.environ.update(variables)
        try:
            yield from sling.replicate(context, defined)
        finally:
            for name in variables:
                del os.environ[name]

    return materialize([load], {"sling": resource}, executor=executor)


@pytest.fixture
def login(postgres):
    """`postgres` as a user whose password needs encoding."""
    user = f"user_{uuid.uuid4().hex[:8]}"
    postgres.sql(f"create user {user} superuser password '{PASSWORD}'")
    return {"host": postgres.host, "port": postgres.port, "database": postgres.database, "user": user}


@pytest.mark.parametrize(("reference", "given"), [("${PW}", PASSWORD), ("$<PW>", quote(PASSWORD, safe=""))])
def test_a_url_alone_works_with_a_password_from_a_variable(site, login, executor, reference, given):
    url = "postgresql://{user}:REF@{host}:{port}/{database}?sslmode=disable".format(**login).replace("REF", reference)
    resource = site.resource(None, SlingConnection(name="pg", url=url), SlingConnection(name="IDLE", url="${UNSET}"))
    outcome = run_with(site, replication("main.books", "PG"), resource, executor, PW=given)
    assert rows_written(outcome) == {"main.books": 3}


def test_a_secret_property_reaches_a_worker(site, login, executor):
    resource = site.resource(None, SlingConnection(name="PG", type="postgres", password=PASSWORD, **login))
    assert site.run(replication("main.books", "PG"), resource=resource, executor=executor).success


def test_a_reference_works_as_a_per_run_override(site, login, monkeypatch):
    monkeypatch.setenv("PW", PASSWORD)
    connections = [
        {"name": "LIBRARY", "type": "sqlite", "instance": str(site.library)},
        {"name": "PG", "type": "postgres", "password": "${PW}", **login},
    ]
    config = {"resources": {"sling": {"connections": connections}}}
    outcome = site.run(replication("main.books", "PG"), resource=SlingResource(), config=config)
    assert rows_written(outcome) == {"main.books": 3}


def test_a_failed_connection_shows_no_spelling_of_its_password(site, refused_port, executor):
    address = {"host": "127.0.0.1", "port": refused_port, "user": "me", "database": "d"}
    connections = [
        SlingConnection(name="A", type="postgres", password="${PW}", **address),
        # Sling quotes a URL that it cannot parse.
        SlingConnection(name="B", type="postgres", password=PASSWORD, **address | {"port": "none"}),
        SlingConnection(name="C", url="postgresql://me:${PW}@127.0.0.1:none/d"),
    ]
    text = ""
    for connection in connections:
        config = replication("main.books", connection.name)
        outcome = run_with(site, config, site.resource(None, connection), executor, PW=PASSWORD, DEBUG="TRACE")
        assert not outcome.success
        text += outcome.everything
    assert "***" in text
    for fragment in ("s3cr", "t%2Fx", "t/x!", base64.b64encode(f"me:{PASSWORD}".encode()).decode()):
        assert fragment not in text


def test_secrets_in_the_replications_env_are_masked_whole_and_short_ones_only_as_words(site, executor):
    key = "-----BEGIN KEY-----\nfirstHalfOfIt\nsecondHalfOfIt"
    env = {"a": "${INNER}", "b": SecretStr("lantern-and-more"), "api_token": "plain-t0ken", "k": "$<KEY>", "e": "$ONE"}
    streams = {"q": {"sql": "select json_extract('{}', '{a} {b} {api_token} {k}')"}, "main.books": None}
    outcome = run_with(
        site, replication(streams, env=env), site.resource(), executor, INNER="lantern", KEY=key, ONE="e"
    )
    assert "*** *** *** ***" in outcome.failed["q"]
    assert "execution succeeded" in outcome.log
    assert rows_written(outcome) == {"main.books": 3}
    for fragment in ("lantern", "and-more", "t0ken", "HalfOfIt"):
        assert fragment not in outcome.everything


def test_each_kind_of_secret_property_is_masked_and_kept_out_of_the_repr(site):
    names = ["azure_connection_string", "catalog_conn_string", "sql_catalog_conn", "bcp_auth_string"]
    names += ["certificate_key", "key"]
    properties = {name: f"hush{number}word" for number, name in enumerate(names)} | {
        "http_url": "http://me:hush6word@127.0.0.1/d",
        "proxy_url": "socks5://me:hush7word@127.0.0.1",
    }
    spare = SlingConnection(name="SPARE", type="postgres", ssh_tunnel="ssh://me:hush8word@127.0.0.1:22", **properties)
    said = " ".join(f"hush{number}word" for number in range(9))
    resource = site.resource(None, spare)
    outcome = site.run(replication({"q": {"sql": f"select json_extract('{{}}', '{said}')"}}), resource=resource)
    assert " ".join(["***"] * 9) in outcome.failed["q"]
    assert "hush" not in outcome.everything + repr(resource)


def test_a_reference_that_is_no_secret_is_masked_only_as_a_word(site, monkeypatch):
    monkeypatch.setenv("STAGE", "prod")
    site.change("create table products as select 1 as product_id")
    streams = {"main.products": None, "q": {"sql": "select json_extract('{}', 'product_id of {stage}')"}}
    outcome = site.run(replication(streams, env={"stage": "${STAGE}"}))
    assert value(outcome.materialized["main.products"], "sling/object") == "main.products"
    assert "product_id of ***" in outcome.failed["q"]


def test_a_value_is_resolved_once_and_a_doubled_dollar_is_text(site, monkeypatch):
    monkeypatch.setenv("OUTER", "${INNER} $INNER")
    monkeypatch.setenv("INNER", "wrong")
    streams = {"q": {"sql": "select '{a}' as a, '{b}' as b"}}
    assert site.run(replication(streams, env={"a": "${OUTER}", "b": "$${INNER} $$<INNER>"})).success
    assert site.copied("select * from q") == [("${INNER} $INNER", "${INNER} $<INNER>")]


def test_one_error_names_every_unset_variable_before_sling_starts(site):
    connection = SlingConnection(name="PG", type="postgres", host="a-${NO_HOST}", extra={"deep": ["$<NO_DEEP>"]})
    config = replication("main.books", "PG", env={"zone": "${NO_ZONE}"})
    outcome = site.run(config, resource=site.resource(None, connection))
    assert outcome.failed["main.books"].startswith("ValueError")
    assert "NO_DEEP, NO_HOST, NO_ZONE" in outcome.failed["main.books"]
    assert "Sling CLI" not in outcome.log


def test_sling_finds_connections_of_its_own_and_they_get_the_same_care(site, monkeypatch):
    monkeypatch.setenv("SLING_HOME_DIR", str(site.folder))
    monkeypatch.setenv("LIBRARY", f"sqlite://{site.library}")
    (site.folder / "env.yaml").write_text(f"connections:\n  duck: {{type: duckdb, instance: {site.duck}}}")
    site.change("delete from loans")
    outcome = site.run(replication("main.loans", "DUCK"), resource=SlingResource())
    assert rows_written(outcome) == {"main.loans": 0}
    assert site.in_duck("from raw.loans") == []


@pytest.mark.parametrize(
    "given", [{"url": "duckdb://far%20side/a.duckdb"}, {"instance": "far side/a.duckdb"}, {"instance": "~/a.duckdb"}]
)
def test_a_relative_duckdb_path_is_the_file_that_it_names(site, monkeypatch, given):
    site.duck = site.folder / "far side/a.duckdb"
    site.duck.parent.mkdir()
    monkeypatch.chdir(site.folder)
    monkeypatch.setenv("HOME", str(site.duck.parent))
    resource = site.resource(None, SlingConnection(name="NEAR", type="duckdb", **given))
    # The URL stands in the replication, in place of a name.
    config = replication({"main.books": {"mode": "snapshot"}}, given.get("url", "NEAR"))
    assert rows_written(site.run(config, resource=resource)) == {"main.books": 3}
    assert site.in_duck("select count(*) from raw.books") == [(3,)]
    assert Endpoint("NEAR", {"type": "duckdb", **given}).file == str(site.duck.resolve())


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"path": "a.duckdb"}, "in memory"), ({"instance": ":memory:"}, "in memory"), ({"instance": "no/a.db"}, "folder")],
)
def test_a_duckdb_target_that_could_keep_no_rows_is_refused(site, given, cause):
    resource = site.resource(None, SlingConnection(name="VOID", type="duckdb", **given))
    outcome = site.run(replication("main.books", "VOID"), resource=resource)
    assert (outcome.materialized, cause in outcome.failed["main.books"]) == ({}, True)


def test_a_missing_sqlite_source_is_named_and_not_created(site):
    site.library.unlink()
    assert f"{site.library.name} does not exist" in site.run(replication("main.*")).failed["main._"]
    assert not site.library.exists()


def test_a_secret_in_the_query_of_a_url_in_the_replication_is_masked(site, refused_port):
    url = f"postgresql://127.0.0.1:{refused_port}/d?user=me&password=hush-hush"
    refused = site.run(replication("main.books", url)).everything
    shown = site.run(replication("main.books", source=f"sqlite://{site.library}?password=hush-hush")).everything
    assert ("connection refused" in refused, "password=***" in shown) == (True, True)
    assert "hush" not in refused + shown


def test_settings_come_from_the_environment_except_slings_own_timeout(monkeypatch):
    monkeypatch.setenv(
        "SLING_CONNECTIONS", json.dumps([{"name": "LAKE", "type": "s3", "secret_access_key": "hush-hush"}])
    )
    monkeypatch.setenv("SLING_MAX_PROCESSES", "3")
    monkeypatch.setenv("SLING_TIMEOUT", "10")
    resource = SlingResource()
    assert (resource.connections[0].name, resource.max_processes, resource.timeout) == ("LAKE", 3, None)
    assert "hush" not in repr(resource)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: SlingConnection(name="HOME", password=PASSWORD), "HOME cannot name a connection"),
        (lambda: SlingConnection(name="path", password=PASSWORD), "path cannot name a connection"),
        (lambda: SlingConnection(name="A=B", password=PASSWORD), "only letters"),
        (lambda: SlingConnection(password=PASSWORD), "name"),
        (lambda: SlingConnection(name="VAGUE", host="127.0.0.1", password=PASSWORD), "needs a `type` or a `url`"),
        (lambda: SlingResource(connections=[{"name": name, "url": PASSWORD} for name in "aA"]), "A is given twice"),
        (lambda: SlingResource(conections=[{"name": "a", "password": PASSWORD}]), "conections"),
    ],
)
def test_a_bad_connection_is_refused_without_showing_its_secret(build, cause):
    with pytest.raises(ValidationError, match=cause) as raised:
        build()
    assert "s3cr" not in str(raised.value) + repr(raised.value)


def test_check_reports_every_connection_masked(site, login):
    resource = site.resource(
        None,
        SlingConnection(name="GOOD", type="postgres", password=PASSWORD, **login),
        SlingConnection(name="WRONG", type="postgres", password=SecretStr(login["user"]), **login),
        SlingConnection(name="UNSET", url="${NO_URL}"),
        SlingConnection(name="VAGUE", url="127.0.0.1"),
    )
    findings = {finding.subject: finding for finding in resource.check()}
    assert {name for name, finding in findings.items() if finding.ok} == {"LIBRARY", "GOOD"}
    assert 'password authentication failed for user "***"' in findings["WRONG"].detail
    assert "NO_URL" in findings["UNSET"].detail
    assert "needs a `type`" in findings["VAGUE"].detail
    assert "does not exist" in findings["DUCK"].detail
    assert not site.duck.exists()


def test_a_missing_binary_is_named_with_the_fix(site, monkeypatch):
    monkeypatch.setenv("SLING_BINARY", str(site.folder / "nowhere"))
    assert "SLING_BINARY is" in site.run(replication("main.books")).failed["main.books"]
    assert not next(rivers_sling.doctor()).ok

    monkeypatch.delenv("SLING_BINARY")
    monkeypatch.setattr(binaries, "_WHEEL", "sling_absent")
    monkeypatch.setitem(sys.modules, "sling.bin", None)
    with pytest.raises(SlingError, match="pip install sling-"):
        binaries.sling_binary()


def test_doctor_finds_both_programs_and_notes_an_untested_version(tmp_path, monkeypatch):
    assert [finding.ok for finding in rivers_sling.doctor()] == [True] * 3
    (newer := tmp_path / "sling").write_text("#!/bin/sh\necho Version: 1.9.9\n")
    newer.chmod(0o755)
    monkeypatch.setenv("SLING_BINARY", str(newer))
    _, version, _ = rivers_sling.doctor()
    assert (version.ok, version.optional, version.detail) == (False, True, "1.9.9 is untested")


@pytest.mark.parametrize("may_change", [True, False])
def test_a_binary_without_its_run_bit_is_made_runnable(tmp_path, monkeypatch, may_change):
    shipped, chmod = tmp_path / "sling", Path.chmod
    shipped.write_text("#!/bin/sh\n")

    def refuse_in_site_packages(path, mode):
        if path == shipped and not may_change:
            raise PermissionError
        chmod(path, mode)

    monkeypatch.setattr(Path, "chmod", refuse_in_site_packages)
    runnable = binaries._runnable(shipped)
    assert os.access(runnable, os.X_OK)
    assert (runnable == str(shipped)) == may_change


def test_a_retry_policy_by_name_is_refused_when_the_asset_is_defined():
    defined = SlingReplication(replication("main.books"))
    with pytest.raises(ValueError, match="by name"):
        step(defined, retry="standard")
    with pytest.raises(ValueError, match="by name"):
        defined.stream_assets(retry="standard")
    assert len(defined.stream_assets(retry=rs.RetryPolicy(max_retries=1))) == 1
