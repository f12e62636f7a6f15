"""Pending packages, retries, the gate, stops and secrets."""

import asyncio
import contextlib
import itertools
import logging
import os
import re
import shutil
import signal
import threading
import time

import dlt
import pytest
import requests
import rivers as rs
from dlt.common.runtime import signals
from dlt.sources.helpers.rest_client import RESTClient
from dlt.sources.helpers.rest_client.auth import APIKeyAuth
from dlt.sources.rest_api import rest_api_resources
from dlt_site import DAILY, Site, plain, rows

from rivers_dlt import DltSourceAssets
from rivers_integration_kit.testing import free_port, materialize, wait_until


class Queue:
    """A source that gives each row once, and can take the real database down when it has been read."""

    def __init__(self, postgres, folder):
        self.waiting, self.outages, self.postgres = [], 0, postgres
        self.site = Site(folder, destination=dlt.destinations.postgres(postgres.url))

        @dlt.resource
        def parcels():
            dlt.current.interval()
            dlt.current.resource_state()["taken"] = list(self.waiting)
            yield rows(*self.waiting)
            self.waiting = []
            if self.outages:
                self.outages -= 1
                self.switch(False)

        self.source = parcels

    def switch(self, up):
        type(self.postgres)(self.postgres.port).sql(f"ALTER DATABASE {self.postgres.database} ALLOW_CONNECTIONS {up}")

    def ids(self):
        return [int(number) for (number,) in self.postgres.sql("SELECT id FROM raw.parcels ORDER BY id")]


@pytest.fixture
def queue(postgres, tmp_path):
    return Queue(postgres, tmp_path)


def test_a_package_that_met_a_dead_destination_is_loaded_once_before_the_next(queue):
    for first in (1, 3):  # before the dataset exists, and after
        queue.waiting, queue.outages = [first], 1
        outcome = queue.site.run(queue.source)
        assert outcome.materialized == {}
        assert "The rows wait" in outcome.failed["parcels"]
        queue.waiting = [first + 1]
        assert queue.site.run(queue.source).materialized == {}
        queue.switch(True)
        assert queue.site.load(queue.source)["parcels"]["dlt/rows_loaded"] == 2
    assert queue.ids() == [1, 2, 3, 4]


def test_a_retry_finishes_its_own_package_and_does_not_read_the_source_again(queue):
    loader = DltSourceAssets(queue.source)
    queue.waiting, queue.outages = [1, 2], 1

    @loader.assets(retry=rs.RetryPolicy(max_retries=1))
    def step(context):
        try:
            yield from loader.load(context, queue.site.pipeline())
        finally:
            queue.waiting = [1, 2]
            queue.switch(True)

    outcome = materialize([step])
    assert plain(outcome.materialized["parcels"])["dlt/rows_loaded"] == 2
    assert queue.ids() == [1, 2]


def test_a_partition_whose_package_was_pending_is_not_appended_twice(queue):
    queue.waiting, queue.outages = [1], 1
    assert queue.site.run(queue.source, partition="2025-03-01", partitions=DAILY).failed
    queue.switch(True)
    queue.waiting = [1]
    queue.site.load(queue.source, partition="2025-03-01")
    assert queue.ids() == [1]


@pytest.mark.parametrize(("there", "deleted", "expected"), [(1, "", [1]), (2, "cursors.json", [1, 2])])
def test_waiting_rows_are_not_loaded_unasked_once_another_machine_has_moved_on(queue, there, deleted, expected):
    queue.waiting, queue.outages = [1], 1
    assert queue.site.run(queue.source).failed
    queue.switch(True)
    queue.waiting = [there]
    queue.site.on("there").load(queue.source)
    failure = queue.site.run(queue.source).failed["parcels"]
    [folder] = queue.site.folder.glob("here/farm/waiting/*")
    assert "another machine has moved" in failure
    assert str(folder / deleted) in failure
    (folder / deleted).unlink() if deleted else shutil.rmtree(folder)
    queue.site.load(queue.source)
    assert queue.ids() == expected


def test_waiting_rows_never_go_to_another_dataset_and_outlast_a_run_into_it(queue):
    queue.waiting = [0]
    queue.site.load(queue.source)
    queue.waiting, queue.outages = [1], 1
    assert queue.site.run(queue.source).failed
    queue.switch(True)
    queue.waiting = [7]
    queue.site.load(queue.source, dataset_name="other")
    assert queue.postgres.sql("SELECT id FROM other.parcels") == [("7",)]
    [folder] = queue.site.folder.glob("here/farm/waiting/*")
    assert list(folder.glob("parcels.*"))


