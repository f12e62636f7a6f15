"""The real dbt-bigquery and Google's client, on a stand-in for the REST API. It notes each job, and runs no SQL."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from dbt_projects import ONE, step
from dbt_runs import errors, run
from dbt_warehouses import project_on, types_of

from rivers_integration_kit.testing import closed_proxy

FIELDS = [
    {"name": "id", "type": "INTEGER"},
    {"name": "price", "type": "NUMERIC", "precision": "10", "scale": "2"},
    {"name": "open", "type": "RANGE", "rangeElementType": {"type": "DATE"}},
    {
        "name": "bags",
        "type": "RECORD",
        "mode": "REPEATED",
        "fields": [{"name": "kind", "type": "STRING", "maxLength": "8"}],
    },
]
DONE = {"status": {"state": "DONE"}, "statistics": {"query": {"statementType": "CREATE_VIEW"}}}


class Api(BaseHTTPRequestHandler):
    def do_POST(self):
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.jobs[job["jobReference"]["jobId"]] = job
        self.reply(job | DONE)

    def do_GET(self):
        match urlsplit(self.path).path.split("/")[4:]:
            case [project, "datasets"]:
                self.reply({"datasets": [{"datasetReference": {"projectId": project, "datasetId": "shop"}}]})
            case [project, "datasets", dataset, "tables", table]:
                name = {"projectId": project, "datasetId": dataset, "tableId": table}
                self.reply({"tableReference": name, "type": "TABLE", "schema": {"fields": FIELDS}})
            case [_, "jobs", job]:
                self.reply(self.server.jobs[job] | DONE)
            case [_, "queries", job]:
                self.reply({"jobReference": self.server.jobs[job]["jobReference"], "jobComplete": True})
            case _:  # an empty list
                self.reply({})

    def reply(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


@pytest.fixture
def api(monkeypatch):
    with closed_proxy() as proxy, ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        for name, value in {**proxy, "NO_PROXY": "127.0.0.1", "NO_GCE_CHECK": "true"}.items():
            monkeypatch.setenv(name, value)
        server.jobs = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_columns_are_exact_and_cost_no_job_also_for_a_name_that_ends_in_a_date(api, tmp_path):
    target = {"type": "bigquery", "method": "oauth-secrets", "token": "made-up", "project": "bakery", "dataset": "shop"}
    target["api_endpoint"] = f"http://127.0.0.1:{api.server_port}"
    project = project_on(target, tmp_path, {"models/sales_20240301.sql": ONE})
    outcome = run(project, step(project))
    assert outcome.success, errors(outcome)
    assert types_of(outcome, "sales_20240301") == {
        "id": "INT64",
        "price": "NUMERIC(10, 2)",
        "open": "RANGE<DATE>",
        "bags": "ARRAY<STRUCT<kind STRING(8)>>",
    }
    [job] = api.jobs.values()
    assert "create or replace table" in job["configuration"]["query"]["query"]
