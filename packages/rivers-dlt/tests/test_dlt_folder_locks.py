"""`dlt.pipeline()` is called by every worker, while others make the same folder or run in it."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor

import dlt
import pytest
from dlt.common.storages import FileStorage
from dlt_estate import forking
from dlt_site import Site, rows

from rivers_dlt import DltSourceAssets
from rivers_dlt.compat import folder_locks
from rivers_integration_kit.testing import materialize, wait_until

ROUNDS = int(os.environ.get("START_ROUNDS", "10"))


@pytest.fixture(autouse=True)
def _with_the_waits_logged(caplog):
    caplog.set_level(logging.INFO, "rivers_integration_kit")


def files_of(site):
    return {path: path.read_bytes() for path in (site.folder / "here").rglob("*") if path.is_file()}


@pytest.mark.parametrize("first", ["a first start", pytest.param("a run without its dataset", marks=pytest.mark.slow)])
def test_a_start_waits_while_the_folder_is_made(site, monkeypatch, caplog, first):
    eggs, create, second = dlt.resource(rows(1), name="eggs"), FileStorage.create_folder, []
    if first != "a first start":
        site.load(eggs)
        site.file.unlink()

    def overtaken(storage, path, **options):
        if not (path or second):
            second.append(None)
            second[0] = threads.submit(site.pipeline)
            wait_until(lambda: second[0].done() or "Waiting for the folder" in caplog.text)
        create(storage, path, **options)

    monkeypatch.setattr(FileStorage, "create_folder", overtaken)
    with ThreadPoolExecutor(1) as threads:
        site.load(eggs)
    assert second[0].result().dataset_name == "raw"
    assert "Waiting for the folder" in caplog.text
    assert site.column("eggs") == [1]


@pytest.mark.parametrize("has_state", [True, False])
def test_a_start_during_a_run_neither_waits_nor_writes(site, monkeypatch, has_state):
    monkeypatch.chdir(site.folder)
    made = []

    @dlt.resource
    def eggs():
        yield rows(1)
        if not has_state:
            (site.folder / "here/farm/state.json").unlink()
        before = files_of(site)
        with ThreadPoolExecutor(1) as thread:
            made.append(thread.submit(dlt.pipeline, "farm", "here", dataset_name="other").result(60))
        assert files_of(site) == before

    site.load(eggs)
    assert (site.column("eggs"), made[0].dataset_name) == ([1], "other")


@pytest.mark.parametrize("case", ["lost before its start", "lost after its start", "left by dev_mode"])
def test_a_load_makes_the_folder_that_the_start_of_its_pipeline_could_not(site, case):
    """The lock of a killed run lasts a moment longer than its process, so the next start may find it taken."""

    def eggs(*ids):
        return dlt.resource(rows(*ids), name="eggs").apply_hints(incremental=dlt.sources.incremental("id"))

    site.load(eggs(1))
    if case == "left by dev_mode":
        trial = site.pipeline(dev_mode=True)
        for newest in (7, 8, 9):
            trial.run(eggs(newest))
    elif case == "lost before its start":
        site.lose_folder()
    with folder_locks.running(str(site.folder / "here/farm")):
        pipeline = site.pipeline()
    if case == "lost after its start":
        site.lose_folder()
    assert materialize(DltSourceAssets(eggs(1, 2), pipeline=pipeline).resource_assets()).failed == {}
    assert site.column("eggs") == [1, 2]


def test_a_start_in_dev_mode_empties_the_folder_only_after_the_run(site, caplog):
    with ThreadPoolExecutor(1) as thread:
        site.pipeline()
        (file := site.folder / "here/farm/of-the-run").touch()
        with folder_locks.running(str(file.parent)):
            made = thread.submit(site.pipeline, dev_mode=True)
            wait_until(lambda: made.done() or "Waiting for the dlt pipeline" in caplog.text)
            assert file.exists()
        made.result()
    assert not file.exists()


def start(folder, together):
    try:
        for number in range(ROUNDS):
            together.wait()
            Site(folder / str(number)).pipeline()
    except BaseException:
        together.abort()
        raise


@pytest.mark.slow
def test_many_first_starts_at_once_all_succeed(tmp_path):
    processes = forking()
    together = processes.Barrier(4)
    starts = [processes.Process(target=start, args=(tmp_path, together)) for _ in range(4)]
    for each in starts:
        each.start()
    for each in starts:
        each.join()
    assert [each.exitcode for each in starts] == [0] * 4
    assert len(list(tmp_path.glob("*/here/farm/state.json"))) == ROUNDS
