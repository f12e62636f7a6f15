"""Actions, schema changes, summaries, alerts and tracebacks, with a tool that does what the test tells it."""

import json
import logging
import re

import pydantic
import pytest
import rivers as rs
from markdown_it import MarkdownIt
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_integration_kit.steps import alerts
from rivers_integration_kit.tables.summary import MOST_LISTED, summary
from rivers_integration_kit.testing import materialize, wait_until

REBUILD = kit.Action("rebuild", "Build it again.")
CHECK = kit.Action("check", "Only test it.", effect="keeps")
CLEAR = kit.Action("clear", "Empty it.", effect="clears")
KILNS = [kit.Column("id", "bigint"), kit.Column("glaze", "text")]
DAYS = rs.PartitionsDefinition.static_(["mon", "tue"])


class Tool:
    def __init__(self):
        self.calls, self.columns, self.tests = [], {}, {}
        self.storage = memory_storage()

    def __call__(self, context, resource=None):
        action, names = kit.action_of(context), context.output_selection
        self.calls.append((action, sorted(names)))
        with kit.Ledger(context, names, title="The tool failed", read_only=action == "check") as ledger:
            for name in names:
                ledger.tested(name, tests := self.tests.get(name, []))
                if any(test.status == "fail" for test in tests):
                    ledger.failed(name, "a test failed", bad_data=True)
                elif action in ("check", "clear"):
                    ledger.passed(name)
                    yield ledger.untouched(name, action)
                else:
                    yield ledger.written(name, columns=self.columns.get(name))

    def steps(self, offers=(REBUILD, CHECK, CLEAR), **options):
        outputs = [
            rs.AssetDef("kilns", metadata={"table/owner": "pottery", "table/description": "One row for each kiln."}),
            rs.AssetDef("clays"),
            rs.AssetDef("firings", deps=[rs.AssetDef.dep("kilns")]),
        ]
        return kit.shared_steps(outputs, self, resource_key=None, offers=offers, **options)

    def run(self, *selection, steps=None, **options):
        self.calls.clear()
        return materialize(steps or self.steps(), selection=list(selection) or None, storage=self.storage, **options)


@pytest.fixture
def tool():
    return Tool()


def value(stored):
    [fields] = json.loads(stored).values()
    return fields["value"]


def test_an_action_runs_the_command_for_the_selection_alone_and_makes_readers_stale(tool):
    tool.run()
    outcome = tool.run("kilns", action="rebuild")
    assert tool.calls == [("rebuild", ["kilns"])]
    assert list(outcome.materialized) == ["kilns"]
    assert outcome.staleness == {"kilns": "UpToDate", "clays": "UpToDate", "firings": "Stale"}


def test_an_action_on_everything_goes_upstream_first_and_shares_commands(tool):
    outcome = tool.run(action="rebuild")
    assert tool.calls[-1] == ("rebuild", ["firings"])
    assert sorted(name for _, names in tool.calls[:-1] for name in names) == ["clays", "kilns"]
    assert set(outcome.materialized) == {"kilns", "clays", "firings"}
    assert outcome.staleness["firings"] == "Stale", "rivers now records what an action read: update docs/on-call.md"


def test_an_action_that_keeps_the_rows_closes_and_opens_the_gate(tool):
    tool.run()
    assert set(tool.run("kilns", action="check").staleness.values()) == {"UpToDate"}
    tool.tests["kilns"] = [kit.TestResult("unique_id", "fail", 2)]
    assert tool.run("kilns", action="check").staleness["kilns"] == "Missing"
    assert "reads bad data" in tool.run("firings", action="rebuild").failed["firings"]
    assert tool.run("firings", action="check").success, "testing a reader does no harm"
    tool.tests.clear()
    assert tool.run("kilns", action="check").materialized == {}
    assert tool.run("firings").success


def test_a_cleared_asset_is_missing(tool):
    tool.run()
    assert tool.run("kilns", action="clear").staleness == {"kilns": "Missing", "clays": "UpToDate", "firings": "Stale"}


class Heat(pydantic.BaseModel):
    degrees: int = 900


class Oven(rs.Resource):
    password: str = "cone-ten-reduction"


