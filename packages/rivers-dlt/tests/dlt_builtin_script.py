"""dlt's own sources in a script, so that rivers pickles their steps for the workers."""

import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import dlt
import rivers as rs
from dlt.sources.filesystem import filesystem, read_jsonl
from dlt.sources.rest_api import rest_api_source
from dlt.sources.sql_database import sql_database
from rivers.integrations.dlt import DltSourceAssets

from rivers_integration_kit.testing import materialize

server = ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
client = {"base_url": f"http://127.0.0.1:{server.server_port}", "paginator": "single_page"}
pipeline = dlt.pipeline("farm", pipelines_dir="here", destination="duckdb", dataset_name="raw")


def step(name, source):
    loader = DltSourceAssets(source, pipeline=pipeline)

    @loader.assets(name=name)
    def body(context):
        yield from loader.load(context, pipeline)

    return body


steps = [
    step("sql", lambda: sql_database("sqlite:///in.sqlite")),
    step(
        "rest", lambda: rest_api_source({"client": client, "resources": [{"name": "kinds", "endpoint": "kinds.json"}]})
    ),
    step("files", lambda: (filesystem(os.getcwd(), file_glob="*.jsonl") | read_jsonl()).with_name("weights")),
]
outcome = materialize(steps, executor=rs.Executor.parallel(2))
assert outcome.success, outcome.failed