def test_a_package_that_plain_dlt_extracted_is_loaded_first(site):
    site.pipeline().extract(dlt.resource(rows(1), name="parcels"))
    assert site.load(dlt.resource(rows(2, 3), name="parcels"))["parcels"]["dlt/rows_loaded"] == 2
    assert site.column("parcels") == [1, 2, 3]


def narrow(site):
    """A source with a nested table that the database will refuse."""
    site.load(dlt.resource(rows(0, sizes=[1]), name="boxes"))
    site.sql("ALTER TABLE raw.boxes__sizes ALTER value TYPE TINYINT")
    return [dlt.resource(rows(7), name="aside"), dlt.resource(rows(1, sizes=[1000]), name="boxes")]


def test_a_refused_table_is_left_as_it_was_and_its_rows_arrive_once_it_takes_them(site):
    outcome = site.run(narrow(site))
    assert set(outcome.materialized) == {"aside"}
    assert "Loading boxes__sizes failed" in outcome.failed["boxes"]
    assert not re.search(r"Traceback|pipeline\.load", outcome.failed["boxes"])
    assert (site.column("aside"), site.column("boxes")) == ([7], [0])
    site.sql("ALTER TABLE raw.boxes__sizes ALTER value TYPE BIGINT")
    assert site.load(dlt.resource(rows(2), name="boxes"))["boxes"]["table/rows_written"] == 2
    assert (site.column("boxes"), site.column("boxes__sizes", "value")) == ([0, 1, 2], [1, 1000])


def test_a_table_that_was_emptied_for_refused_rows_closes_the_gate_and_is_read_anew(site):
    lead, _ = narrow(site)
    outcome = site.run([lead, dlt.resource(rows(1, sizes=[1000]), name="boxes", write_disposition="replace")])
    assert "bad data in boxes" in outcome.failed["boxes"]
    assert (outcome.materialized, site.column("aside")) == ({}, [7])
    site.load(dlt.resource(rows(1, sizes=[2]), name="boxes", write_disposition="replace"))
    assert (site.column("boxes"), site.column("boxes__sizes", "value")) == ([1], [2])


@pytest.mark.parametrize("raises", ["true", "false"])
def test_a_package_that_dlt_is_told_to_abort_is_no_success_and_doubles_nothing(site, monkeypatch, raises):
    source = narrow(site)
    monkeypatch.setenv("LOAD__AUTO_ABORT_ON_TERMINAL_ERROR", "true")
    monkeypatch.setenv("LOAD__RAISE_ON_FAILED_JOBS", raises)
    assert set(site.run(source).failed) == {"boxes"}
    assert (site.column("aside"), site.column("boxes")) == ([7], [0])


def test_a_failed_job_that_dlt_is_told_to_ignore_is_no_success_and_closes_the_gate(site, monkeypatch):
    source = narrow(site)
    monkeypatch.setenv("LOAD__RAISE_ON_FAILED_JOBS", "false")
    monkeypatch.setenv("LOAD__RAISE_ON_MAX_RETRIES", "1")
    outcome = site.run(source, options={"retry": rs.RetryPolicy(max_retries=1)})
    assert outcome.materialized == {}
    assert "bad data in boxes" in outcome.failed["boxes"]
    assert site.column("boxes") == [0, 1]


def test_retry_on_sees_the_exception_of_the_resource(site):
    errors = [ConnectionResetError("first"), KeyError("second"), ConnectionResetError("third")]

    @dlt.resource
    def flaky():
        raise errors.pop(0)
        yield

    policy = rs.RetryPolicy(max_retries=5, retry_on=[ConnectionError])
    assert "second" in site.run(flaky, options={"retry": policy}).failed["flaky"]


def test_ctrl_c_is_not_retried_and_loads_nothing(site):
    calls = []

    @dlt.resource
    def interrupted():
        calls.append(1)
        yield rows(1)
        raise KeyboardInterrupt

    try:
        outcome = site.run(
            [interrupted, dlt.resource(rows(1), name="other")], options={"retry": rs.RetryPolicy(max_retries=2)}
        )
        assert outcome.materialized == {}
    except KeyboardInterrupt:
        pass
    assert (calls, site.column("interrupted"), site.column("other")) == ([1], [], [])


