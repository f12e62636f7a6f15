"""Reading a replication, and the outputs that it gives. No Sling runs here."""

import json
import pickle
import time

import pytest
import rivers as rs
from hypothesis import given, settings
from hypothesis import strategies as st
from sling_site import replication

from rivers_sling import SlingReplication
from rivers_sling.definition import document

CLEAN = """\
source: LIBRARY
target: DUCK
streams:
  main.books:
    object: raw.books
    mode: truncate
  main.loans:
    object: raw.loans
    mode: truncate
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="library.yaml"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return SlingReplication(path)

    return read


def outputs(config, asset_def_fn=None):
    return {output.name: output for output in SlingReplication(config, asset_def_fn).output_defs}


def versions(config):
    return {name: output.code_version for name, output in outputs(config).items()}


@pytest.mark.parametrize(
    ("stream", "own", "name"),
    [
        ("main.books", None, "main.books"),
        ("main.books", {"object": "Raw.Catalogue"}, "raw.catalogue"),
        ("main.books", {"object": "raw.{stream_table}_v2"}, "main.books"),
        ('"Main"."Late Fees"', None, "main.late_fees"),
        ("file://drop/members.csv", None, "file_drop_members.csv"),
        ("main.订单", None, "main.订单"),
    ],
)
def test_an_output_is_named_after_its_own_fixed_object_or_else_its_stream(stream, own, name):
    assert list(outputs(replication({stream: own}))) == [name]


def test_two_streams_with_one_output_name_are_refused():
    with pytest.raises(ValueError, match=r"main\.a b.*main\.a-b.*asset_def_fn"):
        SlingReplication(replication({"main.a b": None, "main.a-b": None}))


def test_only_streams_that_end_up_enabled_get_an_output():
    assert list(outputs(replication({"main.books": {"disabled": True}, "main.loans": None}))) == ["main.loans"]
    streams = {"main.books": {"disabled": False}, "main.loans": None}
    assert list(outputs(replication(streams, defaults={"disabled": True}))) == ["main.books"]
    with pytest.raises(ValueError, match="no enabled streams"):
        SlingReplication(replication("main.books", defaults={"disabled": True}))


@pytest.mark.parametrize(
    ("stream", "target", "table"),
    [
        ("main.books", "raw.{stream_table}", ("raw", "books")),
        ("main.Books", "{source_name}_{stream_schema}.{stream_table_lower}", ("library_main", "books")),
        ('main."2024 fees"', "{zone}.{stream_table}", ("landing", "_2024_fees")),
        ("file://drop/members.csv", "raw.{stream_file_name}", ("raw", "members")),
        ("{late}.books", "raw.{stream_table}", ("raw", "books")),
        ("main.books", '"Raw Zone"."a.b"', ("Raw Zone", "a.b")),
        ("main.books", "books", (None, "books")),
        ("main.log_*", "raw.{stream_table}", (None, None)),
        ("main.{late}", "raw.{stream_table}", (None, None)),
        ("main.books", "{late}.books", (None, None)),
        ("main.books", "raw.books_{partition_key}", (None, None)),
        ("main.books", "exports/books.csv", (None, None)),
    ],
)
def test_an_output_says_where_its_table_is_when_that_is_known_before_the_run(stream, target, table):
    config = replication({stream: None}, "DUCK", defaults={"object": target}, env={"zone": "landing", "late": "${X}"})
    ((_, output),) = outputs(config).items()
    assert (output.metadata.get("table/schema"), output.metadata.get("table/name")) == table
    assert (output.metadata.get("duckdb/schema"), output.metadata.get("duckdb/table")) == table


@pytest.mark.parametrize(
    ("stream", "target", "said", "doubt"),
    [
        ("main.*", "raw.{stream_table}", {"pattern": "raw.*"}, ""),
        ("main.log_*", "raw.{stream_schema}_{stream_table}", {"pattern": "raw.main_log_*"}, ""),
        ("main.log_*", "raw.logs", {"schema": "raw", "name": "logs"}, ""),
        ("main.books", "{zone}.{stream_table}", {"schema": "landing", "name": "books"}, ""),
        ("main.books", "raw.books_{partition_key}", {"pattern": "raw.books_*"}, ""),
        ("main.books", "{target_schema}.{stream_table}", {"pattern": "*.books"}, "write the schema in `object`"),
        ("main.books", "{stream_table}", {"name": "books"}, "write the schema in `object`"),
        ("main.books", "{stream_schema}_{stream_table}", {"name": "main_books"}, "write the schema in `object`"),
        ("main.books", "{late}.books", {"pattern": "*.books"}, "{late} has no value until the run"),
        ("main.books", "exports/books.csv", {"none": "files"}, ""),
    ],
)
def test_an_output_tells_dbt_what_it_writes_or_what_is_unknown(stream, target, said, doubt):
    def told(asset_def_fn=None):
        config = replication({stream: None}, "PG", defaults={"object": target}, env={"zone": "landing", "late": "${X}"})
        ((_, output),) = outputs(config, asset_def_fn).items()
        return {key[6:]: text for key, text in output.metadata.items() if key.startswith("table/")}

    found = told()
    unknown = found.pop("unknown", "")
    assert (found, doubt in unknown, bool(unknown)) == (said, True, bool(doubt))
    own = {"table/schema": "s", "table/name": "t"}
    assert told(lambda stream: stream.output_def(metadata=own)) == {"schema": "s", "name": "t"}


def test_streams_that_spell_out_one_object_get_their_own_names():
    streams = {name: {"object": "raw.logs", "mode": "snapshot"} for name in ("main.log_north", "main.log_south")}
    assert list(outputs(replication(streams))) == list(streams)


def test_a_target_that_is_plainly_not_duckdb_gets_no_duckdb_keys():
    config = replication({"main.books": {"object": "depot.raw.books"}}, "postgresql://127.0.0.1/depot")
    assert outputs(config)["depot.raw.books"].metadata == {
        "sling/source": "LIBRARY",
        "sling/stream": "main.books",
        "table/database": "depot",
        "table/schema": "raw",
        "table/name": "books",
    }


def test_what_an_asset_def_fn_sets_stays():
    def define(stream):
        assert stream.config == {"mode": "truncate"}
        return stream.output_def(name="mine", group="g", code_version="7", metadata={"duckdb/table": "other"})

    output = outputs(replication({"main.books": {"mode": "truncate"}}, "DUCK"), define)["mine"]
    assert (output.group, output.code_version, output.kinds) == ("g", "7", ["sling"])
    assert (output.metadata["duckdb/table"], output.metadata["table/name"]) == ("other", "books")
    with pytest.raises(TypeError, match=r"main\.books"):
        outputs(replication("main.books"), lambda stream: None)


def test_description_and_tags_reach_the_output():
    streams = {"main.books": {"description": "Every title.", "tags": ["core", 2024]}, "main.loans": None}
    found = outputs(replication(streams, defaults={"tags": ["nightly"]}))
    assert (found["main.books"].metadata["description"], found["main.books"].tags) == ("Every title.", ["core", "2024"])
    assert found["main.books"].metadata["table/description"] == "Every title."
    assert found["main.loans"].tags == ["nightly"]


def test_the_code_version_follows_whatever_changes_the_rows(tmp_path):
    query = tmp_path / "late.sql"
    query.write_text("select 1")
    streams = {"late": {"sql": f"file://{query}"}, "main.books": {"object": "raw.b"}, "main.log_*": None}
    before = versions(replication(streams))

    def changed(config):
        return {name for name, version in versions(config).items() if before.get(name, version) != version}

    assert changed(replication({**streams, "main.log_north": {"disabled": True}})) == {"main.log__"}
    assert changed(replication({**streams, "main.log_n*": {"disabled": True}})) == {"main.log__"}
    assert changed(replication({"main.*_north": None, **streams})) == {"main.log__"}
    assert changed(replication({**streams, "main.loans": None, "main.*": None})) == set()
    renamed = {("main.loans" if name == "main.books" else name): own for name, own in streams.items()}
    assert changed(replication(renamed)) == {"raw.b"}
    assert changed(replication(streams, defaults={"mode": "truncate"})) == set(before)
    query.write_text("select 2")
    assert changed(replication(streams)) == {"late"}


def test_the_code_version_ignores_descriptions_and_the_order_of_keys():
    one = replication({"main.books": {"mode": "truncate", "where": "id > 1"}, "main.loans": None})
    other = replication({"main.loans": {}, "main.books": {"description": "x", "where": "id > 1", "mode": "truncate"}})
    assert versions(one) == versions(dict(reversed(other.items())))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        "---\n" + CLEAN + "---\n",
        CLEAN.replace("main.books:", "main.books: &first").removesuffix("    mode: truncate\n") + "    <<: *first\n",
    ],
    ids=["bom", "crlf", "utf-16", "document markers", "merge key"],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, content):
    assert read(content).config == read(CLEAN).config


def test_json_and_empty_defaults_give_the_same_outputs(read):
    clean = read(CLEAN)
    for other in (read(json.dumps(clean.config, indent="\t"), "library.json"), read(CLEAN + "defaults:\n")):
        assert [(o.name, o.metadata, o.code_version) for o in other.output_defs] == [
            (o.name, o.metadata, o.code_version) for o in clean.output_defs
        ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("# later\n", "is empty"),
        ("- main.books\n", "must be a mapping, not a list"),
        ("source: A\ntarget: B\nstreams:\n  - main.books\n", "`streams` must be a mapping, not a list"),
        ("source: A\ntarget: B\n", "`streams` is missing"),
        (CLEAN + "  main.books:\n", "line 10: `main.books` is given twice"),
        (CLEAN + "source: OTHER\n", "line 10: `source` is given twice"),
        (CLEAN + "  main.fees: raw.fees\n", "`streams.main.fees` must be a mapping, not text"),
        (CLEAN + "default: {}\n", "`default` .* `defaults`"),
        (CLEAN + "    mdoe: snapshot\n", "`streams.main.loans.mdoe` .* `mode`"),
        (CLEAN + "    primary-key: id\n", "`streams.main.loans.primary-key` .* `primary_key`"),
        (CLEAN + "    target_options: {presql: x}\n", "target_options.presql` .* `pre_sql`"),
        (CLEAN + "    disabled: 'false'\n", "disabled` must be true or false"),
        (CLEAN.replace("    object: raw.books", "\tobject: raw.books"), "line 5: a tab"),
        (CLEAN.replace("  main.loans", "\tmain.loans"), "line 7: a tab"),
        (CLEAN.replace("object: raw.books", "object:\xa0raw.books"), "line 5: a no-break space"),
        (CLEAN.replace("source: ", "source:\xa0"), "line 1: a no-break space"),
        (CLEAN + "  main.fees:\xa0\n", "line 10: a no-break space"),
        (CLEAN + "    where\xa0: id > 1\n", "line 10: a no-break space"),
        (f"```yaml\n{CLEAN}```\n", "line 1: a Markdown fence"),
        (f"{CLEAN}```\n", "line 10: a Markdown fence"),
        (CLEAN + "---\n" + CLEAN, "several YAML documents"),
        (CLEAN.encode() + "# café\n".encode("latin-1"), "line 10: .*UTF-8"),
        (CLEAN + "env: *nowhere\n", "line 10: the alias"),
    ],
)
def test_a_malformed_file_is_refused_with_its_name_and_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=rf"library\.yaml: .*{cause}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"streams": {"a": null, "a": null}}', "`a` is given twice"),
        ("", "it is empty"),
        ("```\n{}", "line 1: a Markdown"),
    ],
)
def test_malformed_json_is_refused_in_the_same_way(read, content, cause):
    with pytest.raises(ValueError, match=rf"library\.json: {cause}"):
        read(content, "library.json")


def test_json_may_hold_an_escaped_emoji_or_a_trailing_comma(read):
    for content in (json.dumps({"streams": {"📚": None}}), '{"streams": {"📚": null,}}'):
        assert read(content, "library.json").config == {"streams": {"📚": None}}


def test_keys_that_are_unlike_any_known_one_pass(read):
    config = read(CLEAN + "    meta: {owner: me}\n    target_options: {write_order: [id]}\nx-shared: 1\n").config
    assert config["streams"]["main.loans"]["target_options"] == {"write_order": ["id"]}


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("a: " + "[" * 200_000, "a.yaml", "nested more than 50|nesting depth"),
        ("[" * 200_000, "a.json", "nested more than 50|nesting depth"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)), "a.yaml", "values"),
        (f"a: &a {'x' * 50_000}\nb: &b [{'*a, ' * 1000}]\nc: [{'*b, ' * 1000}]", "a.yaml", "characters, counting"),
        (f"env: {{a: {'x' * 50_000}}}\nstreams: {{q: {{sql: '{'{a}' * 10_000}'}}}}", "a.yaml", "variables filled in"),
        (b"#" * 20_000_001, "a.yaml", "larger than"),
    ],
    ids=["deep yaml", "deep json", "alias bomb", "long text behind aliases", "long text behind variables", "huge"],
)
def test_a_file_past_a_limit_is_refused_without_much_work(read, content, name, cause):
    before = time.process_time()
    with pytest.raises(ValueError, match=cause):
        read(content, name)
    assert time.process_time() - before < 5


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        SlingReplication(tmp_path / "absent.yaml")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_what_is_written_for_sling_reads_back_the_same(value):
    assert document.parse(document.dump({"value": value})) == {"value": value}


def test_a_replication_pickles_even_with_a_lambda_for_its_outputs():
    original = SlingReplication(replication("main.books"), lambda stream: rs.AssetDef(name="mine"))
    assert pickle.loads(pickle.dumps(original)).streams == original.streams
