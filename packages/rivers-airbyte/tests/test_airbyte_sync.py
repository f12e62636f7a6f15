import asyncio
import dataclasses
import email.utils
import itertools
import logging
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from airbyte_openapi import violations
from airbyte_stand_in import WORKSPACE

from rivers_airbyte import AirbyteError, AirbyteJob, AirbyteTimeout
from rivers_integration_kit.testing import still_running, wait_until

START, POLL, LIST = r"POST .*public/v1/jobs$", r"GET .*/jobs/\d+", r"GET .*/jobs$"


@pytest.fixture
def clock(monkeypatch):
    """Waits take no time, but move the clock that both the client and the stand-in read."""
    waits, real = [], time.monotonic
    monkeypatch.setattr("rivers_integration_kit.sleep", waits.append)
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(waits))
    return waits


def test_sync_and_async_sync_return_the_job_and_share_one_token(server, airbyte, caplog):
    caplog.set_level(logging.INFO)
    key = server.add_connection()
    assert airbyte.sync(key) == AirbyteJob(job_id=41, status="succeeded", rows_synced=15, bytes_synced=150)
    assert asyncio.run(airbyte.async_sync(key)).job_id == 42
    assert len(server.tokens) == 1
    assert {record.name for record in caplog.records} == {"rivers.integrations.airbyte"}


def test_the_check_against_airbytes_description_covers_every_request_and_can_fail(server, make_airbyte, clock):
    key = server.add_connection()
    airbyte = make_airbyte(poll_interval=10, poll_timeout=120)
    airbyte.workspace_assets(WORKSPACE)
    airbyte.check()
    airbyte.get_connection(key)
    server.next_job = {"seconds": 600}
    with pytest.raises(AirbyteTimeout):
        airbyte.sync(key)
    assert len({each.route for each in server.exchanges if each.status == 200}) == 13
    if path := os.environ.get("AIRBYTE_OPENAPI"):  # the fixture checks the exchanges themselves
        [start] = server.seen(START)
        for wrong in ({"body": {"connectionId": key}}, {"reply": start.reply | {"rows": 1}}, {"query": {"a": "1"}}):
            assert violations(path, dataclasses.replace(start, **wrong))


@pytest.mark.parametrize("status", [503, 429, None])
def test_polling_outlasts_a_minute_of_errors_and_cancels_nothing(server, make_airbyte, clock, status):
    server.fail(POLL, status, times=30)
    assert make_airbyte(poll_interval=10).sync(server.add_connection()).status == "succeeded"
    assert sum(clock) > 60
    assert not server.seen("DELETE")


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(server, airbyte, clock, as_date):
    wait = email.utils.formatdate(time.time() + 90, usegmt=True) if as_date else "70"
    server.fail(POLL, 429, headers={"Retry-After": wait})
    airbyte.sync(server.add_connection())
    refused, answered = server.seen(POLL)
    assert 60 < answered.at - refused.at < 100


@pytest.mark.parametrize(
    ("status", "settings", "why"),
    [(503, {}, "outage_timeout"), (503, {"poll_timeout": 100}, "poll_timeout"), (403, {}, "HTTP 403")],
)
def test_a_job_that_cannot_be_seen_is_left_running(server, make_airbyte, clock, status, settings, why):
    server.next_job = {"seconds": 10**6}
    server.fail(POLL, status, times=10**6)
    with pytest.raises(AirbyteError, match=f"(?s)(?=.*{why}).*not cancelled.*jobId=41"):
        make_airbyte(poll_interval=600, **settings).sync(server.add_connection())
    assert not server.seen("DELETE")


def test_polls_are_quick_at_first_and_slow_down_to_the_interval(server, make_airbyte, clock):
    server.next_job = {"seconds": 300, "waiting": "incomplete"}
    make_airbyte(poll_interval=10).sync(server.add_connection())
    assert next(total for total in itertools.accumulate(clock) if total >= 1) < 2
    assert max(clock) == clock[-1] == 10
    assert len(server.seen(POLL)) < 60
    assert len(server.seen("attempt/get_for_job")) < 25


@pytest.mark.parametrize("seconds", [0, 0.3], ids=["ended", "running"])
@pytest.mark.parametrize("fault", [{"status": None}, {"status": 504}, {"status": 200, "delay": 30}])
def test_a_start_whose_reply_is_lost_makes_one_job(server, make_airbyte, fault, seconds):
    key = server.add_connection()
    server.add_job(key, outcome="failed")
    server.next_job = {"seconds": seconds}
    server.fail(START, handled=True, **fault)
    server.after(START, lambda: server.fail(LIST, times=5))
    assert make_airbyte(request_timeout=1).sync(key).job_id == 42
    assert len(server.seen(START)) == 1


