"""A small HTTP API on loopback, and manifests that make Airbyte's low-code connector read it."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@contextlib.contextmanager
def api(answer):
    """`answer(path, fields)` returns a status and a JSON value. The fields are the query's and the form's."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            url, form = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = answer(url.path, dict(parse_qsl(f"{url.query}&{form.decode()}")))
            with contextlib.suppress(ConnectionError):  # the connector may have been killed
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

        do_GET = do_POST = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def retriever(url, path, **requester):
    return {
        "type": "SimpleRetriever",
        "requester": {"type": "HttpRequester", "url_base": url, "path": path, **requester},
        "record_selector": {"type": "RecordSelector", "extractor": {"type": "DpathExtractor", "field_path": []}},
    }


def stream(name, retriever, key="id", **more):
    types = {"id": "integer", "day": "string", "word": "string"}
    schema = {"type": "object", "properties": {field: {"type": ["null", kind]} for field, kind in types.items()}}
    loader = {"type": "InlineSchemaLoader", "schema": schema}
    described = {"type": "DeclarativeStream", "name": name, "primary_key": key}
    return described | {"schema_loader": loader, "retriever": retriever} | more


def daily(first, last):
    """A cursor on `day`, with one slice and one request for each day."""
    return {
        "type": "DatetimeBasedCursor",
        "cursor_field": "day",
        "datetime_format": "%Y-%m-%d",
        "start_datetime": first,
        "end_datetime": last,
        "step": "P1D",
        "cursor_granularity": "P1D",
        "start_time_option": {"type": "RequestOption", "inject_into": "request_parameter", "field_name": "day"},
    }


def config(*streams, **settings):
    manifest = {
        "type": "DeclarativeSource",
        "version": "6.0.0",
        "streams": list(streams),
        "check": {"type": "CheckStream", "stream_names": [streams[0]["name"]]},
        "spec": {"type": "Spec", "connection_specification": {"type": "object", "properties": {}}},
        "concurrency_level": {"type": "ConcurrencyLevel", "default_concurrency": 4},
    }
    return {"__injected_declarative_manifest": manifest, **settings}
