"""A loopback stand-in for Airbyte's public and configuration APIs, with faults on demand.

It imports nothing of ours, so that the bundled integration can run against it too.
"""

import base64
import contextlib
import json
import re
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

WORKSPACE = "11111111-1111-4111-8111-111111111111"
MOTHERDUCK = "042ee9b5-eb98-4e99-a4e5-3f0d573bee66"
CLIENT_ID, CLIENT_SECRET = "ferry-app", "t0p/S3cret@key"
COLUMNS = {"id": {"type": "integer"}, "seen": {"type": ["null", "string"], "format": "date-time"}}
ROWS = 7


@dataclass
class Exchange:
    method: str
    path: str
    query: dict
    body: object
    headers: dict
    at: float
    status: int = 0
    reply: object = None

    @property
    def route(self):
        return f"{self.method} {self.path}"


@dataclass
class Fault:
    """Answers the requests that match `route`. With `handled`, Airbyte does the work and only the reply is wrong."""

    route: str
    status: int | None = 503  # None closes the connection
    times: float = 1
    headers: dict = field(default_factory=dict)
    reply: object = None
    handled: bool = False
    delay: float = 0


@dataclass
class Job:
    id: int
    connection: dict
    kind: str = "sync"
    seconds: float = 0
    outcome: str = "succeeded"
    waiting: str = "running"
    earlier_rows: int = 0  # of each stream, committed by each attempt but the last
    rows: int | None = None  # of each stream, in place of the usual counts
    cleared: list | None = None
    failures: list = field(default_factory=list)
    logs: list = field(default_factory=lambda: [[]])  # for each attempt, events or plain lines
    started: float = field(default_factory=lambda: time.monotonic())  # tests replace the clock

    def __post_init__(self):
        self.streams = list(self.connection["configurations"]["streams"])

    @property
    def active(self):
        return time.monotonic() < self.started + self.seconds

    @property
    def status(self):
        return self.waiting if self.active else self.outcome

    def end(self, outcome="succeeded"):
        self.outcome, self.seconds = outcome, 0


def problem(status, title, message):
    return status, {"status": status, "type": f"errors#{title}", "title": title, "data": {"message": message}}


