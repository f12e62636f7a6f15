"""What newer versions of Sling say and do, as read in their source up to 1.5.23. The logs here are made up."""

import sys

import pytest
import rivers as rs
from sling_site import replication

from rivers_integration_kit.testing import materialize
from rivers_sling import SlingReplication
from rivers_sling.compat import wordings
from rivers_sling.results.events import Outcome

SUCCEEDED = ("inserted 0 rows into t in 0 secs [0 r/s]", "execution succeeded")


@pytest.fixture
def saying(site, monkeypatch):
    """A stand-in for Sling, which logs these lines for each stream and notes the streams of each process."""

    def saying(*texts):
        (program := site.folder / "sling").write_text(f"""#!{sys.executable}
import json, sys, yaml
if sys.argv[1] == "--version":
    sys.exit(print("Version: 1.9.9"))
streams = list(yaml.safe_load(open(sys.argv[3]))["streams"])
print(*streams, file=open({str(site.folder / "runs")!r}, "a"))
for stream in streams:
    for text in [f"[1 / 9] running stream {{stream}}", *{texts!r}]:
        print(json.dumps(dict(lvl="info", msg=text)))
""")
        program.chmod(0o755)
        monkeypatch.setenv("SLING_BINARY", str(program))
        return site.folder / "runs"

    return saying


@pytest.mark.parametrize("texts", [("stored 3 records", "execution succeeded"), ("all done",)])
def test_a_log_that_we_cannot_read_is_an_error_that_names_the_version(site, saying, texts):
    saying(*texts)
    outcome = site.run(replication("main.books"))
    assert (outcome.materialized, outcome.observed) == ({}, {})
    assert "Cannot tell from the log what was written with Sling 1.9.9" in outcome.failed["main.books"]


@pytest.mark.parametrize(
    "text",
    [
        "no new data found in source stream.",
        "no data or records found in source api stream.",
        "no new data or records found in source api stream.",
    ],
)
def test_a_source_with_nothing_new_gives_an_observation(site, saying, text):
    saying(text, *SUCCEEDED)
    outcome = site.run(replication("main.books"))
    assert (outcome.success, outcome.materialized, set(outcome.observed)) == (True, {}, {"main.books"})


def test_the_race_in_duckdb_is_known_by_its_new_words():
    error = 'post-load row count check returned a mismatch on the temp table "t": target count ({}) != stream count (5)'
    assert [Outcome("a", error.format(count), streamed=True).lost_race for count in (0, 3)] == [True, False]
    assert not Outcome("a", error.format(3), streamed=True).broke_off


@pytest.mark.parametrize(
    "config",
    [
        replication("z a m", "LOCAL", env={"SLING_SCHEMA_MIGRATION": "all"}),
        replication("z a m", "LOCAL", defaults={"mode": "change-capture"}),
    ],
    ids=["schema migration", "change-capture"],
)
def test_streams_that_sling_orders_itself_go_to_one_process_as_they_are(site, saying, config):
    runs = saying(*SUCCEEDED)
    site.change("".join(f"create table {name} (id integer);" for name in "zam"))
    resource = site.resource()
    steps = SlingReplication(config).stream_assets()
    assert materialize(steps, {"sling": resource}, executor=rs.Executor.parallel(2)).success
    assert runs.read_text() == "z a m\n"


@pytest.mark.parametrize(
    ("own", "why"),
    [
        ({"mode": "definition-only"}, "would replace"),
        ({"mode": "incremental", "primary_key": "id", "target_options": {"delete_missing": "hard"}}, "delete_missing"),
    ],
)
def test_a_partition_may_not_empty_the_table_in_a_newer_way(site, own, why):
    config = replication({"main.books": {**own, "where": "title = '{partition_key}'"}})
    outcome = site.run(config, assets={"partitions_def": rs.PartitionsDefinition.static_(["Kim"])}, partition="Kim")
    assert why in outcome.failed["main.books"]


def test_the_variables_of_a_dot_env_file_count_as_if_they_were_in_the_environment(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    lines = [
        "\ufeff# ours",
        "SLING_ALLOW_EMPTY = false",
        "SLING_STATE=COPY/main.state",
        "API_TOKEN='first-half",
        "end'",
    ]
    (site.folder / ".env.sling").write_text("\r\n".join(lines), encoding="utf-8")
    site.change("delete from loans")
    streams = {"main.loans": None, "loud": {"sql": "select json_extract('{}', 'first-' || 'half')"}}
    outcome = site.run(replication(streams))
    assert set(outcome.observed) == {"main.loans"}
    assert "SLING_STATE is set" in outcome.log
    assert "***" in outcome.failed["loud"]
    assert "first-half" not in outcome.everything


def test_columns_that_sling_does_not_list_are_an_error_that_names_the_version(site, postgres, monkeypatch):
    monkeypatch.setattr(wordings, "TRACE", {})
    outcome = site.run(replication({"q": {"sql": "select 1 as id"}}, source="PG"), postgres)
    assert "Cannot list its columns with Sling 1.4.11" in outcome.failed["q"]
    assert site.copied_tables() == set()