def test_an_action_runs_a_users_body_with_its_config_resources_partition_and_masking():
    def body(context: rs.AssetExecutionContext[Heat], oven):
        context.add_output_metadata({"said": f"{context.config.degrees} {context.partition_key} {oven.password}"})
        yield from (rs.Materialization(output_name=name) for name in context.output_selection)

    step = kit.multi_asset(body, [rs.AssetDef("a"), rs.AssetDef("b")], offers=[REBUILD], partitions_def=DAYS)
    config = {"assets": {"b": {"config": {"degrees": 1200}}}}
    outcome = materialize([step], {"oven": Oven()}, selection=["b"], action="rebuild", partition="tue", config=config)
    assert {name: value(found["said"]) for name, found in outcome.materialized.items()} == {"b": "1200 tue ***"}


@pytest.mark.parametrize(
    ("results", "error"),
    [([], "gave no result"), ([rs.Output(7, output_name="a")], "cannot store the value")],
)
def test_an_action_records_nothing_that_did_not_happen(results, error):
    step = kit.multi_asset(lambda: results, [rs.AssetDef("a")], name="step", offers=[REBUILD])
    outcome = materialize([step], action="rebuild")
    assert error in outcome.failed["a"]
    assert outcome.materialized == {}


def test_an_action_is_refused_for_an_output_that_it_does_not_fit(tool):
    outputs = [rs.AssetDef("a"), rs.AssetDef("b")]
    step = kit.multi_asset(lambda context: tool(context), outputs, name="s", offers=lambda name: [CLEAR][: name == "a"])
    assert "clear does not apply to b" in tool.run(steps=[step], action="clear").failed["b"]
    assert tool.calls == [("clear", ["a"])]


def test_a_users_action_of_the_same_name_wins(tool):
    own = rs.AssetAction("rebuild", rs.Outcome.Unchanged)(lambda context: tool.calls.append("mine"))
    tool.run("kilns", steps=tool.steps(actions=[own]), action="rebuild")
    assert tool.calls == ["mine"]


def test_a_change_of_columns_is_logged_and_recorded_once(tool, caplog):
    caplog.set_level(logging.WARNING)
    tool.columns["kilns"] = KILNS
    first = tool.run("kilns").materialized["kilns"]
    assert "rivers/schema" in first
    assert "table/schema_change" not in first
    tool.columns["kilns"] = [kit.Column("id", "TEXT"), kit.Column("finish", "text")]
    outcome = tool.run("kilns")
    assert json.loads(value(outcome.materialized["kilns"]["table/schema_change"])) == {
        "added": {"finish": "text"},
        "removed": {"glaze": "text"},
        "retyped": {"id": "bigint to TEXT"},
    }
    assert "added finish (text); removed glaze (text); retyped id (bigint to TEXT)" in outcome.log
    assert "needs a full refresh" in outcome.log
    for same in (None, [kit.Column("finish", "Text"), kit.Column("id", "text")]):
        tool.columns["kilns"] = same
        assert "table/schema_change" not in tool.run("kilns").materialized["kilns"]


@pytest.mark.parametrize("partition", [None, "mon"])
def test_a_removed_column_is_bad_data_until_it_is_accepted(tool, partition):
    steps = tool.steps(on_schema_change="fail", partitions_def=partition and DAYS, retry=rs.RetryPolicy(max_retries=2))

    def run(*selection, **options):
        return tool.run(*selection, steps=steps, **{"partition": partition, **options})

    tool.columns["kilns"] = KILNS[:1]
    run()
    tool.columns["kilns"] = KILNS
    assert run().success, "an added column breaks no reader"
    tool.columns["kilns"] = KILNS[:1]
    for _ in range(2):
        outcome = run()
        assert list(outcome.materialized) == ["clays"]
        assert "removed glaze (text). To go on, run the action accept_schema on kilns." in outcome.failed["kilns"]
        assert sum("kilns" in names for _, names in tool.calls) == 1, "a retry would load its rows again"
    run("kilns", action="check")
    assert "removed glaze" in run("firings").failed["firings"], "passing tests accept nothing"
    assert run("kilns", action="accept_schema", partition=None).success
    assert run("firings").success
    assert run().success


def test_only_accepting_opens_the_gate_since_the_rows_of_a_refused_load_are_in_the_table(tool):
    steps, errors = tool.steps(on_schema_change="fail"), []
    for tool.columns["kilns"] in (KILNS, KILNS[:1], None, KILNS):
        errors.append(tool.run(steps=steps).failed.get("kilns", ""))
    assert errors[0] == ""
    assert all("removed glaze" in error for error in errors[1:3])
    assert "have changed back" in errors[3]
    tool.run("kilns", steps=steps, action="accept_schema")
    assert tool.run(steps=steps).success


