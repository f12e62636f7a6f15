"""Whatever has happened before, a run with reuse gives the tables that a full build gives in a second warehouse.

`REUSE_SEED` and `REUSE_ROUNDS` make it a longer sweep.
"""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from dbt_projects import APPEND, TABLE, V2, profiles, refers_to, settings, unparsed, with_tests, write

from rivers_dbt import DbtResource
from rivers_integration_kit.testing import still_running, wait_until

LIMITS = {"loaded_at_field": "seen", "freshness": {"warn_after": {"count": 1, "period": "day"}}}
SOURCES = [{"name": "a"}, {"name": "b"}, {"name": "c", **({"config": LIMITS} if V2 else LIMITS)}]
MODELS = {
    "view_a": "select id, amount from {{ source('raw', 'a') }}",
    "heated": TABLE + "select id, amount * {{ var('heat') }} as amount from {{ ref('view_a') }}",
    "part": ("" if V2 else "{{ config(materialized='ephemeral') }} ")  # v2's SQL for one needs PostgreSQL 16
    + "select id, {{ bake('amount') }} as amount from {{ source('raw', 'b') }}",
    "baked": TABLE + "select * from {{ ref('part') }}",
    "log": APPEND + "select id, amount from {{ source('raw', 'b') }} "
    "{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}",
    "logged": TABLE + "select * from {{ ref('log') }}",
    "priced": TABLE + "select id, amount * rate as amount from {{ ref('heated') }}, {{ ref('rates') }}",
    "shown": "select * from {{ ref('priced') }} union all select * from {{ ref('baked') }}",
    "total": TABLE + "select count(*) as id, sum(amount) as amount from {{ ref('shown') }}",
    "checked": TABLE + "select id, amount + {{ var('heat') }} as amount from {{ source('raw', 'c') }}",
}
# Each edit goes back and forth, so that an old note can look right again.
EDITS = {
    "macros/bake.sql": [f"{{% macro bake(x) %}}{{{{ x }}}} + {n}{{% endmacro %}}" for n in (1, 2)],
    "seeds/rates.csv": ["rate\n2\n", "rate\n3\n"],
    **{f"models/{name}.sql": [MODELS[name], f"{MODELS[name]} where id > 1"] for name in ("view_a", "logged", "total")},
}
TABLES = [name for name in (*MODELS, "rates") if name != "part"]
RAW = "create schema raw; create schema inbox;" + "".join(
    f"create table {schema}.{name} (id int, amount int, seen timestamp default '2024-03-01');"
    for schema in ("raw", "inbox")
    for name in "abc"
)
# dbt drops a table's backup after it has committed the new one, and before it reports.
TRAP = """
    create table public.trap (name text, waits bool);
    create function public.spring() returns event_trigger language plpgsql as $$ declare waits bool; begin
        select trap.waits into waits from public.trap, pg_event_trigger_dropped_objects()
            where object_name = name || '__dbt_backup';
        if waits then perform pg_sleep(600); elsif not waits then raise 'trapped'; end if;
    end $$;
    create event trigger trap on sql_drop execute function public.spring();
"""
TRAPPED = "from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'"


