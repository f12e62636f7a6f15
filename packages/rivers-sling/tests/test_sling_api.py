"""An API's values arrive as they were sent, or the stream fails and names the column."""

import base64
import http.server
import json
import os
import re
import threading

import pytest
import rivers as rs
from sling_program import started
from sling_site import replication, rows_written

from rivers_integration_kit.testing import materialize, wait_until
from rivers_sling import SlingConnection, SlingReplication
from rivers_sling.plan.api_specs import Spec
from rivers_sling.results.events import Outcome
from rivers_sling.run.api import Fetch

pytestmark = pytest.mark.slow

TOKEN = "t0ken-of-the-shop"
SYNCED = {
    "state": {"since": '${coalesce(sync.last, "never")}'},
    "sync": ["last"],
    "response": {
        "records": {"jmespath": "data[]", "primary_key": ["id"], "update_key": "at"},
        "processors": [{"expression": "record.at", "output": "state.last", "aggregation": "maximum"}],
    },
}


class Web:
    """An API. `pages` has the records of each path: as a list, as JSON text, or from a function. Others fail."""

    def __init__(self, site, url, pages):
        self.site, self.url, self.pages, self.spec = site, url, pages, site.folder / "web.yaml"
        self.properties = {"type": "api", "spec": f"file://{self.spec}", "secrets": {"token": TOKEN}}

    def define(self, **endpoints):
        request = {"headers": {"Authorization": "${secrets.token}"}, "rate": 100}
        own = {name: {"request": {"url": f"{self.url}/{name}"}} | keys for name, keys in endpoints.items()}
        defaults = {"request": request, "response": {"records": {"jmespath": "data[]"}}}
        queues = ["ids", "parts"]
        self.spec.write_text(json.dumps({"name": "web", "queues": queues, "defaults": defaults, "endpoints": own}))

    def resource(self, postgres=None):
        return self.site.resource(postgres, SlingConnection(name="WEB", **self.properties))

    def run(self, streams, target="DUCK", postgres=None, **more):
        config = replication(streams, target, "WEB", {"object": "raw.{stream_name}"}, **more)
        return self.site.run(config, resource=self.resource(postgres))


