"""A load on the real CDK is killed, stopped or cut off at a random moment, and its disk is lost.

After the next run, each table equals its stream. AIRBYTE_SWEEP_SEEDS, such as "1 2 3", gives other moments.
"""

import os
import random
import shutil
import signal
import subprocess
import sys

import airbyte_victim
import cloudpickle
import duckdb
import pytest
from airbyte_cdk_site import api, config, daily, retriever, stream
from airbyte_connector_installs import installed

from rivers_airbyte import AirbyteStream, connector_source
from rivers_dlt import DltSourceAssets

pytestmark = pytest.mark.slow

MODES = ["incremental_append", "incremental_deduped_history", "full_refresh_overwrite", "full_refresh_append"]


class Harbour:
    """Each day brings five new rows, and changes two old ones. Each mode has a stream of its name."""

    def __init__(self):
        self.changes, self.days, self.cut = [], 0, None

    def next_day(self):
        self.days += 1
        ids = [*range(5 * self.days, 5 * self.days + 5), *([5, 6] if self.days > 1 else [])]
        self.changes += [(id, f"2026-02-{self.days:02}", f"seen {self.days}") for id in ids]

    @property
    def rows(self):
        return sorted({row[0]: row for row in self.changes}.values())

    def answer(self, path, fields):
        if path[1:] == self.cut:
            return 403, {}
        rows = [row for row in self.changes if row[1] > fields["day"]] if "day" in fields else self.rows
        return 200, [dict(zip(("id", "day", "word"), row, strict=True)) for row in rows]


@pytest.mark.parametrize("seed", os.environ.get("AIRBYTE_SWEEP_SEEDS", "1").split())
@pytest.mark.parametrize("kind", ["duckdb", "postgres"])
def test_no_row_is_lost_or_doubled(kind, seed, request, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # dlt goes through sets of tables
    chance, harbour, disk = random.Random(f"{kind} {seed}"), Harbour(), tmp_path / "disk"
    postgres = request.getfixturevalue("postgres") if kind == "postgres" else None
    target = postgres.url if postgres else str(tmp_path / "harbour.duckdb")

    def table(name):
        query = f"SELECT id, day, word FROM raw.{name}"
        if postgres:
            return sorted((int(id), day, word) for id, day, word in postgres.sql(query))
        with duckdb.connect(target) as database:
            return sorted(database.execute(query).fetchall())

    def load_in_a_process(number=0, nth=0):
        shutil.rmtree(disk, ignore_errors=True)
        command = [sys.executable, airbyte_victim.__file__, disk, target, str(int(number)), str(nth)]
        return subprocess.run(command, input=cloudpickle.dumps(port), capture_output=True, timeout=200)

    with api(harbour.answer) as url:
        cursor = daily("2026-01-31", "2026-02-28") | {"step": "P1Y"}
        streams = [
            stream(mode, retriever(url, mode), **({"incremental_sync": cursor} if "incremental" in mode else {}))
            for mode in MODES
        ]
        modes = [AirbyteStream(name=mode, sync_mode=mode) for mode in MODES]
        port = DltSourceAssets(
            connector_source(installed("declarative-manifest"), config(*streams), modes, name="port")
        )
        harbour.next_day()
        first = load_in_a_process()
        assert first.returncode == 0, first.stderr.decode()
        moves = int(first.stdout.split()[-1])

        for fault in [signal.SIGKILL, signal.SIGINT, "cut", signal.SIGKILL]:
            snapshots = table("full_refresh_append")
            harbour.next_day()
            # The first moves come before anything is loaded, and the first load has more of them than a later one.
            nth = chance.randint(moves // 3, moves * 3 // 4)
            if fault == "cut":
                harbour.cut = chance.choice(MODES)
                assert not airbyte_victim.load(port, disk, target).success
                harbour.cut = None
            elif (status := load_in_a_process(fault, nth).returncode) != -fault:
                assert fault == signal.SIGINT, f"move {nth} of {moves} never came: {status}"
            shutil.rmtree(disk)

            assert airbyte_victim.load(port, disk, target).failed == {}, (fault, nth)
            assert table("incremental_append") == sorted(harbour.changes), (fault, nth)
            assert table("incremental_deduped_history") == table("full_refresh_overwrite") == harbour.rows, (fault, nth)
            # Each run that got that far has appended one whole snapshot.
            assert table("full_refresh_append") in [sorted(snapshots + harbour.rows * runs) for runs in (1, 2)]
