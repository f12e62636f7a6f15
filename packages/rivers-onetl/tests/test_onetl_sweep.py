"""A transfer is killed, stopped or cut off at a random moment. After the next run, the target equals the source.

ONETL_SWEEP_SEEDS, such as "1 2 3", gives other moments.
"""

import dataclasses
import functools
import json
import os
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import onetl_sweep
import pytest
from onetl_shop import STALLED
from onetl_site import connect, needs_jdbc, resource, started
from onetl_sweep import CASES, ROWS, transfer

from rivers_integration_kit.testing import wait_until
from rivers_onetl import OnetlError

pytestmark = [*needs_jdbc, pytest.mark.slow]

SOURCE = [(str(id), f"2030-05-01 00:{id // 60:02}:{id % 60:02}", f"item {id % 7}") for id in range(1, ROWS + 1)]


@pytest.fixture(params=os.environ.get("ONETL_SWEEP_SEEDS", "1").split())
def seed(request):
    return int(request.param)


@pytest.fixture
def db(postgres, onetl):
    """Each case has a view of its own. Its row in `faults` says what happens when a certain row is read."""
    views = (f"CREATE VIEW of_{case} AS SELECT id, sold, pass('{case}', id, item) AS item FROM sales" for case in CASES)
    postgres.sql(f"""
        CREATE TABLE sales AS SELECT id, timestamp '2030-05-01' + id * interval '1 second' AS sold,
            'item ' || id % 7 AS item FROM generate_series(1, {ROWS}) id;
        CREATE TABLE faults (name text, at int, fault text);
        CREATE FUNCTION pass(reader text, id int, item text) RETURNS text LANGUAGE plpgsql STABLE AS $$
        DECLARE fault text := (SELECT f.fault FROM faults f WHERE name = reader AND at = id);
        BEGIN
            IF fault = 'cut' THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF;
            IF fault = 'stall' THEN PERFORM pg_sleep(600); END IF;
            RETURN item;
        END $$;
        {";".join(views)}
    """)
    return connect(postgres, onetl)


def rows_in(case, postgres, onetl, folder):
    if case.endswith("table"):
        return postgres.sql(f"SELECT id, sold::timestamp, item FROM {case} ORDER BY id")
    return [tuple(map(str, row)) for row in sorted(onetl.spark.read.parquet(str(folder / case)).collect())]


def run_again_and_compare(cases, postgres, onetl, db, folder):
    def mend(case):
        try:
            transfer(onetl, db, folder, case)
        except OnetlError as refusal:
            # Only a snapshot's rows cannot be told from those of an earlier one. Its advice must work.
            assert case.startswith("snapshot"), refusal
            assert f"Delete its rows there, call the resource's clear_append({case!r})" in str(refusal)
            postgres.sql(f"TRUNCATE {case}") if case.endswith("table") else shutil.rmtree(folder / case)
            onetl.clear_append(case)
            transfer(onetl, db, folder, case)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(mend, cases))
    assert {case: rows_in(case, postgres, onetl, folder) for case in CASES} == dict.fromkeys(CASES, SOURCE)


def test_after_a_kill_and_a_lost_disk(postgres, onetl, db, tmp_path, seed):
    disk, (_, (case, row)) = tmp_path / "disk", onetl_sweep.moments(seed)
    postgres.sql(f"INSERT INTO faults VALUES ('{case}', {row}, 'stall')")
    disk.mkdir()
    env = os.environ | {"TMPDIR": str(disk), "SPARK_LOCAL_DIRS": str(disk)}
    command = [sys.executable, onetl_sweep.__file__, tmp_path, json.dumps(dataclasses.asdict(postgres)), str(seed)]
    with started(command, cwd=disk, env=env) as victim:
        wait_until(lambda: victim.poll() is not None or postgres.sql(f"SELECT pid {STALLED}"), 400)
        assert victim.poll() is None
    postgres.sql(f"SELECT pg_terminate_backend(pid) {STALLED}; DELETE FROM faults")
    shutil.rmtree(disk, ignore_errors=True)
    # A snapshot that has finished is rightly appended again by a new run.
    notes = [note for file in tmp_path.glob("marks/appends/snapshot*.json") for note in notes_in(file)]
    finished = [note["target"] for note in notes if note["state"] == "finished"]
    cases = [case for case in CASES if not any(target.endswith(case) for target in finished)]
    run_again_and_compare(cases, postgres, onetl, db, tmp_path)


def notes_in(file):
    return json.loads(file.read_text())["appends"]


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_after_the_source_is_cut_or_the_timeout_stops_the_transfer(postgres, onetl, db, tmp_path, seed, fault):
    chance = random.Random(f"{seed} {fault}")
    postgres.sql(";".join(f"INSERT INTO faults VALUES ('{c}', {chance.randint(1, ROWS)}, '{fault}')" for c in CASES))
    with ThreadPoolExecutor(1) as thread, pytest.MonkeyPatch.context() as patch:
        for case in CASES:
            # The time is up when the read has come to its row.
            late = []
            patch.setattr(
                "rivers_integration_kit.TimeLimit.remaining", property(lambda _, late=late: 0.25 * (not late))
            )
            running = thread.submit(transfer, resource(tmp_path, timeout=600), db, tmp_path, case)
            if fault == "stall":
                own = f"SELECT pid {STALLED} AND query LIKE '%of_{case}%'"  # the last case's may not have woken yet
                late.append(wait_until(functools.partial(postgres.sql, own), 200))
                wait_until(lambda: not onetl.spark.sparkContext.statusTracker().getActiveJobsIds())
                postgres.sql(f"SELECT pg_cancel_backend(pid) {STALLED}")
            with pytest.raises(OnetlError, match="its timeout" if late else "terminating connection|I/O error"):
                running.result()
    postgres.sql("TRUNCATE faults")
    run_again_and_compare(CASES, postgres, onetl, db, tmp_path)
