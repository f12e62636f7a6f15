import base64
import json
import logging
import traceback
from urllib.parse import quote, quote_plus, unquote, urlsplit

import pyarrow as pa
import pytest
import rivers as rs
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pydantic import SecretStr, ValidationError

import rivers_integration_kit as kit
from rivers_integration_kit.process.lines import CUT_MARK, split_lines

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PASSWORD = "s3cr@t/x!"


@pytest.mark.parametrize(
    "printed",
    [
        PASSWORD,
        quote(PASSWORD, safe=""),
        "s3cr%40t%2fx%21",
        "s3cr%40t%2Fx!",
        "s3cr@t\\/x!",
        "s3cr\x1b[0m@t/x!",
        "s3cr%!t(MISSING)%!F(MISSING)x%!@(MISSING)db:5432",
        "s3cr%!t(string=orders)%!F(MISSING)x%!@(MISSING)db:5432",
    ],
)
def test_no_spelling_of_a_password_leaves_a_fragment(printed):
    assert kit.Masker([PASSWORD]).mask(f"login {printed} refused") == "login *** refused"


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
@pytest.mark.parametrize("password", [PASSWORD, "pw"])
def test_basic_auth_is_hidden_whatever_the_user(user, password):
    token = base64.b64encode(f"{user}:{password}".encode()).decode()
    assert kit.Masker([password]).mask(f"Authorization: Basic {token}") == "Authorization: Basic ***"
    if password == PASSWORD:
        assert len(kit.Masker([password]).mask(token).replace("***", "")) <= len(token) - 11


def test_the_password_of_a_secret_url_is_hidden_alone_too():
    masker = kit.Masker(["postgresql://etl:s3cr%40t@db/app?token=t0ken-value"])
    assert masker.mask("etl sent s3cr@t and t0ken-value to db") == "etl sent *** and *** to db"


def test_a_password_in_a_url_is_hidden_even_if_nobody_registered_it():
    assert kit.Masker().mask("ftp://etl:abc@files/in") == "ftp://etl:***@files/in"


def test_secrets_that_contain_or_overlap_each_other_are_hidden_whole():
    masker = kit.Masker(["north", "northern-light", "light-house"])
    assert masker.mask("a northern-light-house b") == "a *** b"


def test_a_key_is_hidden_whole_escaped_and_line_by_line():
    key = "-----BEGIN KEY-----\nMIIEvQIBADANBg\nkqhkiG9w0BAQEF\n-----END KEY-----\n"
    masker = kit.Masker([key])
    assert masker.mask(key) == "***"
    assert masker.mask(json.dumps(key)) == '"***"'
    assert {masker.mask(line) for line in key.splitlines()} == {"***"}


def test_a_short_value_is_masked_only_as_a_word():
    assert kit.Masker(["1", "e", ""]).mask("read 10 lines, e=1") == "read 10 lines, ***=***"


SECRETS = st.text(st.characters(codec="utf-8", exclude_characters="*\x1b"), min_size=4, max_size=20).filter(
    lambda text: all(len(line.strip()) > 3 for line in text.splitlines())
)


@seeded
@given(st.lists(SECRETS, min_size=1, max_size=3), st.text(max_size=10), st.data())
def test_no_secret_survives_wherever_the_stream_is_cut(secrets, filler, data):
    spell = data.draw(st.sampled_from([str, quote, quote_plus, lambda text: json.dumps(text)[1:-1]]))
    printed = [spell(secret) for secret in secrets]
    stream = filler.replace("\x1b", "").join(["", *printed, ""]).encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=6)))
    chunks = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True)]
    masker = kit.Masker(secrets)
    shown = "\n".join(masker.mask(line) for lines in split_lines(chunks, masker, 1 << 20) for line in lines)
    assert "***" in shown
    assert not any(text in shown for text in (*secrets, *printed))