def test_a_start_that_did_not_arrive_is_sent_again_and_an_old_job_is_not_taken_for_it(server, airbyte):
    key = server.add_connection()
    for _ in range(7):
        server.add_job(key)
    server.fail(START, times=2)
    assert airbyte.sync(key).job_id == 48
    server.fail(START, times=100)
    with pytest.raises(AirbyteError, match="HTTP 503"):
        airbyte.sync(key)
    assert len(server.seen(START)) == 3 + 4


@pytest.mark.parametrize("refusals", [1, 100])
def test_a_lost_start_is_an_error_if_the_jobs_before_and_after_it_are_not_known(server, airbyte, refusals):
    key = server.add_connection()
    server.add_job(key)
    server.fail(LIST, 404, times=refusals)
    server.fail(START, None, handled=True)
    with pytest.raises(AirbyteError, match="may have started"):
        airbyte.sync(key)
    assert len(server.seen(START)) == 1
    assert airbyte.sync(key).job_id == 43


def test_a_job_that_appears_after_a_failed_start_is_not_cancelled(server, make_airbyte):
    key = server.add_connection()
    server.fail(START)
    server.after(START, lambda: server.add_job(key, seconds=600))
    with pytest.raises(AirbyteTimeout):
        make_airbyte(poll_timeout=0.1).sync(key)
    assert [job.status for job in server.jobs] == ["running"]


@pytest.mark.parametrize(("waiting", "listed"), [("running", True), ("queued", True), ("queued", False)])
def test_someone_elses_sync_is_joined_and_never_cancelled(server, make_airbyte, waiting, listed):
    key = server.add_connection()
    theirs = server.add_job(key, seconds=600, waiting=waiting)
    if not listed:
        server.fail(LIST, 403, times=100)
    with pytest.raises(AirbyteTimeout):
        make_airbyte(poll_timeout=0.1).sync(key)
    assert theirs.active
    server.after(POLL, theirs.end)
    assert make_airbyte().sync(key).job_id == theirs.id
    assert len(server.jobs) == 1


@pytest.mark.parametrize(("kind", "waiting"), [("reset", "running"), ("clear", "queued"), ("refresh", "running")])
def test_a_running_job_that_is_no_sync_is_waited_out_and_does_not_count(server, airbyte, kind, waiting):
    key = server.add_connection()
    theirs = server.add_job(key, kind=kind, seconds=600, waiting=waiting)
    server.after(POLL, theirs.end)
    assert airbyte.sync(key).job_id == theirs.id + 1


def test_a_state_conflict_is_an_error_at_once(server, airbyte):
    with pytest.raises(AirbyteError, match="state-conflict"):
        airbyte.sync(server.add_connection(status="inactive"))
    assert len(server.seen(START)) == 1


def test_a_409_with_no_running_job_is_tried_again_but_not_for_ever(server, airbyte):
    key = server.add_connection()
    fault = server.fail(START, 409, reply={"title": "try-again-later"})
    assert airbyte.sync(key).job_id == 41
    fault.times = 100
    with pytest.raises(AirbyteError, match="HTTP 409"):
        airbyte.sync(key)


def test_a_401_gets_one_new_token(server, airbyte):
    key = server.add_connection()
    server.fail(POLL, 401)
    assert airbyte.sync(key).status == "succeeded"
    assert len(server.tokens) == 2
    server.fail(POLL, 401, times=100)
    with pytest.raises(AirbyteError, match="HTTP 401"):
        airbyte.sync(key)
    assert len(server.tokens) == 3


def test_a_token_is_renewed_by_its_expires_in(server, airbyte, monkeypatch):
    key, now = server.add_connection(), time.time()
    server.expires_in = 3600
    for later, tokens in ((0, 1), (3000, 1), (3590, 2)):
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        airbyte.get_connection(key)
        assert len(server.tokens) == tokens


def test_a_failed_job_gives_airbytes_reason_and_a_link_without_secrets(server, airbyte):
    key = server.add_connection()
    failure = {
        "failureOrigin": "source",
        "externalMessage": "Something went wrong in the connector.",
        "internalMessage": f"permission denied for table boats, with {server.secret}",
        "streamDescriptor": {"name": "boats"},
    }
    server.next_job = {"outcome": "failed", "failures": [failure], "logs": [[], []]}
    with pytest.raises(AirbyteError) as caught:
        airbyte.sync(key)
    assert str(caught.value).splitlines()[1:] == [
        f"See {server.url}/workspaces/{WORKSPACE}/connections/{key}/timeline?jobId=41&openLogs=true",
        "source, stream boats: Something went wrong in the connector. | permission denied for table boats, with ***",
    ]


