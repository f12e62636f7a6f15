import logging
import os
import shutil
import socket
import ssl
import subprocess
import traceback

import pytest
from airbyte_stand_in import CLIENT_ID, StandIn

import rivers_integration_kit as kit
from rivers_airbyte import AirbyteError, AirbyteResource, doctor
from rivers_airbyte.run.server import server_of
from rivers_integration_kit.testing.servers import free_port


def test_the_defaults_are_those_of_the_bundled_integration(server):
    assert dict(AirbyteResource()).items() >= {
        ("api_url", "https://api.airbyte.com/v1"),
        ("configuration_api_url", "https://cloud.airbyte.com/api/v1"),
        ("request_timeout", 15),
        ("request_max_retries", 3),
        ("request_retry_delay", 0.25),
        ("poll_interval", 10),
        ("poll_timeout", None),
        ("cancel_on_interrupt", True),
    }


@pytest.mark.parametrize(
    ("settings", "api", "configuration"),
    [
        ({"host": "127.0.0.1", "port": "81"}, "http://127.0.0.1:81/api/public/v1", "http://127.0.0.1:81/api/v1"),
        ({"host": "localhost", "use_https": True}, "https://localhost/api/public/v1", "https://localhost/api/v1"),
        ({"api_url": "http://localhost/api/public/v1/"}, "http://localhost/api/public/v1", "http://localhost/api/v1"),
        ({"api_url": "http://localhost/v1", "host": "localhost", "port": 80}, "http://localhost/v1", None),
        ({"api_url": "http://localhost/v1", "port": "tcp://127.0.0.1:80"}, "http://localhost/v1", None),
    ],
)
def test_a_self_hosted_address_never_leaves_airbyte_cloud_as_the_other(server, settings, api, configuration):
    found = server_of(AirbyteResource(**settings), kit.Masker())
    assert (found.api_url, found.configuration_api_url) == (api, configuration)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client_id": None}, "only work as a pair"),
        ({"username": "u", "password": "p"}, "two logins"),
        ({"api_url": "127.0.0.1:1"}, "must start with http"),
        ({"host": "localhost"}, "different servers"),
        ({"host": "127.0.0.1", "api_url": "http://127.0.0.10:1/api/public/v1"}, "different servers"),
        ({"host": "127.0.0.1", "port": 1}, "different servers"),
        ({"poll_interval": -1}, "poll_interval"),
        ({"client_secret": "${NO_SUCH_SECRET}"}, "NO_SUCH_SECRET"),
        ({"ca_bundle": "missing.pem"}, "ca_bundle"),
    ],
)
def test_bad_settings_are_named_without_the_secret(server, make_airbyte, settings, message):
    with pytest.raises((ValueError, AirbyteError), match=message) as caught:
        make_airbyte(**settings).get_connection("any")
    assert "S3cret" not in str(caught.value)
    assert not server.exchanges


def test_variables_give_a_host_with_basic_auth_and_headers(server, monkeypatch):
    server.basic = "skipper:wh@rf:9"
    variables = {"HOST": "127.0.0.1", "PORT": server.port, "USERNAME": "skipper", "PASSWORD": "${WHARF}"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AIRBYTE_{name}", str(value))
    monkeypatch.setenv("WHARF", "wh@rf:9")
    AirbyteResource(headers={"X-Gate": "north"}).sync(server.add_connection())
    assert {each.headers["x-gate"] for each in server.exchanges} == {"north"}
    assert {each.status for each in server.exchanges} == {200}


def test_requests_go_through_the_proxy(server, make_airbyte):
    closed = f"http://127.0.0.1:{free_port()}"
    airbyte = make_airbyte(api_url=f"{closed}/api/public/v1", proxy=server.url)
    assert airbyte.get_connection(server.add_connection()).name == "Ferries"


def test_a_private_authority_and_a_client_certificate_work(tmp_path):
    public, both = tmp_path / "public.pem", tmp_path / "both.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext"
    command = [
        shutil.which("openssl"),
        *request.split(),
        "subjectAltName=IP:127.0.0.1",
        "-out",
        public,
        "-keyout",
        both,
    ]
    subprocess.run(command, check=True, capture_output=True)
    both.write_text(both.read_text() + public.read_text())
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=public)
    tls.load_cert_chain(both)
    tls.verify_mode = ssl.CERT_REQUIRED
    with StandIn().serving(tls) as server:

        def works(**settings):
            return AirbyteResource(**server.settings(request_max_retries=0, **settings)).check()[0].ok

        assert works(ca_bundle=public, client_certificate=both)
        assert works(verify_tls=False, client_certificate=both)
        assert not works(client_certificate=both)
        assert not works(ca_bundle=public)