@pytest.mark.parametrize("padding", range(10, 45, 3))
def test_a_line_that_is_too_long_is_never_cut_inside_a_secret(padding):
    masker = kit.Masker(["QRSTUVWXYZ"])
    [[line]] = split_lines([b"." * padding + b"QRSTUVWXYZ" + b"." * 50 + b"\n"], masker, 40)
    assert line.endswith(CUT_MARK)
    assert "Q" not in masker.mask(line)


class OwnMessage(Exception):
    def __init__(self, detail):
        super().__init__()
        self.detail = detail

    def __str__(self):
        return f"said {self.detail}"


@pytest.mark.parametrize(
    "inner", [ValueError(PASSWORD), OwnMessage(PASSWORD), ExceptionGroup("several", [OwnMessage(PASSWORD)])]
)
def test_an_exceptions_causes_and_notes_are_scrubbed(inner):
    outer = KeyError("lookup")
    outer.add_note(f"tried {PASSWORD}")
    outer.__cause__ = inner
    assert kit.Masker([PASSWORD]).scrub(outer) is outer
    printed = "".join(traceback.format_exception(outer))
    assert "s3cr" not in printed
    assert printed.count("***") >= 2


def test_a_logged_exception_is_masked(caplog):
    log = logging.getLogger("masked")
    log.addFilter(kit.Masker([PASSWORD]))
    log.error("with %s", PASSWORD, exc_info=OwnMessage(PASSWORD))
    assert "with ***" in caplog.text
    assert "s3cr" not in caplog.text


def test_a_resource_that_fails_validation_does_not_show_its_input():
    with pytest.raises(ValidationError) as raised:
        kit.ToolResource(timeout=PASSWORD, pasword=PASSWORD)
    assert "pasword" in str(raised.value)
    assert "s3cr" not in str(raised.value)


def test_both_kinds_of_reference_resolve_at_any_depth_and_are_masked():
    masker = kit.Masker()
    value = {"a": ["${HOST}", {"b": "at $<HOST>:${PORT}"}], "c": SecretStr("k-${HOST}"), "d": 5, "e": "$${X} $$<X> $5"}
    resolved = kit.resolve(value, masker, {"HOST": "ledger", "PORT": "6543"})
    assert resolved == {"a": ["ledger", {"b": "at ledger:6543"}], "c": "k-ledger", "d": 5, "e": "${X} $<X> $5"}
    assert masker.mask("k-ledger 6543") == "*** ***"


def test_one_error_names_every_unset_variable():
    with pytest.raises(ValueError, match="not set: ONE, TWO"):
        kit.resolve({"a": "${TWO}", "b": ["$<ONE>", "${SET}"]}, kit.Masker(), {"SET": ""})


@seeded
@given(st.lists(st.sampled_from(["${A}", "$<B>", "$${A}", "$", "{", "}", "x"])).map("".join))
def test_a_resolved_value_is_never_read_again(value):
    env = {"A": value, "B": "other"}
    assert kit.resolve(["${A}", SecretStr("-$<A>-")], kit.Masker(), env) == [value, f"-{value}-"]


@seeded
@given(st.text(min_size=1), st.booleans())
def test_any_password_arrives_whole_through_a_url(password, already_encoded):
    assume(already_encoded or unquote(password) == password)
    env = {"PW": quote(password, safe="") if already_encoded else password, "HOST": "db:5432"}
    url = urlsplit(kit.resolve("postgresql://etl:${PW}@${HOST}/app?key=${PW}", kit.Masker(), env))
    assert (unquote(url.password), url.hostname, url.port, url.path) == (password, "db", 5432, "/app")
    assert unquote(url.query) == f"key={password}"


def test_a_reference_may_be_a_whole_login_a_whole_url_or_a_path():
    env = {"LOGIN": "etl:p@ss", "URL": "pg://a:b@c/d", "PATH": "in/a b.csv"}
    resolved = kit.resolve(["pg://${LOGIN}@db", "${URL}", "file://${PATH}"], kit.Masker(), env)
    assert resolved == ["pg://etl:p%40ss@db", "pg://a:b@c/d", "file://in/a b.csv"]


