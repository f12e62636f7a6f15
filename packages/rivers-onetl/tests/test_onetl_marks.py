import dataclasses
import json
import logging
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import pytest
from etl_entities.hwm import ColumnDateTimeHWM, ColumnIntHWM, FileListHWM
from onetl_site import resource

from rivers_integration_kit.testing import s3_server, wait_until
from rivers_onetl import OnetlError, OnetlResource
from rivers_onetl.state.leases import this_machine
from rivers_onetl.state.marks import MarkStore, Owner
from rivers_onetl.state.series import Series

LOG = logging.getLogger("test")
OWNER = Owner("copy", "somewhere")


def number(value, name="sales"):
    return ColumnIntHWM(name=name, source="public.sales", expression="id", value=value)


@pytest.fixture
def store(tmp_path):
    return MarkStore(str(tmp_path / "marks"), {}, lease=0.6)


def test_marks_that_the_first_release_stored_open_and_go_on(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "marks")
    onetl = resource(tmp_path, hwm_store_url=(tmp_path / "marks").as_uri())
    assert {name: onetl.read_mark(name).value for name in onetl.mark_names()} == {
        "days": date(2030, 5, 7),
        "drop": {PurePosixPath("/outbox/a.csv"), PurePosixPath("/outbox/b ü.csv")},
        "events": {0: 17, 1: 4},
        "newest": datetime(2030, 5, 7, 8, 9, 10, tzinfo=UTC),
        "sales": 1200,
        "sold@2030-05-07": datetime(2030, 5, 7, 8, 9, 10, 123456),
    }
    assert onetl.read_mark("gone") is None
    with onetl._store().open("sales", LOG) as mark:
        assert mark.saved.owner == Owner("sales_copy", "db.example.com:5432/shop/public.copy")
        mark.check(number(None), Owner("sales_copy", mark.saved.owner.target, source="postgres://127.0.0.1:5432/shop"))
        with pytest.raises(OnetlError, match="so elsewhere would lack that"):
            mark.check(number(None), Owner("sales_copy", "elsewhere"))
        mark.advance(number(1300), OWNER)
    assert onetl.read_mark("sales").value == 1300


def test_any_name_is_a_mark_of_its_own_inside_the_store(onetl, tmp_path):
    names = ["a/b", "a_b", "A_B", "../../up", "ü %41 #?", "x" * 500, ""]
    for value, name in enumerate(names):
        onetl.set_mark(number(value, name))
    assert [onetl.read_mark(name).value for name in names] == list(range(len(names)))
    assert (onetl.mark_names(), os.listdir(tmp_path)) == (sorted(names), ["marks"])


def test_a_reset_forgets_one_mark_and_ten_revisions_are_kept(onetl, tmp_path):
    for value in range(15):
        onetl.set_mark(number(value))
    onetl.set_mark(number(1), partition="north")
    onetl.reset_mark("sales")
    assert (onetl.read_mark("sales"), onetl.mark_names()) == (None, ["sales@north"])
    assert len(list(tmp_path.glob("marks/marks/sales-*/*"))) == 10
    with pytest.raises(ValueError, match="There is no mark 'sales@south'"):
        onetl.reset_mark("sales", partition="south")


def test_the_mark_of_a_partition_can_be_read_rewound_and_set(onetl):
    onetl.set_mark(number(9), partition="north")
    onetl.set_mark(onetl.read_mark("sales", partition="north").set_value(3), partition="north")
    assert (onetl.mark_names(), onetl.read_mark("sales@north").value) == (["sales@north"], 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "not a readable mark"), ('{"format": 1}', "not a readable mark"), ('{"format": 2}', "Upgrade rivers-onetl")],
)
def test_a_damaged_or_newer_mark_is_named_and_never_taken_for_none(onetl, tmp_path, content, message):
    onetl.set_mark(number(5))
    [file] = tmp_path.glob("marks/marks/*/*")
    file.write_text(content)
    with pytest.raises(OnetlError, match=message) as failure:
        onetl.read_mark("sales")
    assert str(file) in str(failure.value)
    onetl.set_mark(number(7))
    assert onetl.read_mark("sales").value == 7


