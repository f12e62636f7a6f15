"""A source and a target in PostgreSQL."""

from onetl.db import DBReader, DBWriter
from onetl_site import connect, ids, run

STALLED = "FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"


class Shop:
    """The table `sales`, with the ids 1 to 6, and an empty `copy`."""

    def __init__(self, postgres, onetl):
        self.postgres, self.onetl, self.sql = postgres, onetl, postgres.sql
        self.db = connect(postgres, onetl)
        self.sql("CREATE TABLE sales (id int, sold timestamp); CREATE TABLE copy (LIKE sales)")
        self.sell(1, 6)

    def sell(self, first, last):
        sold = "timestamp '2030-05-01 00:00:00.000001' + id * interval '1 day'"
        self.sql(f"INSERT INTO sales SELECT id, {sold} FROM generate_series({first}, {last}) id")

    def reader(self, follow="id", **settings):
        hwm = DBReader.AutoDetectHWM(name="sales", expression=follow) if follow else None
        return DBReader(**{"connection": self.db, "source": "public.sales", "hwm": hwm} | settings)

    def writer(self, if_exists="append", target="public.copy"):
        return DBWriter(connection=self.db, target=target, options={"if_exists": if_exists})

    def run(self, strategy=None, reader=None, writer=None, **options):
        reader, writer = reader or self.reader("id" if strategy else None), writer or self.writer()
        return run(self.onetl, lambda c: self.onetl.transfer(c, reader, writer, strategy=strategy, **options))

    def refuse(self, id):
        self.sql(f"ALTER TABLE copy ADD CONSTRAINT picky CHECK (id <> {id})")

    def accept(self):
        self.sql("ALTER TABLE copy DROP CONSTRAINT picky")

    def copied(self):
        return ids(self.postgres, "copy")

    def mark(self):
        return getattr(self.onetl.read_mark("sales"), "value", None)
