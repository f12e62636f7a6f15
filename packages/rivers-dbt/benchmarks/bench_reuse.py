"""A second run with `reuse=True`, beside the integrations that rivers bundles and Dagster's, which build everything.

Ten incremental Sling streams feed ten equal branches on PostgreSQL. Each has five layers of four models, with two tests
and a second of query for each. A time is that of a whole process, which loads and builds, and is taken once. The peers
are timed with no new rows, which is their quickest case.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import yaml
from dbt_shapes import write_project
from harness import OURS, PEERS, measure, report

from rivers_integration_kit.testing import closed_proxy, postgres_server
from rivers_sling.run import binaries

CONTENDER = Path(__file__).with_name("reuse_contender.py")
BRANCHES, LAYERS, WIDTH = 10, 5, 4
MODELS = BRANCHES * LAYERS * WIDTH
cleanup = contextlib.ExitStack()


def new_folder():
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-reuse-")))


def run(who, folder):
    python = OURS if who in ("reuse", "ours") else PEERS
    env = {"PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"}
    env |= {} if python == OURS else {"RIVERS_INTEGRATIONS_DISABLE": "*"}
    return measure([python, CONTENDER, who, folder], env=env, cwd=folder)


def parse(folder, python):
    if python == OURS:
        measure([OURS, "-c", "import rivers_dbt; rivers_dbt.DbtProject('.').prepare()"], cwd=folder)
    else:
        measure([Path(python).with_name("dbt"), "parse"], cwd=folder)


class Shop:
    """The databases and the project, after a first run."""

    def __init__(self):
        server = cleanup.enter_context(postgres_server())
        self.source, self.warehouse, self.folder = server.new_database(), server.new_database(), new_folder()
        self.source.sql(";".join(f"create table s{n} (id int primary key, amount int)" for n in range(BRANCHES)))
        self.add_rows(BRANCHES)
        for path, content in self._files().items():
            (self.folder / path).parent.mkdir(exist_ok=True)
            (self.folder / path).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        self.unparsed = shutil.copytree(self.folder, new_folder() / "project")
        parse(self.folder, OURS)
        run("reuse", self.folder)

    def add_rows(self, sources):
        new = "select coalesce((select max(id) from s{0}), 0) + n, n from generate_series(1, 100) as n"
        self.source.sql(";".join(f"insert into s{n} {new.format(n)}" for n in range(sources)))

    def second_run(self, who, sources):
        """Its seconds, after new rows in this many sources. Exactly their models must be built, and have the rows."""
        self.add_rows(sources)
        before, outcome, after = self._tables(), run(who, self.folder), self._tables()
        assert len(after - before) == (sources * LAYERS * WIDTH if who == "reuse" else MODELS)
        for n in range(BRANCHES):
            count = "select count(*) from {}"
            assert self.warehouse.sql(count.format(f"bench.m{n}_4_0")) == self.source.sql(count.format(f"s{n}"))
        return outcome.seconds

    @contextlib.contextmanager
    def unread(self):
        """Fails if a query reads a model's table, as a model or a test would."""
        scans = "select sum(seq_scan), max(relid) from pg_stat_user_tables where schemaname = 'bench'"
        before = self.warehouse.sql(scans)
        yield
        assert self.warehouse.sql(scans) == before

    def _tables(self):
        return set(self.warehouse.sql("select oid from pg_class where relnamespace = 'bench'::regnamespace"))

    def _files(self):
        login = {key: getattr(self.warehouse, key) for key in ("host", "port", "user", "password")}
        target = {**login, "type": "postgres", "dbname": self.warehouse.database, "schema": "bench", "threads": 4}
        databases = {"SHOP": self.source, "WAREHOUSE": self.warehouse}
        connections = [{"name": k, "type": "postgres", **vars(v), "sslmode": "disable"} for k, v in databases.items()]
        files, tested = {}, []
        for branch in range(BRANCHES):
            for layer in range(LAYERS):
                for place in range(WIDTH):
                    left, right = (f"ref('m{branch}_{layer - 1}_{each % WIDTH}')" for each in (place, place + 1))
                    left, right = (left, right) if layer else [f"source('raw', 's{branch}')"] * 2
                    tested.append(name := f"m{branch}_{layer}_{place}")
                    files[f"models/{name}.sql"] = (
                        "with pause as materialized (select pg_sleep(1)) select id, a.amount + b.amount as amount "
                        f"from {{{{ {left} }}}} a join {{{{ {right} }}}} b using (id) cross join pause"
                    )
        columns = [{"name": "id", "data_tests": ["unique", "not_null"]}]
        return files | {
            "dbt_project.yml": {"name": "bench", "profile": "bench", "models": {"+materialized": "table"}},
            "profiles.yml": {"bench": {"target": "dev", "outputs": {"dev": target}}},
            "models/schema.yml": {
                "sources": [{"name": "raw", "tables": [{"name": f"s{n}"} for n in range(BRANCHES)]}],
                "models": [{"name": name, "columns": json.loads(json.dumps(columns))} for name in tested],
            },
            "connections.json": json.dumps(connections),
            "replication.yaml": {
                "source": "SHOP",
                "target": "WAREHOUSE",
                "defaults": {"mode": "incremental", "primary_key": "id", "update_key": "id"},
                "streams": {f"public.s{n}": {"object": f"raw.s{n}"} for n in range(BRANCHES)},
            },
        }


shop = functools.cache(Shop)


@functools.cache
def peers():
    parse(shop().unparsed, PEERS)
    return {who: run(who.lower(), shop().unparsed).seconds for who in ("bundled", "Dagster")}


def against_peers(work, seconds, target):
    speedup, compared = min(peers().values()) / seconds, ", ".join(f"{k} {v:.1f} s" for k, v in peers().items())
    return work, f"{seconds:.1f} s", compared, f"{speedup:.1f}x", f"{target}x", speedup >= target


def unchanged():
    with shop().unread():
        seconds = run("reuse", shop().folder).seconds
    yield against_peers("No new rows: no model or test is sent", seconds, 10)


def one_source():
    yield against_peers("New rows in one source", shop().second_run("reuse", 1), 5)


def everywhere():
    seconds, plain = (shop().second_run(who, BRANCHES) for who in ("reuse", "ours"))
    shop.cache_clear()  # after a run without reuse, the next would build everything
    more, compared = seconds / plain - 1, f"`reuse=False` {plain:.1f} s"
    yield "New rows everywhere", f"{seconds:.1f} s", compared, f"{more:+.0%}", "at most +10%", more <= 0.1


def deciding():
    """On DuckDB, with two tests for each model. Deciding covers dbt's start, its commands and the journal."""
    models = int(os.environ.get("BENCH_MODELS", "2000"))
    write_project(folder := new_folder(), models)
    parse(folder, OURS)
    run("reuse", folder)
    output = run("reuse", folder).output
    assert f"Reused {models} of {models} models" in output
    seconds = re.search(r"^ran for (\S+) decided in (\S+)$", output, re.M).groups()
    whole, each = (float(text) / models * 1000 for text in seconds)
    compared = f"the whole run {whole:.1f} ms"
    yield f"Deciding, for each of {models:,} unchanged models", f"{each:.1f} ms", compared, "", "under 15 ms", each < 15


if __name__ == "__main__":
    with cleanup, closed_proxy() as proxy:  # for Sling's look for a newer release
        os.environ.update(SLING_BINARY=binaries.sling_binary(), SLING_HOME_DIR=str(new_folder()), **proxy)
        os.environ.update(SLING_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1", DAGSTER_DISABLE_TELEMETRY="1")
        report([unchanged, one_source, everywhere, deciding])