def test_a_signal_during_the_load_records_nothing_and_the_next_run_finishes_it(tmp_path):
    received = []

    def write(items, table):
        if not received:
            os.kill(os.getpid(), signal.SIGINT)
            wait_until(signals.was_signal_received)
        received.append(table["name"])

    site = Site(tmp_path, destination=dlt.destination(write, name="sink", max_parallel_load_jobs=1))
    source = [dlt.resource(rows(1), name=name) for name in ("first", "second")]
    with contextlib.suppress(KeyboardInterrupt):
        assert site.run(source).materialized == {}
    assert len(received) == 1
    site.load(dlt.resource(rows(1), name="third"))
    assert sorted(received) == ["first", "second", "third"]


def test_an_async_body_loads_and_cancelling_it_stops_the_extraction(site):
    reading = []

    @dlt.resource
    def endless():
        for number in itertools.count():
            reading.append(number)
            time.sleep(0.01)
            yield {"id": number}

    loader = DltSourceAssets(dlt.resource(rows(1), name="endless"))

    @loader.assets()
    async def step(context):
        async def drain():
            return [result async for result in loader.load(context, site.pipeline(), endless)]

        task = asyncio.create_task(drain())
        while not reading and not task.done():
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        async for result in loader.load(context, site.pipeline()):
            yield result

    assert set(materialize([step]).materialized) == {"endless"}
    assert site.column("endless") == [1]


def test_the_log_follows_the_stages_and_the_users_own_progress_still_runs(site, monkeypatch, caplog):
    monkeypatch.setattr("rivers_dlt.run.progress.LOG_EVERY", 0)
    own = dlt.progress.log(logger=logging.getLogger("own"), dump_system_stats=False)
    loader, pipeline = DltSourceAssets(dlt.resource(rows(1, 2), name="eggs")), site.pipeline(progress=own)
    lines = []

    @loader.assets()
    def step(context):
        context.log.addFilter(listen := lambda record: lines.append(record.getMessage()) or True)
        yield from loader.load(context, pipeline)
        context.log.removeFilter(listen)

    with caplog.at_level(logging.INFO, "own"):
        assert materialize([step]).success
    done = [(line.split(":")[0], line.split(", ")[-1]) for line in lines if "done in" in line]
    assert done == [("extract", "2 rows"), ("normalize", "2 rows"), ("load", "2 jobs")]
    assert any(line.endswith("so far") for line in lines)
    assert "Normalize" in caplog.text
    assert pipeline.collector is own
    assert pipeline.last_trace.last_normalize_info.row_counts["eggs"] == 2


def test_secrets_are_hidden_however_the_code_got_them(site, monkeypatch):
    for name in ("EARLY", "INJECTED", "TYPED", "IN_THREAD"):
        monkeypatch.setenv(name, f"hush/{name.lower()}@1")
    monkeypatch.setenv("REGION", "uplands")
    contexts = []

    @dlt.source
    def vault(early=dlt.secrets.value):
        @dlt.resource(parallelized=True)
        def leaky(injected: str = dlt.secrets.value, region: str = dlt.config.value):
            text = f"{early} {injected} {dlt.secrets.get('typed', str)} {dlt.secrets['in_thread']} {region}"
            contexts[0].log.warning(f"logged {text}")
            raise RuntimeError(f"denied {text}")
            yield

        return leaky

    loader = DltSourceAssets(vault())
    site.pipeline().extract(rows(1), table_name="other")  # after which dlt has forgotten what it resolved

    @loader.assets()
    def step(context):
        contexts.append(context)
        yield from loader.load(context, site.pipeline())

    outcome = materialize([step])
    assert "denied *** *** *** *** uplands" in outcome.failed["vault_leaky"]
    assert not re.search("hush/[a-z]", outcome.everything)


def test_a_destination_that_is_down_is_named_without_its_password(tmp_path):
    port, password = free_port(), "pw-" + "of-the-farm"
    destination = dlt.destinations.postgres(f"postgresql://farmer:{password}@127.0.0.1:{port}/farm")

    @dlt.resource
    def untouched():
        pytest.fail("the source must not be read")
        yield

    outcome = Site(tmp_path, destination=destination).run(untouched)
    assert str(port) in outcome.failed["untouched"]
    assert password not in outcome.everything