@seeded
@given(st.sets(st.text('aAb._ -"订单', max_size=3), min_size=2, max_size=4))
def test_distinct_inputs_get_distinct_names_or_an_error(inputs):
    named = [(text, rs.AssetDef(kit.asset_name(text))) for text in inputs]
    names = {output.name for _, output in named}
    if len(names) == len(inputs) and all(names):
        kit.check_names(named)
    else:
        with pytest.raises(ValueError, match="asset_def_fn"):
            kit.check_names(named)


@pytest.mark.parametrize(
    "text",
    [
        "Authorization failed: Basic authentication is disabled",
        "Authorization failed: Basic auth is disabled",
        '{"url":"http://db:8000","owner":"ann@example.com"}',
        "jdbc:sqlserver://db:1433;user=etl@corp",
    ],
)
def test_text_that_only_looks_like_a_login_stays(text):
    assert kit.Masker([PASSWORD]).mask(text) == text


def test_a_jdbc_property_is_not_taken_for_a_login():
    url = "jdbc:sqlserver://db;password={};user=etl@corp"
    assert kit.resolve(url.format("${PW}"), kit.Masker(), {"PW": PASSWORD}) == url.format(PASSWORD)


def test_the_password_of_a_whole_login_is_hidden_alone_too():
    masker = kit.Masker()
    kit.resolve("pg://${LOGIN}@db", masker, {"LOGIN": f"etl:{PASSWORD}"})
    assert masker.mask(f"sent {PASSWORD}") == "sent ***"


def test_a_name_tells_a_secret_from_a_setting_about_one():
    secret = "PGPASSWORD DB_PASS pwd clientSecret secret_access_key sasl.jaas.config fs.azure.account.key.lake api-key"
    secret += " SecretString client_secrets access_tokens"
    plain = "token_url private_key_path MAX_TOKENS TOKENIZERS_PARALLELISM OLDPWD bypass primary_key PASSWORD_STORE_DIR"
    assert list(filter(kit.is_secret_name, f"{secret} {plain}".split())) == secret.split()


def test_a_reference_that_is_no_secret_is_masked_only_as_a_whole_word():
    masker = kit.Masker()
    kit.resolve({"target": "${T}"}, masker, {"T": "prod"})
    assert masker.mask("select product_id, prod_id from products -- prod") == (
        "select product_id, prod_id from products -- ***"
    )
    schema = pa.schema(kit.column_schema([kit.Column("prod", "text", "in prod")], masker).raw_value())
    assert (schema.names, schema.field(0).metadata[b"description"]) == (["prod"], b"in ***")


@pytest.mark.parametrize(
    "settings",
    [
        SecretStr("${V}"),
        {"password": "${V}"},
        {"secrets": {"first": ["${V}"]}},
        "postgres://etl:${V}@db/app",
        "host=db password=${V}",
        {"plain": "${API_KEY}"},
        [{"plain": "${V}"}, SecretStr("${V}")],
    ],
)
def test_a_reference_to_a_secret_is_masked_inside_longer_text(settings):
    masker = kit.Masker()
    kit.resolve(settings, masker, {"V": "walnut", "API_KEY": "walnut"})
    assert masker.mask("xwalnutx", words=False) == "x***x"


def test_one_walk_finds_secrets_by_type_by_name_and_by_place():
    class Settings(kit.ToolResource):
        typed: SecretStr = SecretStr("one")
        token_limit: int = 100
        more: dict = {}  # noqa: RUF012

    more = {
        "password": 2222,
        "headers": [{"Cookie": "three"}],
        "request_data": "grant_type=x&client_secret=four",
        "proxy_url": "http://me:five@proxy",
        "azure_connection_string": "six",
        "use_token": True,
        "host": "db",
    }
    assert list(kit.secrets_in(Settings(more=more))) == ["one", "2222", "three", "four", "five", "six"]