def test_accepting_columns_does_not_accept_a_failed_test(tool):
    steps = tool.steps(on_schema_change="fail")
    for tool.columns["kilns"] in (KILNS, KILNS[:1]):
        tool.run(steps=steps)
    tool.tests["kilns"] = [kit.TestResult("unique_id", "fail", 2)]
    tool.run("kilns", steps=steps)
    tool.run("kilns", steps=steps, action="accept_schema")
    assert "a test failed" in tool.run("firings", steps=steps).failed["firings"]


def test_a_mistyped_on_schema_change_is_refused(tool):
    with pytest.raises(ValueError, match="on_schema_change must be one of 'warn', 'fail', not 'error'"):
        tool.steps(on_schema_change="error")


def test_the_summary_has_description_owner_columns_and_the_worst_tests_first(tool):
    tool.columns["kilns"] = [kit.Column("kiln_id", "bigint", "The key"), kit.Column("glaze", "text")]
    tool.tests["kilns"] = [kit.TestResult("unique_id", "pass"), kit.TestResult("known_glaze", "warn", 3)]
    recorded = tool.run("kilns").materialized["kilns"]
    assert next(iter(recorded)) == "table/summary", "the web UI shows only the first few"
    assert value(recorded["table/summary"]).split("\n\n") == [
        "Description: One row for each kiln.",
        "Owner: pottery.",
        "Tests: known_glaze warned on 3 rows; unique_id passed.",
        "Columns: kiln_id (bigint): The key; glaze (text).",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)>",
        "[here](javascript:alert(1)) ![](//x)",
        "a | b",
        "`code` **bold** _slant_ ~~gone~~ __init__",
        "# big",
        "- item",
        "12. item",
        "&amp; \\",
        "    indented\nand more",
    ],
)
def test_text_in_a_summary_stays_text(text):
    page = summary(text, text, [kit.Column(text, text, text)], [kit.TestResult(text, "pass")], kit.Masker())
    tokens = MarkdownIt("js-default", {"html": True}).parse(page)
    assert {token.tag for token in tokens} == {"", "p"}
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert "".join(child.content for child in inline).count(" ".join(text.split())) == 6


def test_a_summary_hides_secrets_and_stays_short():
    (masker := kit.Masker()).add_from({"password": "raku&ash#2024"})
    columns = [kit.Column(f"c{number}", "text", "key raku&ash#2024") for number in range(MOST_LISTED + 3)]
    page = summary("It is raku&ash#2024", None, columns, [], masker)
    assert "raku" not in page
    assert page.endswith("; and 3 more.")


def test_each_alert_is_sent_once_to_each_sensor_that_watches_its_asset(tool):
    sent, others, steps = [], [], tool.steps(retry=rs.RetryPolicy(max_retries=1), partitions_def=DAYS)
    sensors = [kit.alert_sensor(sent.append, steps), kit.alert_sensor(others.append, ["clays"], name="others")]
    tool.columns["clays"] = KILNS
    tool.run(steps=steps, sensors=sensors, partition="mon")
    tool.columns["clays"] = KILNS[:1]
    tool.tests["kilns"] = [kit.TestResult(name, *rest) for name, *rest in [("a", "pass"), ("b", "fail", 1200)]]
    tool.tests["clays"] = [kit.TestResult("c", "warn", 1)]
    repo = tool.run(steps=steps, sensors=sensors, partition="tue").repo
    assert sum("kilns" in names for _, names in tool.calls) == 2
    for name in ("append", "others", "append"):
        repo.evaluate_sensor(name)
    assert sorted(map(str, sent)) == [
        "clays, partition tue: the columns changed: removed glaze (text)",
        "clays, partition tue: the test c warned on 1 row",
        "kilns, partition tue: the test b failed on 1,200 rows (owner: pottery)",
    ]
    assert {str(repo.storage.get_run(alert.run_id).partition_key) for alert in sent} == {"tue"}
    assert others == [alert for alert in sent if alert.asset == "clays"]