def test_runs_on_one_machine_take_turns(store, caplog):
    caplog.set_level(logging.INFO)

    def add_one(_):
        with store.open("sales", LOG) as mark:
            before = mark.saved.hwm.value if mark.saved.hwm else 0
            wait_until(lambda: "Waiting for the mark sales" in caplog.text)
            mark.advance(number(before + 1), OWNER)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_one, range(12)))
    assert store.read("sales").hwm.value == 12


@pytest.mark.parametrize("same_host", [True, False])
def test_a_live_claim_is_waited_for_beyond_its_lease_also_without_a_shared_lock_file(store, monkeypatch, same_host):
    """`claimed` is called without the kit's lock, as by a run that has another /tmp."""
    program = f"""
import logging, socket, sys
from rivers_onetl.state.leases import claimed
from rivers_onetl.state.marks import MarkStore
if not {same_host}:
    socket.gethostname = lambda: "another-pod"
with claimed(MarkStore({store.url!r}, {{}}, 0.6)._claims("mark", "sales"), "it", 0.6, logging.getLogger()):
    sys.stdin.read()
"""
    claims, looks = store._claims("mark", "sales"), []

    def clock():
        """The holder's beats, so that a busy machine is no silence."""
        looks.append(json.loads(claims.read(1))["beat"] * 0.1)
        return looks[-1]

    monkeypatch.setattr("rivers_onetl.state.leases.time", SimpleNamespace(monotonic=clock))

    def take():
        with store.open("sales", LOG):
            return json.loads(claims.read(1))["released"]

    with ThreadPoolExecutor() as threads, subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE):
        wait_until(claims.newest)
        second = threads.submit(take)
        wait_until(lambda: second.done() or (len(looks) > 3 and looks[-3] > looks[1] + 0.6))
        assert not second.done()
    assert second.result() is True


def test_the_claim_of_a_killed_run_is_taken_as_soon_as_its_jvm_has_ended_too(store, caplog):
    caplog.set_level(logging.INFO)

    def take():
        with store.open("sales", LOG):
            pass

    with ThreadPoolExecutor() as threads, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as jvm:
        with subprocess.Popen(["true"]) as step:
            claim = {"format": 1, "machine": this_machine(), "lease": 240, "beat": 0, "released": False}
        store._claims("mark", "sales").append(0, claim | {"processes": [step.pid, jvm.pid]})
        second = threads.submit(take)
        wait_until(lambda: "has it" in caplog.text)
        assert not second.done()
        jvm.stdin.close()
        second.result(timeout=120)


def test_the_claim_of_a_dead_machine_runs_out(store, caplog):
    caplog.set_level(logging.INFO)
    claim = {"format": 1, "machine": "another-pod/0", "lease": 1.0, "beat": 0, "released": False}
    assert store._series("claims", "sales", 3).append(0, claim)
    started = time.monotonic()
    with store.open("sales", LOG):
        assert time.monotonic() - started >= 1
    assert "a run on another-pod has it" in caplog.text
    assert "died" in caplog.text


def test_a_slow_answer_of_the_store_is_not_the_holders_silence(store, monkeypatch, caplog):
    claim = {"format": 1, "machine": "another-pod/0", "lease": 60, "beat": 0, "released": False}
    claims, now, read = store._claims("mark", "sales"), [0], Series.read
    claims.append(0, claim)

    def slowly(series, number):
        found = read(series, number)
        now.append(100 * len(now))
        if len(now) == 3:
            claims.rewrite(1, claim | {"released": True})
        return found

    monkeypatch.setattr(Series, "read", slowly)
    monkeypatch.setattr("rivers_onetl.state.leases.time", SimpleNamespace(monotonic=lambda: now[-1]))
    monkeypatch.setattr("rivers_integration_kit.sleep", lambda _: None)
    with store.claim("mark", "sales", LOG):
        assert (len(now), "died" in caplog.text) == (4, False)


