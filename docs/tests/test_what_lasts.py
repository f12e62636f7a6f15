"""Random days in the life of a small Sling and dbt pipeline. After each run, what rivers shows must be true."""

import collections
import contextlib
import random
import sqlite3

import duckdb
import pytest
import rivers as rs
from rivers.testing import memory_storage

from rivers_dbt import DbtProject, DbtResource, sources_from
from rivers_sling import SlingConnection, SlingReplication, SlingResource

READS = {"washed": "raw.pears", "shelf": "washed", "boxed": "shelf"}
# The first of each is how it starts. Only `washed` can make duplicates, which its test finds.
EDITS = {
    "washed": ["id, grams from {}", "id, grams - 1 as grams from {}", "id, grams from {}, range(2)", "typo from {}"],
    "shelf": ["id, grams from {}", "id, grams from {} where id > 1"],
    "boxed": ["id, grams from {}", "id, grams + 50 as grams from {}", "typo from {}"],
}
SCHEMA = """
sources: [{name: raw, tables: [{name: pears}]}]
models:
  - {name: washed, columns: [{name: id, data_tests: [unique]}]}
  - {name: shelf, config: {materialized: view}}
"""


class Orchard:
    def __init__(self, folder):
        self.folder, self.storage = folder, memory_storage()
        self.warehouse, self.source = folder / "warehouse.duckdb", folder / "orchard.db"
        self.on_disk, self.loaded, self.repos = {}, {}, {}
        (folder / "models").mkdir()
        (folder / "models/schema.yml").write_text(SCHEMA)
        (folder / "dbt_project.yml").write_text("{name: fruit, profile: fruit, models: {+materialized: table}}")
        target = f"{{type: duckdb, path: '{self.warehouse}'}}"
        (folder / "profiles.yml").write_text(f"fruit: {{target: dev, outputs: {{dev: {target}}}}}")
        self.at_source("CREATE TABLE pears (id INTEGER PRIMARY KEY, grams INTEGER)")
        self.pick(), self.pick()
        for model, versions in EDITS.items():
            self.edit(model, versions[0])
        self.reload()

    def at_source(self, statement):
        with contextlib.closing(sqlite3.connect(self.source)) as database, database:
            database.execute(statement)

    def pick(self):
        self.at_source("INSERT INTO pears (grams) SELECT 100 + count(*) FROM pears")

    def edit(self, model, sql):
        self.on_disk[model] = sql
        read = "source('raw', 'pears')" if model == "washed" else f"ref('{READS[model]}')"
        (self.folder / f"models/{model}.sql").write_text("select " + sql.format(f"{{{{ {read} }}}}"))

    def reload(self):
        stream = {"object": "raw.pears", "mode": "incremental", "update_key": "id"}
        replication = SlingReplication({"source": "ORCHARD", "target": "STORE", "streams": {"main.pears": stream}})
        connections = [
            SlingConnection(name="ORCHARD", type="sqlite", instance=self.source),
            SlingConnection(name="STORE", type="duckdb", instance=self.warehouse),
        ]
        loads = replication.stream_assets()
        project = DbtProject(self.folder, profiles_dir=self.folder, source_asset_fn=sources_from(*loads))
        project.prepare(if_stale=True)
        resources = {"sling": SlingResource(connections=connections), "dbt": DbtResource(project_dir=project)}
        for command in ("build", "test"):
            self.repos[command] = rs.CodeRepository(
                [*loads, *project.model_assets(args=[command])], resources=resources
            )
            self.repos[command].resolve(self.storage)
        self.loaded = dict(self.on_disk)

    def run(self, selection, command="build"):
        return dict(self.repos[command].materialize(selection, raise_on_error=False).failed_assets)

    def run_with_the_source_down(self, selection):
        self.at_source("ALTER TABLE pears RENAME TO away")
        failed = self.run(selection)
        self.at_source("ALTER TABLE away RENAME TO pears")
        return failed

    def check(self):
        """Returns what rivers shows."""
        shown = {name: status for name, (status, _) in self.storage.compute_staleness().items()}
        with duckdb.connect(self.warehouse, read_only=True) as database:

            def rows(query):
                return sorted(database.execute(query).fetchall())

            assert rows("SELECT id FROM boxed GROUP BY id HAVING count(*) > 1") == [], "a step read bad data"
            for model, read in READS.items():
                if shown[model] == "UpToDate":
                    assert rows(f"FROM {model}") == rows("SELECT " + self.loaded[model].format(read)), model
            if shown["washed"] == "UpToDate":
                assert rows("SELECT id FROM washed GROUP BY id HAVING count(*) > 1") == []
        return shown


@pytest.mark.parametrize(("seed", "runs"), [(4, 10), *(pytest.param(n, 30, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_no_step_reads_bad_data_and_up_to_date_is_true(tmp_path, seed, runs):
    dice, orchard, seen = random.Random(seed), Orchard(tmp_path), collections.Counter()
    everything = ["raw.pears", *READS]
    assert orchard.run(everything) == {}
    assert orchard.run(["raw.pears"]) == orchard.run(list(READS), "test") == {}
    assert set(orchard.check().values()) == {"UpToDate"}, "an empty load or a test changed what is fresh"

    for _ in range(runs):
        if dice.random() < 0.3:
            orchard.pick()
        if dice.random() < 0.6:
            model = dice.choice(["washed", "washed", "shelf", "boxed"])
            orchard.edit(model, dice.choice(EDITS[model]))
        if dice.random() < 0.5 and orchard.loaded != orchard.on_disk:
            orchard.reload()
            orchard.check()
        selection = everything if dice.random() < 0.3 else dice.sample(everything, dice.randint(1, 3))
        how = dice.choices([orchard.run, orchard.run_with_the_source_down, lambda s: orchard.run(s, "test")], [6, 1, 1])
        failed = how[0](selection)
        print(orchard.on_disk, orchard.loaded == orchard.on_disk, how, selection, list(failed))
        shown = orchard.check()
        seen.update(shown[model] for model in READS)
        seen["stopped at the gate"] += any("reads bad data" in error for error in failed.values())

    for model, versions in EDITS.items():
        orchard.edit(model, versions[0])
    orchard.reload()
    assert orchard.run(everything) == {}
    assert set(orchard.check().values()) == {"UpToDate"}
    assert all(seen[each] for each in ("UpToDate", "Stale", "Missing", "stopped at the gate")), seen
