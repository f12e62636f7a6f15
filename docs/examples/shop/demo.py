"""Makes the shop's database, runs the pipeline in shop.py, and prints what happened."""

import contextlib
import json
import os
import random
import shlex
import shutil
import sqlite3
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
STORAGE = ".demo/storage"
TEAS = [(1, "Assam", 6), (2, "Sencha", 11), (3, "Oolong", 14), (4, "Rooibos", 4), (5, "Pu-erh", 19)]
TOWNS = ["Ghent", "Porto", "Tartu", "Cork"]
ROW_KEYS = ("table/rows_written", "dbt/row_count", "duckdb/num_rows")
TIME_KEYS = ("sling/duration", "dbt/execution_time", "duckdb/write_duration_s")


def make_shop(path: Path) -> None:
    dice = random.Random(7)
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as shop, shop:
        shop.executescript("""
            CREATE TABLE teas (id INTEGER PRIMARY KEY, name TEXT, cents_per_gram INTEGER);
            CREATE TABLE buyers (id INTEGER PRIMARY KEY, town TEXT);
            CREATE TABLE sales (id INTEGER PRIMARY KEY, tea_id INTEGER, buyer_id INTEGER, grams INTEGER);
        """)
        shop.executemany("INSERT INTO teas VALUES (?, ?, ?)", TEAS)
        shop.executemany("INSERT INTO buyers VALUES (?, ?)", [(n, dice.choice(TOWNS)) for n in range(1, 201)])
        sales = [(n, dice.randint(1, 5), dice.randint(1, 200), dice.choice([50, 100, 250])) for n in range(1, 5001)]
        shop.executemany("INSERT INTO sales VALUES (?, ?, ?, ?)", sales)


def first_value(metadata: dict[str, str], keys: tuple[str, ...]) -> float:
    """rivers stores each value as JSON: `{"Int": {"value": 3}}`."""
    [typed] = json.loads(next(metadata[key] for key in keys if key in metadata)).values()
    return typed["value"]


def main() -> None:
    os.environ.setdefault("RUST_LOG", "warn")  # rivers reads it at import. Set it to `info` for the tools' logs.
    make_shop(HERE / ".demo" / "shop.sqlite")

    import duckdb
    import rivers as rs
    from shop import WAREHOUSE, repo

    shutil.rmtree(HERE / STORAGE, ignore_errors=True)
    repo.resolve(rs.Storage.embedded(str(HERE / STORAGE)))  # on disk, so that the web UI shows this run
    result = repo.materialize()
    print(f"\n{'Asset':14}{'Rows':>6}{'Seconds':>9}")
    for event in repo.storage.get_events_for_run(result.run_id):
        if event.event_type == "Materialization":
            rows, seconds = (first_value(dict(event.metadata), keys) for keys in (ROW_KEYS, TIME_KEYS))
            print(f"{event.asset_key:14}{rows:>6}{seconds:>9.2f}")

    print("\nBest sellers:")
    with duckdb.connect(WAREHOUSE, read_only=True) as warehouse:
        for tea, bags, cents in warehouse.sql("SELECT tea, bags, cents FROM best_sellers ORDER BY 3 DESC").fetchall():
            print(f"  {tea:8}{bags:>5} bags {cents / 100:>10,.2f} EUR")

    command = shlex.join([str(Path(sys.executable).with_name("rivers")), "dev", "shop", "--storage-path", STORAGE])
    print(f"\nSee it in the web UI:\n  cd {shlex.quote(str(HERE))} && {command}")


if __name__ == "__main__":
    main()