def test_a_claim_that_never_reached_the_disk_does_not_block_the_mark(onetl, tmp_path):
    onetl.set_mark(number(1))
    [claim] = tmp_path.glob("marks/claims/*/*")
    claim.write_text("")
    onetl.set_mark(number(2))
    assert onetl.read_mark("sales").value == 2


def test_a_bucket_takes_the_settings_of_its_http_client_beside_its_own(tmp_path):
    options = {"endpoint": "http://127.0.0.1:1", "skip_signature": True, "allow_http": True, "timeout": "5s"}
    bucket = resource(tmp_path, hwm_store_url="s3://marks/prod", hwm_store_options=options)._store()._store
    assert (bucket.prefix, bucket.config["endpoint"]) == ("prod", "http://127.0.0.1:1")
    assert bucket.client_options == {"allow_http": "true", "timeout": "5s"}


@pytest.mark.parametrize("moves", [1, 15])
def test_a_run_that_lost_its_claim_cannot_move_the_mark(store, moves):
    with store.open("sales", LOG) as mark:
        usurper = type(mark)(**vars(mark))
        for value in range(moves):
            usurper.advance(number(value), OWNER)
        with pytest.raises(OnetlError, match="Another run moved the mark sales"):
            mark.advance(number(99), OWNER)
    assert store.read("sales").hwm.value == moves - 1


def test_a_local_time_from_another_zone_is_refused(store, tmp_path):
    hwm = ColumnDateTimeHWM(name="sold", source="public.sales", expression="sold", value=datetime(2030, 5, 7))
    store.overwrite("sold", hwm, LOG)
    with store.open("sold", LOG) as mark:
        mark.check(hwm, OWNER)
    [file] = tmp_path.glob("marks/marks/*/*")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"utc_offsets": [60, 60]}))
    with store.open("sold", LOG) as mark, pytest.raises(OnetlError, match="another time zone"):
        mark.check(hwm, OWNER)


def test_a_mark_is_whole_after_a_kill_while_saving(onetl, tmp_path):
    program = f"""
import itertools, logging
from etl_entities.hwm import FileListHWM
from rivers_onetl.state.marks import MarkStore
hwm = FileListHWM(name="drop", directory="/", value=[f"/{{n:04000}}" for n in range(5000)])
with MarkStore({onetl.hwm_store_url!r}, {{}}, 60).open("drop", logging.getLogger()) as mark:
    for _ in range(200):
        mark.write(hwm)
"""

    def is_saving_again():
        names = [name for folder in tmp_path.glob("marks/marks/*") for name in os.listdir(folder)]
        return len(names) > 1 and not all(name.endswith(".json") for name in names)

    with subprocess.Popen([sys.executable, "-c", program]) as saver:
        while not is_saving_again():
            assert saver.poll() is None
        saver.kill()
    assert len(onetl.read_mark("drop").value) == 5000
    onetl.set_mark(FileListHWM(name="drop", directory="/", value=["/a"]))
    assert len(onetl.read_mark("drop").value) == 1


def test_the_default_store_is_a_local_folder_except_in_a_pod(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    OnetlResource().set_mark(number(3))
    assert OnetlResource(hwm_store_url=tmp_path / ".rivers/onetl").read_mark("sales").value == 3
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with pytest.raises(OnetlError, match="Set hwm_store_url"):
        OnetlResource().read_mark("sales")


@pytest.mark.slow
def test_on_a_real_s3_server_only_one_of_two_runs_can_move_a_mark(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with s3_server() as bucket:
        options = bucket.keys | {"allow_http": True}
        onetl = resource(tmp_path, hwm_store_url=f"s3://{bucket.name}/marks", hwm_store_options=options)
        onetl.set_mark(number(1))
        with onetl._store().open("sales", LOG) as mark:
            cut_off = dataclasses.replace(mark)
            mark.advance(number(2), OWNER)
            with pytest.raises(OnetlError, match="Another run moved the mark"):
                cut_off.advance(number(3), OWNER)
        assert (onetl.mark_names(), onetl.read_mark("sales").value) == (["sales"], 2)