@pytest.mark.parametrize("way", ["generator", "map", "thread"])
def test_a_resource_that_fails_inside_another_one_fails_the_outer_one(tmp_path, way):
    @dlt.resource
    def sheds(field="all"):
        yield rows(1)
        if field == "bog":
            raise ConnectionError("flooded")

    @dlt.resource
    def spent():  # the reader goes on to the next resource from inside its handling of this one's end
        yield from ()

    @dlt.resource(write_disposition="replace", parallelized=way == "thread")
    def fields():
        for field in ("hill", "bog"):
            yield {"id": len(field), "name": field, "sheds": 0 if way == "map" else len(list(sheds(field)))}

    if way == "map":
        fields.add_map(lambda row: row | {"sheds": len(list(sheds(row["name"])))})
    site = Site(tmp_path)
    outcome = site.run([sheds, spent, fields])
    assert set(outcome.materialized) == {"sheds", "spent"}
    assert "flooded" in outcome.failed["fields"]
    assert (site.column("sheds"), site.column("fields")) == ([1], [])


def test_parallelized_resources_that_can_be_read_again_wait_for_their_sources_together(site):
    meeting = threading.Barrier(2, timeout=120)

    def resource(name):
        def read(after=dlt.sources.incremental("id")):  # noqa: B008
            meeting.wait()
            yield rows(1)

        return dlt.resource(read, name=name, parallelized=True)

    site.load([resource("east"), dlt.resource(rows(2), name="plain"), resource("west")])
    assert [site.column(table) for table in ("east", "plain", "west")] == [[1], [2], [1]]


def test_one_of_those_that_fails_costs_the_others_no_row(site):
    def resource(name):
        async def read(after=dlt.sources.incremental("id")):  # noqa: B008
            yield rows(1)
            if name == "broken":
                raise OSError("the hose burst")

        return dlt.resource(read, name=name)

    outcome = site.run([resource(name) for name in ("east", "broken", "west")], options={"gate": "never"})
    assert set(outcome.failed) == {"broken"}
    assert [site.column(table) for table in ("east", "broken", "west")] == [[1], [], [1]]


def test_a_timeout_stops_an_endless_resource_and_loads_nothing(site):
    @dlt.resource
    def endless():
        yield from ({"id": number} for number in itertools.count())

    started = time.monotonic()
    outcome = site.run(DltSourceAssets([dlt.resource(rows(1), name="brief"), endless], timeout=1))
    assert time.monotonic() - started > 1
    assert "timeout of 1 s" in outcome.failed["endless"]
    assert (outcome.materialized, site.column("brief"), site.column("endless")) == ({}, [], [])
    with pytest.raises(ValueError, match="timeout must be a number of seconds"):
        DltSourceAssets(endless, timeout=0)


def test_check_names_a_destination_that_is_down_without_its_password(tmp_path, postgres):
    loader, password = DltSourceAssets(dlt.resource(rows(1), name="eggs")), "pw-" + "of-the-farm"
    down = dlt.destinations.postgres(f"postgresql://farmer:{password}@127.0.0.1:{free_port()}/farm")
    source, destination = loader.check(Site(tmp_path, destination=down).pipeline())
    assert (source.ok, destination.ok, "refused" in destination.detail) == (True, False, True)
    assert password not in repr(destination)
    up = Site(tmp_path, destination=dlt.destinations.postgres(postgres.url))
    assert [finding.ok for finding in loader.check(up.pipeline())] == [True, True]
    assert postgres.sql("SELECT 1 FROM information_schema.schemata WHERE schema_name = 'raw'") == []


@pytest.mark.parametrize("way", ["rest_api", "a client", "an argument"])
def test_a_key_that_was_given_in_code_is_hidden(site, way):
    key, url = "key-" + "of-the-barn", f"http://127.0.0.1:{free_port()}"
    auth, session = APIKeyAuth(name="k", api_key=key, location="query"), requests.Session()  # which tries only once
    session.trust_env = False
    client = RESTClient(url, auth=auth, session=session)

    @dlt.resource
    def barns():
        yield from client.paginate("barns")

    @dlt.resource(name="barns")
    def with_argument(given):
        yield from RESTClient(url, auth=given, session=session).paginate("barns")

    settings = {"type": "api_key", "name": "k", "api_key": key, "location": "query"}
    config = {"client": {"base_url": url, "auth": settings, "session": session}, "resources": ["barns"]}
    source = {"rest_api": rest_api_resources(config), "a client": barns, "an argument": with_argument(auth)}[way]
    outcome = site.run(source)
    assert "k=***" in next(iter(outcome.failed.values()))
    assert key not in outcome.everything