@pytest.mark.parametrize("route", [LIST, START])
def test_the_timeout_also_ends_the_waits_before_the_job(server, make_airbyte, clock, route):
    server.fail(route, 429, headers={"Retry-After": "500"}, times=100)
    with pytest.raises(AirbyteError, match="timeout"):
        make_airbyte(timeout=60).sync(server.add_connection())
    assert (sum(clock) <= 60, len(server.seen(route)), server.jobs) == (True, 1, [])


@pytest.mark.parametrize("cancel", [True, False])
@pytest.mark.parametrize(("shorter", "longer"), [("timeout", "poll_timeout"), ("poll_timeout", "timeout")])
def test_a_timeout_cancels_our_job_if_asked(server, make_airbyte, clock, shorter, longer, cancel):
    server.next_job = {"seconds": 600}
    with pytest.raises(AirbyteTimeout, match=rf"did not finish within 60 s \({shorter}\)"):
        limits = {shorter: 60, longer: 300}
        make_airbyte(poll_interval=10, cancel_on_interrupt=cancel, **limits).sync(server.add_connection())
    assert 30 < sum(clock) <= 60
    assert server.jobs[0].status == ("cancelled" if cancel else "running")


def test_cancelling_the_task_cancels_the_job_through_a_bad_network(server, airbyte):
    server.next_job = {"seconds": 600}
    server.fail("DELETE", times=2)

    async def interrupt():
        task = asyncio.create_task(airbyte.async_sync(server.add_connection()))
        await asyncio.to_thread(wait_until, lambda: server.seen(POLL))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(interrupt())
    assert server.jobs[0].status == "cancelled"


def test_an_interrupt_after_our_job_has_ended_spares_the_next_job(server, airbyte, monkeypatch):
    key = server.add_connection()

    def interrupt(seconds):
        server.add_job(key, seconds=600)
        raise KeyboardInterrupt

    monkeypatch.setattr("rivers_integration_kit.sleep", interrupt)
    with pytest.raises(KeyboardInterrupt):
        airbyte.sync(key)
    assert server.jobs[1].active


STEP = """
import signal, sys, rivers as rs, rivers.integrations.airbyte as airbyte
signal.signal(signal.SIGINT, signal.default_int_handler)
step = airbyte.table_assets(sys.argv[1], ["boats"])
rs.CodeRepository(assets=[step], resources={"airbyte": airbyte.AirbyteResource()}).materialize()
"""


@pytest.mark.parametrize(
    ("number", "moment", "cancel"),
    [
        (signal.SIGTERM, POLL, True),
        (signal.SIGTERM, POLL, False),
        (signal.SIGINT, POLL, True),
        (signal.SIGKILL, START, True),
    ],
    ids=["term", "term-but-keep", "ctrl-c", "kill-while-starting"],
)
def test_a_signal_to_the_step_cancels_the_job_unless_told_not_to(server, tmp_path, number, moment, cancel):
    server.next_job = {"seconds": 600}
    if moment == START:
        server.fail(START, handled=True, delay=60)
    settings = server.settings(cancel_on_interrupt=cancel)
    env = os.environ | {f"AIRBYTE_{name.upper()}": str(value) for name, value in settings.items()}
    with subprocess.Popen([sys.executable, "-c", STEP, server.add_connection()], env=env, cwd=tmp_path) as step:
        try:
            wait_until(lambda: server.seen(moment))
            family = psutil.Process(step.pid).children(recursive=True)
            step.send_signal(number)
            step.wait(60)
        finally:
            step.kill()
    wait_until(lambda: not still_running(family))
    assert server.jobs[0].status == ("cancelled" if cancel else "running")


def event(timestamp, message):
    return {"timestamp": timestamp, "message": message, "level": "info", "logSource": "source"}


def test_each_log_line_is_forwarded_once_and_progress_is_shown(server, airbyte, caplog):
    caplog.set_level(logging.INFO)
    logs = [[event(1, "one"), event(3, "same"), event(3, "same")]]
    server.next_job = {"seconds": 600, "logs": logs}

    def go_on():
        logs[0].insert(1, event(2, f"late {server.secret} 100%"))
        logs.append(["plain a", "plain b"])
        server.after("sync_progress", lambda: server.after("sync_progress", finish))

    def finish():
        logs[1] = ["plain b", "plain c"]
        server.jobs[0].end()

    server.after("get_for_job", go_on)
    airbyte.sync(server.add_connection(), log=logging.getLogger("step"))
    lines = [line.partition("] ")[2] for line in caplog.messages if line.startswith("[")]
    assert lines == ["one", "same", "same", "late *** 100%", "plain a", "plain b", "plain c"]
    assert caplog.messages.count("trips: 3 records read, 3 committed") == 1


def test_forward_logs_can_be_switched_off(server, make_airbyte):
    server.next_job = {"seconds": 0.1}
    make_airbyte(forward_logs=False).sync(server.add_connection())
    assert not server.seen("get_for_job")