def test_a_refused_login_and_an_echoed_token_are_masked(server, make_airbyte, caplog):
    caplog.set_level(logging.DEBUG, "rivers")
    key, wrong = server.add_connection(), "wr0ng/" + "Key@1"
    with pytest.raises(AirbyteError, match=r"HTTP 401.*\*\*\*") as refused:
        make_airbyte(client_id=CLIENT_ID, client_secret=wrong).get_connection(key)
    make_airbyte().get_connection(key)
    server.fail("connections", 400, reply={"message": server.tokens[0]})
    with pytest.raises(AirbyteError, match=r"HTTP 400.*\*\*\*") as echoed:
        make_airbyte().get_connection(key)
    shown = "".join([*traceback.format_exception(refused.value), *traceback.format_exception(echoed.value)])
    assert wrong not in shown + caplog.text
    assert server.tokens[0] not in shown + caplog.text


def test_a_redirect_is_reported_and_not_followed(server, airbyte):
    with StandIn().serving() as other:
        server.fail("connections", 307, headers={"Location": other.url})
        with pytest.raises(AirbyteError, match=f"HTTP 307 to {other.url}"):
            airbyte.get_connection("any")
        assert not other.exchanges


def test_a_web_page_in_place_of_a_reply_is_named(server, airbyte):
    server.fail("connections", 200, times=9, reply=b"<html>Sign in</html>")
    with pytest.raises(AirbyteError, match="the reply is not Airbyte's"):
        airbyte.get_connection("any")


@pytest.mark.parametrize("text", ["..", "a/../../jobs?x=1#y"])
def test_a_connection_id_stays_one_segment_of_the_path(server, airbyte, text):
    with pytest.raises(AirbyteError, match="HTTP 404"):
        airbyte.get_connection(text)
    assert server.exchanges[-1].path.split("/")[:-1] == ["", "api", "public", "v1", "connections"]


def test_check_reports_on_each_api_and_starts_nothing(server, airbyte):
    server.add_connection()
    assert [found.ok for found in airbyte.check()] == [True, True]
    server.fail("/api/v1/", 403)
    assert [(found.ok, found.optional) for found in airbyte.check()] == [(True, False), (False, True)]
    server.fail("connections", 403)
    [refused] = airbyte.check()
    assert not refused.ok
    assert "HTTP 403" in refused.detail
    assert not server.jobs


def test_doctor_opens_no_socket(server, monkeypatch):
    monkeypatch.setitem(os.environ, "AIRBYTE_API_URL", server.url)
    with monkeypatch.context() as patch:
        patch.delattr(socket, "socket")
        assert [found.ok for found in doctor()] == [True] * 4
        patch.setenv("AIRBYTE_PASSWORD", "only-half")
        assert "only work as a pair" in list(doctor())[-1].detail


@pytest.mark.slow
@pytest.mark.parametrize("name", ["api_url", "configuration_api_url"])
def test_the_launch_dialog_hides_an_address_since_it_may_hold_a_password(name):
    assert AirbyteResource.model_json_schema()["properties"][name].get("writeOnly")