class World:
    def __init__(self, folder, ours, plain, chance):
        self.folder, self.ours, self.plain, self.chance = folder, ours, plain, chance
        self.heat, self.ids, self.runner, self.story = 1, itertools.count(1), None, []
        self.versions = {path: itertools.cycle(texts) for path, texts in EDITS.items()}
        login = {key: getattr(ours, key) for key in ("host", "port", "user", "password")}
        login |= {"type": "postgres", "schema": "shop", "threads": 2}
        files = {f"models/{name}.sql": sql for name, sql in MODELS.items()}
        files |= {path: next(texts) for path, texts in self.versions.items()}
        tests = with_tests(view_a=["unique"], logged=[refers_to("baked")])
        files["models/properties.yml"] = {**tests, "sources": [{"name": "raw", "tables": SOURCES}]}
        files["profiles.yml"] = profiles(
            dev=login | {"dbname": ours.database}, plain=login | {"dbname": plain.database}
        )
        self.project = unparsed(folder, {**files, "dbt_project.yml": settings(vars={"heat": 1})})
        ours.sql(RAW + TRAP)
        plain.sql(RAW)
        for table in "abc":
            self.load(table)

    def load(self, table=None):
        table, row = table or self.chance.choice("abc"), f"values ({next(self.ids)}, {self.chance.randint(1, 99)})"
        self.ours.sql(f"insert into {'raw' if table == 'c' else 'inbox'}.{table} {row}")
        self.plain.sql(f"insert into raw.{table} {row}")
        return table

    def edit(self):
        path = self.chance.choice(list(EDITS))
        write(self.folder, {path: next(self.versions[path])})
        return path

    def change_a_var(self):
        self.heat = 3 - self.heat

    def drop(self):
        name = self.chance.choice(TABLES)
        self.ours.sql(f"drop {'view' if name in ('view_a', 'shown') else 'table'} if exists shop.{name} cascade")
        return name

    def run_without_reuse(self):
        self.run(reuse=False, vars={"heat": 7}, selection=["checked"])

    def run_a_part(self):
        self.load("a")
        return self.run(vars={"heat": 7}, selection=["a", *self.chance.sample(TABLES, 3)])["why"]

    def fail_after_a_load(self):
        self.load("a"), self.load("b")
        assert not self.run(loaders_fail=True, selection=["a", "b"])["success"]
        self.check(selection=TABLES)

    def fail_after_a_commit(self):
        self.ours.sql("insert into trap values ('checked', false)")
        assert "trapped" in self.run(vars={"heat": 7})["errors"]
        self.ours.sql("delete from trap")

    def kill_after_a_commit(self):
        self.ours.sql("insert into trap values ('checked', true)")
        self.start(vars={"heat": 7})
        wait_until(lambda: self.ours.sql(f"select 1 {TRAPPED}") or self.has_answered(), 180)
        assert not self.has_answered(), self.answer()
        self.kill()
        self.ours.sql(f"delete from trap; select pg_terminate_backend(pid) {TRAPPED}")

    def start(self, **order):
        if not self.runner:
            command = [sys.executable, Path(__file__).with_name("dbt_reuse_runner.py"), self.folder]
            self.runner = psutil.Popen([*command, json.dumps(vars(self.ours))], stdin=subprocess.PIPE, text=True)
        usual = {"reuse": True, "vars": {"heat": self.heat}, "selection": None, "loaders_fail": False}
        self.runner.stdin.write(json.dumps(usual | {"one_step": self.chance.random() < 0.5} | order) + "\n")
        self.runner.stdin.flush()

    def has_answered(self):
        assert self.runner.poll() is None
        return (self.folder / "answer.json").exists()

    def answer(self):
        wait_until(self.has_answered, 180)
        return json.loads((self.folder / "answer.json").rename(self.folder / "read.json").read_text())

    def run(self, **order):
        self.start(**order)
        return self.answer()

    def kill(self):
        processes = [self.runner, *self.runner.children(recursive=True)] if self.runner else []
        guards = [each for each in processes if "guard" in " ".join(_command_of(each))]  # they clean up
        for process in set(processes) - set(guards):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if self.runner:
            self.runner.communicate()
        wait_until(lambda: not still_running(processes))
        self.runner = None

    def check(self, **order):
        """The names of the models that were reused."""
        self.start(**order)
        DbtResource(self.project, target="plain", vars={"heat": self.heat}).cli(["build", "--full-refresh"]).wait()
        answer = self.answer()
        assert answer["success"], (self.story, answer)
        rows = " union all ".join(f"select '{name}', each::text from shop.{name} as each" for name in TABLES)
        assert sorted(self.ours.sql(rows)) == sorted(self.plain.sql(rows)), (self.story, answer)
        return {name for name, why in answer["why"].items() if why.startswith("reused")}


def _command_of(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


@pytest.mark.slow
def test_every_table_equals_that_of_a_full_build(tmp_path, shared_postgres):
    chance = random.Random(int(os.environ.get("REUSE_SEED", "1")))
    world = World(tmp_path, shared_postgres.new_database(), shared_postgres.new_database(), chance)
    changes = [world.load, world.edit, world.edit, world.change_a_var, world.drop]
    mishaps = [world.run_without_reuse, world.run_a_part, world.fail_after_a_load]
    mishaps += [world.fail_after_a_commit, world.kill_after_a_commit]
    changes, mishaps = (itertools.cycle(chance.sample(each, len(each))) for each in (changes, mishaps))
    reused = []
    try:
        world.check()
        for _ in range(int(os.environ.get("REUSE_ROUNDS", "5"))):
            for event in (next(mishaps), *(next(changes) for _ in range(chance.randint(1, 2)))):
                world.story.append((event.__name__, event()))
            reused += world.check()
    finally:
        world.kill()
    assert len(reused) >= 10, world.story