@pytest.fixture
def web(site):
    pages = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'reader:p@ss-of-spec').decode()}":
                self.send_response(200)
                self.end_headers()
                self.wfile.write((site.folder / "web.yaml").read_bytes())
                return
            page = pages.get(self.path[1:]) if self.headers["Authorization"] == TOKEN else None
            page = page() if callable(page) else page
            self.send_response(400 if page is None else 200)
            self.end_headers()
            records = page if isinstance(page, str) else json.dumps(page)
            self.wfile.write(f'{{"token": "{TOKEN}", "took": 0.12345678901234567891, "data": {records}}}'.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        (serving := threading.Thread(target=server.serve_forever)).start()
        yield Web(site, f"http://127.0.0.1:{server.server_port}", pages)
        server.shutdown()
        serving.join()


@pytest.fixture(params=["DUCK", "PG"])
def target(request, site):
    """Its name, its server, and a function that queries it."""
    postgres = request.getfixturevalue("postgres") if request.param == "PG" else None
    return request.param, postgres, postgres.sql if postgres else site.in_duck


def test_odd_values_after_many_plain_ones_arrive_and_a_table_that_would_change_one_refuses_it(web, target):
    *into, query = target
    texts = {"phone": "+4915", "zip": "01234", "day": "01-02-2020", "version": "1.10", "word": "NULL", "flag": "true"}
    texts |= {"note": ' a,"b"\r\nü ', "blank": "", "late": "007"}
    others = {"id": 2**53, "price": 0.30000000000000004, "born": "2020-02-01", "is_open": True, "data": [{"a": "01"}]}
    plain = {"phone": "1", "zip": "2", "day": "2020-01-02", "version": "1.5", "price": 1, "born": "2020-01-01"}
    web.pages["shops"] = [plain | {"id": n} for n in range(1000)] + [texts | others]
    web.define(shops={"response": {"records": {"jmespath": "data[]", "primary_key": ["id"]}}})
    outcome = web.run({"shops": {"mode": "full-refresh"}}, *into)
    assert (outcome.failed, rows_written(outcome), TOKEN in outcome.log) == ({}, {"shops": 1001}, False)
    fields = (f"replace({name}::text, chr(13), 'CR')" for name in texts | others)
    [(*row, data)] = query(f"select {', '.join(fields)} from raw.shops where id > 1000")
    assert row[: len(texts)] == [text.replace("\r", "CR") for text in texts.values()]
    assert (row[len(texts) :], json.loads(data)) == ([str(2**53), str(0.1 + 0.2), "2020-02-01", "true"], others["data"])
    assert len(query("select born + 1, price + id from raw.shops where is_open")) == 1
    assert len(query("select * from raw.shops limit 1")[0]) == len(texts | others)

    web.pages["shops"] = [{"id": 1, "zip": 12, "price": 2.5}]
    assert web.run({"shops": {"mode": "truncate"}}, *into).failed == {}
    web.pages["shops"] = [{"id": 2, "price": "+4915"}]
    assert "The column price" in web.run({"shops": {"mode": "truncate"}}, *into).failed["shops"]
    web.pages["shops"] = []
    outcome = web.run({"shops": {"mode": "full-refresh"}}, *into, env={"SLING_ALLOW_EMPTY": "true"})
    assert (outcome.failed, outcome.materialized) == ({}, {})
    assert query("select zip from raw.shops where price = 2.5") == [("12",)]


def test_a_number_that_sling_rounds_fails_its_stream_until_it_is_left_out_or_accepted(site, web):
    web.pages["ids"] = f'[{{"n": 1, "pad": "{"x" * 1_100_000}"}}, {{"n": 2, "big": 9007199254740993}}]'
    web.pages["sums"] = '[{"n": 1, "total": 1.00000000000000000001, "as_text": "2.00000000000000000001"}]'
    web.pages["deep"] = '[{"inner": {"list": [12345678901234567891]}}]'
    web.define(ids={}, sums={}, deep={"response": {"rules": [{"action": "stop", "condition": "false"}]}})
    error = web.run("ids sums deep").failed["ids"]
    assert re.findall(r"(\w+): The column (\w+) holds", error) == [("ids", "big"), ("sums", "total"), ("deep", "inner")]
    streams = {"ids": {"select": ["-big", "-pad"]}, "sums": {"columns": {"total": "float"}, "select": ["total"]}}
    assert web.run(streams | {"deep": {"columns": {"inner": "json"}}}).failed == {}
    assert (site.in_duck("from raw.ids order by n"), site.in_duck("from raw.sums")) == ([(1,), (2,)], [(1.0,)])


def test_a_wildcard_fills_and_reads_a_queue_and_half_a_fetch_loads_nothing(site, web):
    paged = {
        "state": {"page": 1},
        "request": {"url": f"{web.url}/a/${{state.page}}"},
        "pagination": {"next_state": {"page": "${state.page + 1}"}, "stop_condition": "state.page == 2"},
        "response": {"processors": [{"expression": "record.id", "output": "queue.ids"}]},
    }
    reader = {"iterate": {"over": "queue.ids", "into": "state.id"}, "request": {"url": f"{web.url}/b/${{state.id}}"}}
    web.define(a=paged, b=reader, c={})
    web.pages |= {"a/1": [{"id": "01"}], "a/2": [{"id": "02"}], "b/01": [{"n": 1}], "b/02": [{"n": 2}], "c": []}
    outcome = web.run("*")
    assert (outcome.failed, rows_written(outcome)) == ({}, {"_": 4})
    del web.pages["a/2"]
    steps = SlingReplication(replication("a b c", "DUCK", "WEB", {"object": "raw.{stream_name}"})).stream_assets()
    outcome = materialize(steps, {"sling": web.resource()}, executor=rs.Executor.parallel(2))
    assert (outcome.failed.keys(), "reads a queue from a" in outcome.failed["b"]) == ({"a", "b"}, True)
    assert TOKEN not in outcome.log + str(outcome.failed)
    assert site.in_duck("select id, n from raw.a join raw.b on id::int = n order by n") == [("01", 1), ("02", 2)]


@pytest.mark.parametrize("streams", ["c b a1 a2", "c b *"])
def test_a_stream_that_runs_without_those_that_fill_its_queue_gets_all_its_rows(site, web, streams):
    def reading(queue, name):
        return {
            "iterate": {"over": queue, "into": "state.id"},
            "request": {"url": f"{web.url}/{name}/${{state.id}}"},
        }

    def filling(queue):
        return {"response": {"processors": [{"expression": "record.id", "output": queue}]}}

    ids = filling("queue.ids")
    web.define(a1=ids, a2=ids, b=reading("queue.ids", "b") | filling("queue.parts"), c=reading("queue.parts", "c"))
    web.pages |= {"a1": [{"id": "x"}], "a2": [{"id": "y"}], "b/x": [{"id": "p"}], "b/y": [{"id": "q"}]}
    web.pages |= {"c/p": [{"n": 1}], "c/q": [{"n": 2}]}
    steps = SlingReplication(replication(streams, "DUCK", "WEB", {"object": "raw.{stream_name}"})).stream_assets()
    outcome = materialize(steps, {"sling": web.resource()}, selection=["c"])
    assert (outcome.failed, rows_written(outcome)) == ({}, {"c": 2})
    assert site.in_duck("select table_name from information_schema.tables") == [("c",)]
    assert rows_written(web.run(streams)).items() >= {"b": 2, "c": 2}.items()
    del web.pages["a2"]
    outcome = materialize(steps, {"sling": web.resource()}, selection=["b"])
    assert ("a queue from a2, which failed: " in outcome.failed["b"], len(site.in_duck("from raw.b"))) == (True, 2)


def test_a_stream_that_appends_is_refused_when_its_queue_would_be_filled_from_the_start(web):
    filling = [*SYNCED["response"]["processors"], {"expression": "record.id", "output": "queue.ids"}]
    web.define(
        a=SYNCED | {"response": SYNCED["response"] | {"processors": filling}},
        b={"iterate": {"over": "queue.ids", "into": "state.id"}},
    )
    config = replication("a b", "DUCK", "WEB", {"object": "raw.{stream_name}", "mode": "incremental"})
    outcome = materialize(SlingReplication(config).stream_assets(), {"sling": web.resource()}, selection=["b"])
    assert "Give this stream a `primary_key`" in outcome.failed["b"]


def test_a_failed_fetch_gives_the_apis_answer_or_a_command_that_finds_the_reason(web):
    web.define(refused={}, garbled={}, one={}, two={})
    web.pages |= {"garbled": "<html>", "one": [{"n": 1}], "two": [{"n": 2}]}
    outcome = web.run("refused garbled one two")
    error = outcome.failed["refused"]
    assert re.search(r'refused: .* HTTP 400 {"token": .*"data": null}', error)
    assert "sling run --src-conn WEB --src-stream garbled --stdout" in error
    assert (TOKEN in error + outcome.log, "[one] " in outcome.log, "[file:" in outcome.log) == (False, True, False)


def test_a_record_with_no_field_to_load_is_a_row_of_nulls(site, web):
    web.define(bare={}, chosen={}, hollow={})
    web.pages |= {"bare": [{}, {"a": 1}], "chosen": [{"secret": "x"}, {"a": 1, "secret": "y"}], "hollow": [{}]}
    failed = web.run({"bare": {}, "chosen": {"select": ["-secret"]}, "hollow": {}}).failed
    assert (failed.keys(), "No record has a field" in failed["hollow"]) == ({"hollow"}, True)
    assert site.in_duck("from raw.bare order by a") == site.in_duck("from raw.chosen order by a") == [(1,), (None,)]


def test_a_spec_behind_a_password_is_read_and_keys_that_make_no_column_are_to_be_mended_in_it(web):
    web.define(fine={}, twins={}, nameless={})
    web.pages |= {"fine": [{"a": 1}], "twins": [{"Id": 1}, {"id": 2}], "nameless": [{"": 1}]}
    web.properties["spec"] = web.url.replace("//", "//reader:p%40ss-of-spec@") + "/web.yaml"
    outcome = web.run("fine twins nameless")
    assert (rows_written(outcome), "ss-of-spec" in outcome.log) == ({"fine": 1}, False)
    assert "the column id. Rename one in the spec" in outcome.failed["twins"]
    assert "a key without a name" in outcome.failed["nameless"]


def test_a_partition_gets_its_own_table(site, web):
    web.define(shops={})
    web.pages["shops"] = [{"place": {"zip": "01234"}}]
    stream = {"object": "raw.{source_name}_{partition_key}", "source_options": {"flatten": True}}
    outcome = site.run(
        replication({"shops": stream}, "DUCK", "WEB"),
        resource=web.resource(),
        assets={"partitions_def": rs.PartitionsDefinition.static_(["north"])},
        partition="north",
    )
    assert (outcome.failed, site.in_duck("select place__zip from raw.web_north")) == ({}, [("01234",)])


def test_a_kill_leaves_no_records_on_disk_and_the_next_run_loads_them(site, web, target, tmp_path_factory):
    name, postgres, query = target
    go, private = threading.Event(), tmp_path_factory.mktemp("private")
    web.define(a={}, b={})
    web.pages |= {"a": [{"zip": "01234"}], "b": lambda: go.wait(60) and [{"n": 1}]}
    config = replication("a b", name, "WEB", {"object": "raw.{stream_name}"})
    urls = {name: postgres.url if postgres else f"duckdb://{site.duck}"}

    def records():  # unlike rglob, os.walk bears with a folder that vanishes
        return [name for _, _, names in os.walk(private) for name in names if name.endswith(".jsonl")]

    with started(config, urls, env={"WEB": json.dumps(web.properties), "TMPDIR": str(private)}) as program:
        wait_until(lambda: "a.jsonl" in records())
        program.kill()
        wait_until(lambda: not records())
    go.set()
    assert rows_written(web.run("a b", name, postgres)) == {"a": 1, "b": 1}
    assert query("select zip from raw.a") == [("01234",)]


def test_an_incremental_stream_merges_by_the_specs_key_and_goes_on_from_what_arrived(web, target, monkeypatch):
    *into, query = target
    asked = []

    def fetch(self, synced, show):
        """Sling fetches in this mode only with a licence."""
        asked.append(synced["shops"].get("last"))
        self._saw_response, file = True, web.site.folder / "shops.jsonl"
        file.write_text("".join(json.dumps({"data": json.dumps(one)}) + "\n" for one in web.pages["shops"]))
        return {"shops": Outcome("shops", rows=len(web.pages["shops"]), object=str(file))}

    def failures(*rows):
        web.pages["shops"] = [{"id": key, "n": n, "at": f"2024-03-0{day}T07:00:00.5+02:00"} for key, n, day in rows]
        return web.run({"shops": {"mode": "incremental"}}, *into).failed

    web.define(shops=SYNCED)
    monkeypatch.setattr(Fetch, "_fetch", fetch)
    assert failures(("01", 1, 1), ("1", 1, 2)) == {}
    assert "The column n" in failures(("01", 2.5, 3))["shops"]
    assert failures(("01", 2, 3), ("late", 1, 1)) == {}
    assert failures() == {}
    assert asked == [None, *(f"2024-03-0{day}T05:00:00.500000Z" for day in (2, 2, 3))]
    assert query("select id, n::text from raw.shops order by id") == [("01", "2"), ("1", "1"), ("late", "1")]


def test_sling_asks_from_the_sync_value_that_its_copy_of_the_spec_has(site, web):
    web.define(**{name: SYNCED | {"request": {"url": f"{web.url}/${{state.since}}"}} for name in "ab"})
    web.spec.write_text(json.dumps(Spec(json.loads(web.spec.read_text())).for_sling({"a": {"last": 1709276400}})))
    web.pages |= {"1709276400": [{"id": "new", "at": 1}], "never": [{"id": "all", "at": 1}]}
    assert web.run({name: {"mode": "truncate"} for name in "ab"}).failed == {}
    assert site.in_duck("select a.id, b.id from raw.a, raw.b") == [("new", "all")]


def test_what_cannot_pass_from_the_fetch_to_the_load_is_refused_and_the_licence_is_left_to_sling(web):
    web.define(cursor={"sync": ["next"]}, stored={"state": {"ids": "${context.store.ids}"}}, paid={})
    streams = {name: {"mode": "incremental", "primary_key": "id"} for name in ("cursor", "paid")}
    streams["stored"] = {"hooks": {"pre": [{"type": "log", "message": "hello"}]}}
    failed = web.run(streams, env={"SLING_STATE": "LOCAL/state"}).failed
    assert "would save the sync key next before the rows have arrived" in failed["cursor"]
    assert ("share a `store`" in failed["stored"], "missing token" in failed["paid"]) == (True, True)
    web.properties["spec"] = "stripe"
    assert "Save the API's spec as a file" in web.run("paid").failed["paid"]