class StandIn:
    def __init__(self):
        self.connections, self.destinations, self.jobs = {}, {}, []
        self.exchanges, self.faults, self.tokens = [], [], []
        self.next_job = {}  # fields of the jobs that a request starts
        self.secret, self.basic, self.expires_in = CLIENT_SECRET, None, 900
        self.hooks, self.latency, self.rejected = [], 0, 0
        self.lock = threading.RLock()
        self.warehouse = self.add_destination("postgres", database="harbour", schema="landing", password="**********")

    @contextlib.contextmanager
    def serving(self, tls=None):
        handler = type("Handler", (_Handler,), {"airbyte": self})
        with _Server(("127.0.0.1", 0), handler) as server:
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            self.port = server.server_port
            self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()

    def settings(self, **more):
        urls = {"api_url": f"{self.url}/api/public/v1", "configuration_api_url": f"{self.url}/api/v1"}
        return urls | {"client_id": CLIENT_ID, "client_secret": self.secret} | more

    def add_destination(self, kind, **configuration):
        key = str(uuid.uuid4())
        self.destinations[key] = {
            "destinationId": key,
            "name": kind,
            "destinationType": "" if kind == "motherduck" else kind,
            "definitionId": MOTHERDUCK if kind == "motherduck" else key,
            "workspaceId": WORKSPACE,
            "configuration": configuration,
            "createdAt": 1,
        }
        return key

    def add_connection(self, name="Ferries", streams=("boats", "trips"), mode="incremental_append", **fields):
        """A stream is its name, or `namespace.name`."""
        key = str(uuid.uuid4())
        described = [
            {"name": stream, "syncMode": mode} | ({"namespace": namespace} if namespace else {})
            for namespace, _, stream in (text.rpartition(".") for text in streams)
        ]
        self.connections[key] = {
            "connectionId": key,
            "name": name,
            "sourceId": key,
            "destinationId": self.warehouse,
            "workspaceId": WORKSPACE,
            "status": "active",
            "schedule": {"scheduleType": "manual"},
            "namespaceDefinition": "destination",
            "configurations": {"streams": described},
            "createdAt": 1,
            "tags": [],
        } | fields
        return key

    def add_job(self, connection_id, **fields):
        with self.lock:
            self.jobs.append(Job(len(self.jobs) + 41, self.connections[connection_id], **fields))
            return self.jobs[-1]

    def fail(self, route, status=503, **fields):
        self.faults.append(Fault(route, status, **fields))
        return self.faults[-1]

    def after(self, route, action):
        """Do something once, as soon as a request that matches has been answered."""
        self.hooks.append((route, action))

    def seen(self, route):
        return [exchange for exchange in self.exchanges if re.search(route, exchange.route)]

    def answer(self, request):
        if request.route == "POST /api/public/v1/applications/token":
            if (request.body["client_id"], request.body["client_secret"]) != (CLIENT_ID, self.secret):
                return problem(401, "unauthorized", f"Invalid client id or secret: {request.body['client_secret']}")
            self.tokens.append(f"token-{uuid.uuid4().hex}")
            return 200, {"access_token": self.tokens[-1], "token_type": "Bearer", "expires_in": self.expires_in}
        accepted = [f"Bearer {token}" for token in self.tokens]
        if self.basic:
            accepted = [f"Basic {base64.b64encode(self.basic.encode()).decode()}"]
        if self.secret and request.headers.get("authorization") not in accepted:
            return problem(401, "unauthorized", "Unauthorized")
        try:
            return self.route(request, request.body)
        except (KeyError, IndexError):
            return problem(404, "resource-not-found", "Could not find the resource")

    def route(self, request, body):
        match request.method, request.path.removeprefix("/api/").replace("public/v1", "public").split("/"):
            case "GET", ["public", "connections" | "destinations" as kind]:
                return self.page(getattr(self, kind).values(), request.query)
            case "GET", ["public", "connections" | "destinations" as kind, key]:
                return 200, getattr(self, kind)[key]
            case "GET", ["public", "jobs"]:
                jobs = [_public(job) for job in self.jobs_of(request.query["connectionId"])]
                return self.page(jobs[:: -1 if request.query.get("orderBy") == "createdAt|DESC" else 1], request.query)
            case "POST", ["public", "jobs"]:
                key = body["connectionId"]
                if self.connections[key]["status"] != "active":
                    return problem(409, "state-conflict", "Could not fulfill request")
                if queued := [job for job in self.jobs_of(key) if job.status == "queued"]:
                    return 200, _public(queued[0])
                if any(job.active for job in self.jobs_of(key)):
                    return problem(409, "try-again-later", f"A sync is already running for: {key}")
                return 200, _public(self.add_job(key, **self.next_job)) | {"status": "pending"}
            case "GET", ["public", "jobs", key]:
                return 200, _public(self.job(key))
            case "DELETE", ["public", "jobs", key]:
                # Like Airbyte, this cancels whatever the job's connection is running.
                for job in self.jobs_of(self.job(key).connection["connectionId"]):
                    if job.active:
                        job.end("cancelled")
                        return 200, _public(self.job(key))
                return problem(409, "state-conflict", "Job is not currently running")
            case "POST", ["v1", "connections", "get"]:
                return 200, self.with_catalog(self.connections[body["connectionId"]])
            case "POST", ["v1", "connections", "clear", "stream"]:
                for job in self.jobs_of(body["connectionId"]):
                    if job.active:
                        job.end("cancelled")
                cleared = [{key[6:].lower(): value for key, value in each.items()} for each in body["streams"]]
                job = self.add_job(body["connectionId"], kind="clear", cleared=cleared, **self.next_job)
                return 200, _details(job, 0) | {"attempts": []}
            case "POST", ["v1", "connections", "sync_progress"]:
                job = self.jobs_of(body["connectionId"])[-1]
                streams = [_counts(stream, 3) | {"configType": "sync"} for stream in job.streams if job.active]
                return 200, {**body, "jobId": job.id, "configType": "sync", "streams": streams}
            case "POST", ["v1", "jobs", "get_without_logs"]:
                return 200, _details(self.job(body["id"]), self.rejected)
            case "POST", ["v1", "attempt", "get_for_job"]:
                job, number = self.job(body["jobId"]), body["attemptNumber"]
                lines = list(job.logs[number])
                plain = lines and isinstance(lines[0], str)
                logs = {"logType": "formatted" if plain else "structured"}
                return 200, {**_attempt(job, number), **logs, "logs": {"logLines" if plain else "events": lines}}
        raise KeyError

    def job(self, key):
        return {job.id: job for job in self.jobs}[int(key)]

    def jobs_of(self, connection_id):
        return [job for job in self.jobs if job.connection["connectionId"] == connection_id]

    def page(self, items, query):
        limit, offset = int(query.get("limit", 20)), int(query.get("offset", 0))
        if limit > 100:
            return problem(400, "bad-request", "limit must be at most 100")
        wanted = query.get("workspaceIds")
        data = [item for item in items if not wanted or item["workspaceId"] == wanted][offset : offset + limit]
        # A self-hosted Airbyte often does not know its own address. This one is a closed loopback port.
        return 200, {"data": data, "next": f"http://127.0.0.1:1/?offset={offset + limit}" if len(data) == limit else ""}

    def with_catalog(self, connection):
        streams = [
            {
                "stream": _descriptor(stream) | {"jsonSchema": {"properties": COLUMNS}},
                "config": {"syncMode": "incremental", "destinationSyncMode": "append", "selected": True}
                | ({"fieldSelectionEnabled": True, "selectedFields": fields} if fields else {}),
            }
            for stream in connection["configurations"]["streams"]
            for fields in [stream.get("selectedFields")]
        ]
        shared = {key: connection[key] for key in ("connectionId", "name", "sourceId", "destinationId", "status")}
        return shared | {"breakingChange": False, "syncCatalog": {"streams": streams}}


