"""Stop, kill or cut a run at seeded moments, perhaps discard the disk, run again, and compare row by row."""

import gzip
import json
import os
import random

import pyarrow.parquet
import pytest
from dlt_estate import day_of, diary, estate, events, forking, run_broken, site_of

ROUNDS = int(os.environ.get("SWEEP_ROUNDS", "14"))
SEED = os.environ.get("SWEEP_SEED", "estate")


def values(site, kind, postgres, table, column, where=""):
    if kind != "filesystem":
        query = f'SELECT "{column}" FROM raw.{table} {where}'
        return sorted(int(value) for (value,) in (postgres.sql if kind == "postgres" else site.sql)(query))
    found = []
    for file in (site.folder / "lake/raw" / table).iterdir():
        if file.suffix == ".parquet":
            found += pyarrow.parquet.read_table(file)[column].to_pylist()
        else:
            found += [json.loads(line)[column] for line in gzip.decompress(file.read_bytes()).splitlines()]
    return sorted(found)


def expected(newest, merges):
    every = [row["at"] for row in events(newest)]
    tables = dict.fromkeys(("appended", "keyless"), every) | {"replaced": every[-3:]}
    tables["merged"] = every[-5:] if merges else every  # plain files cannot merge
    found = {("derived", "at"): every, ("arrow", "at"): every}
    for table, wanted in tables.items():
        found |= {(table, "at"): wanted, (f"{table}__tags", "tag"): wanted, (f"{table}__tags__marks", "value"): wanted}
    if merges:
        found["history", "at", "WHERE _dlt_valid_to IS NULL"] = every[-3:]
    return found


class Breaker:
    """Runs a source in a process of its own, and breaks it."""

    def __init__(self, kind):
        self.kind, self.processes, self.endings = kind, forking(), []
        self.count = self.processes.Value("i", lock=False)

    def __call__(self, folder, url, newest, fault, moment, day=None):
        arguments = (folder, self.kind, url, newest, fault, moment, self.count, day)
        process = self.processes.Process(target=run_broken, args=arguments)
        process.start()
        process.join()
        self.endings.append(process.exitcode)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["duckdb", "postgres", "filesystem"])
def test_no_row_is_lost_or_doubled_wherever_a_run_is_broken(tmp_path, postgres, kind):
    chance, broken, merges = random.Random(f"{SEED} {kind}"), Breaker(kind), kind != "filesystem"
    (rehearsal := tmp_path / "rehearsal").mkdir()
    broken(rehearsal, postgres.new_database().url, 4, "kill", -1)
    moments, site = broken.count.value, site_of(tmp_path, kind, postgres.url)
    for number in range(1, ROUNDS + 1):
        story = []
        for newest in range(4 * number - chance.choice([0, 0, 1]), 4 * number + 1):  # now and then, twice in a row
            fault = chance.choice(["kill", "kill", "kill", "stop", "stop", "cut"])
            # Two in three fall into the later half, where the destination is written.
            moment = (
                chance.randint(1, 12)
                if fault == "cut"
                else chance.randint(chance.choice([1, moments // 2, moments // 2]), moments)
            )
            broken(tmp_path, postgres.url, newest, fault, moment)
            if is_lost := chance.random() < 0.6:
                site.lose_folder()
            story.append((number, fault, moment, is_lost))
        outcome = site.run(estate(4 * number, merges))
        assert outcome.failed == {}, (story, next(iter(outcome.failed.values())))
        wanted = expected(4 * number, merges)
        assert {key: values(site, kind, postgres, *key) for key in wanted} == wanted, story
    assert broken.endings[0] == 0
    assert -9 in broken.endings, "some runs must really have been killed"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["duckdb", "postgres", "filesystem"])
def test_each_partition_is_appended_once_wherever_its_run_is_broken(tmp_path, postgres, kind):
    chance, broken = random.Random(f"{SEED} {kind} days"), Breaker(kind)
    site, days = site_of(tmp_path, kind, postgres.url), ROUNDS // 2
    broken(tmp_path, postgres.url, 0, "kill", -1, day_of(1))
    moments, story = broken.count.value, []
    for number in range(2, days + 1):
        fault = chance.choice(["kill", "kill", "kill", "stop", "cut"])
        # A third fall after the load, or after the run's end, which to the destination is a run without a record.
        moment = chance.randint(1, 8) if fault == "cut" else chance.randint(moments // 3, moments + 5)
        broken(tmp_path, postgres.url, 0, fault, moment, day_of(number))
        if is_lost := chance.random() < 0.6:
            site.lose_folder()
        story.append((number, fault, moment, is_lost))
        for day in chance.sample([number, chance.randint(1, number)], 2):
            outcome = site.run(diary(), partition=day_of(day))
            assert outcome.failed == {}, (story, next(iter(outcome.failed.values())))
        tables = [("appended", "at"), ("derived", "at"), ("other__tags", "tag"), ("appended__tags__marks", "value")]
        found = {key: values(site, kind, postgres, *key) for key in tables}
        assert found == {key: list(range(1, 4 * number + 1)) for key in tables}, story
    assert broken.endings[0] == 0
    assert -9 in broken.endings, "some runs must really have been killed"