def test_an_alert_that_cannot_be_sent_waits_and_holds_back_no_other(tool):
    sent, down = [], {"a"}

    def page(alert):
        if alert.subject in down:
            raise ConnectionError("no signal")
        sent.append(alert.subject)

    tool.tests["kilns"] = [kit.TestResult(name, "warn", 1) for name in "abc"]
    repo = tool.run(sensors=[kit.alert_sensor(page, ["kilns"])]).repo
    with pytest.raises(Exception, match=r"1 of 3 alerts wait for the next tick.*no signal"):
        repo.evaluate_sensor("page")
    down.clear()
    repo.evaluate_sensor("page")
    assert sent == ["b", "c", "a"]


def test_a_stopped_sensors_queue_stays_small(tool, monkeypatch):
    monkeypatch.setattr(alerts, "MOST_WAITING", 2)
    sent, tool.tests["kilns"] = [], [kit.TestResult("a", "warn", 1)]
    repos = [tool.run("kilns", sensors=[kit.alert_sensor(sent.append, ["kilns"])]).repo for _ in range(4)]
    repos[-1].evaluate_sensor("append")
    assert len(sent) == 2


def test_the_daemon_sends_alerts(tool):
    sent, tool.tests["kilns"] = [], [kit.TestResult("a", "warn", 1)]
    repo = tool.run(sensors=[kit.alert_sensor(sent.append, ["kilns"], minimum_interval="1s")]).repo
    daemon = rs._core.AutomationDaemon(repo=repo, storage=tool.storage)
    daemon.start()
    try:
        assert wait_until(lambda: sent)[0].owner == "pottery"
    finally:
        daemon.stop()


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_tools_failure_shows_none_of_our_frames_and_says_it_once(is_shared):
    def fire(context, resource=None):
        with kit.Ledger(context, context.output_selection, title="The kiln failed") as ledger:
            try:
                {}["glaze"]
            except KeyError as error:
                ledger.problem("no glaze", error)
        yield

    outputs = [rs.AssetDef("a")]
    steps = kit.shared_steps(outputs, fire, resource_key=None) if is_shared else [kit.multi_asset(fire, outputs)]
    [traceback] = [json.loads(line)["text"] for line in materialize(steps).log.splitlines() if line.startswith('{"exc')]
    assert set(re.findall(r'File ".*/(.*)"', traceback)) == {"test_kit_on_call.py"}
    assert "KeyError: 'glaze'" in traceback
    assert traceback.count("Error: The kiln failed") == 1
    repo = rs.CodeRepository(steps)
    repo.resolve(memory_storage())
    with pytest.raises(kit.ToolError) as raised:
        repo.materialize()
    assert {entry.path.name for entry in raised.traceback} == {"test_kit_on_call.py"}


def test_a_users_own_error_keeps_its_frames():
    def body():
        raise KeyError("glaze")

    assert "test_kit_on_call.py" in materialize([kit.multi_asset(body, [rs.AssetDef("a")])]).log


def test_rivers_launch_dialog_is_not_given_settings_that_may_hold_a_secret():
    class Kiln(kit.ToolResource):
        env: dict[str, str] = {}  # noqa: RUF012
        options: dict[str, int] | None = None
        api_url: str = ""
        degrees: int = 900

    hidden = {name for name, field in Kiln.model_json_schema()["properties"].items() if field.get("writeOnly")}
    assert hidden == {"env", "options", "api_url"}


def test_among_many_outputs_each_has_its_own_version_and_change_of_columns():
    names, storage = [f"kiln_{number}" for number in range(41)], memory_storage()

    def run(narrowed=(), changed=()):
        def fire(context):
            with kit.Ledger(context, names, title="The tool failed") as ledger:
                ledger.has_locks()
                for name in names:
                    yield ledger.written(
                        name, columns=KILNS[:1] if name in narrowed else KILNS, changed=name in changed
                    )

        outcome = materialize([kit.multi_asset(fire, [rs.AssetDef(name) for name in names])], storage=storage)
        versions = {name: storage.get_asset_record(name).last_data_version for name in names}
        return versions, {name for name in names if "table/schema_change" in outcome.materialized[name]}

    first, _ = run()
    second, reported = run(narrowed=["kiln_7"], changed=["kiln_40"])
    assert reported == {"kiln_7"}
    assert [name for name in names if first[name] != second[name]] == ["kiln_40"]
    assert run(narrowed=["kiln_7"]) == (second, set())