def _descriptor(stream):
    return {key: stream[key] for key in ("name", "namespace") if key in stream}


def _counts(stream, rows, rejected=0):
    names = {f"stream{key.title()}": value for key, value in _descriptor(stream).items()}
    sizes = {"bytesEmitted": rows * 10, "bytesCommitted": rows * 10}
    return names | sizes | {"recordsEmitted": rows, "recordsCommitted": rows, "recordsRejected": rejected}


def _rows(job):
    return [ROWS + position if job.rows is None else job.rows for position in range(len(job.streams))]


def _public(job):
    return {
        "jobId": job.id,
        "status": job.status,
        "jobType": job.kind,
        "startTime": "2026-03-01T08:00:00Z",
        "connectionId": job.connection["connectionId"],
        "rowsSynced": sum(_rows(job)),
        "bytesSynced": sum(_rows(job)) * 10,
    }


def _attempt(job, number):
    last = number == len(job.logs) - 1
    status = "running" if last and job.active else "succeeded" if last and job.outcome == "succeeded" else "failed"
    failures = [{"timestamp": 1, **failure} for failure in job.failures]
    summary = {"failureSummary": {"failures": failures}} if status == "failed" else {}
    stats = [
        {f"stream{key.title()}": value for key, value in _descriptor(stream).items()}
        | {"stats": {"recordsCommitted": rows if last else job.earlier_rows}}
        for stream, rows in zip(job.streams, _rows(job), strict=True)
    ]
    return {
        "attempt": {"id": number, "status": status, "createdAt": 1, "updatedAt": 2, "streamStats": stats, **summary}
    }


def _details(job, rejected):
    return {
        "job": {
            "id": job.id,
            "configType": job.kind,
            "configId": job.connection["connectionId"],
            "createdAt": 100,
            "updatedAt": 104,
            "status": job.status,
            **({"resetConfig": {"streamsToReset": job.cleared}} if job.cleared else {}),
            "enabledStreams": [_descriptor(stream) for stream in job.streams],
            "streamAggregatedStats": [_counts(*pair, rejected) for pair in zip(job.streams, _rows(job), strict=True)],
        },
        "attempts": [_attempt(job, number) for number in range(len(job.logs))],
    }


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        airbyte, url = self.airbyte, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Exchange(self.command, url.path, dict(parse_qsl(url.query)), body, headers, time.monotonic())
        with airbyte.lock:
            airbyte.exchanges.append(request)
            fault = next((f for f in airbyte.faults if f.times > 0 and re.search(f.route, request.route)), None)
            if not fault or fault.handled:
                status, reply = request.status, request.reply = airbyte.answer(request)
            if fault:
                fault.times -= 1
                status, reply = fault.status, fault.reply or {"message": "Something went wrong"}
            for hook in [hook for hook in airbyte.hooks if re.search(hook[0], request.route)]:
                airbyte.hooks.remove(hook)
                hook[1]()
        time.sleep(airbyte.latency + (fault.delay if fault else 0))
        if status is None:
            self.close_connection = True
            return
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(fault.headers if fault else {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = serve

    def log_message(self, *arguments):
        pass
