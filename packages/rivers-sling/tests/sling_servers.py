"""A real MariaDB, on a loopback port."""

import contextlib
import dataclasses
import getpass
import os
import shutil
import subprocess
import tempfile
import uuid

from rivers_integration_kit.testing import free_port, listens, running, wait_until


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")


@dataclasses.dataclass(frozen=True)
class MariaDB:
    port: int
    database: str = "mysql"

    @property
    def url(self):
        return f"mariadb://tester:l0cal-Only-pw@127.0.0.1:{self.port}/{self.database}"

    def sql(self, statements):
        """The rows as text. NULL is the word."""
        login = ["--no-defaults", "-h127.0.0.1", f"-P{self.port}", "-utester", "-pl0cal-Only-pw"]
        command = ["mariadb", *login, "--default-character-set=utf8mb4", "-BNr", self.database]
        done = subprocess.run(command, input=statements, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return [tuple(row.split("\t")) for row in done.stdout.splitlines()]

    def new_database(self):
        name = f"db_{uuid.uuid4().hex[:12]}"
        self.sql(f"create database {name} character set utf8mb4")
        return dataclasses.replace(self, database=name)


@contextlib.contextmanager
def mariadb_server():
    server = MariaDB(free_port())
    with tempfile.TemporaryDirectory(prefix="mariadb-") as folder:
        options = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
        options += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0", "--skip-name-resolve"]
        subprocess.run([program("mariadb-install-db"), *options, "--skip-test-db"], check=True, capture_output=True)
        with open(f"{folder}/init.sql", "w") as file:
            print("grant all on *.* to tester@'%' identified by 'l0cal-Only-pw' with grant option;", file=file)
        options += ["--bind-address=127.0.0.1", f"--port={server.port}", f"--socket={folder}/socket"]
        with running([program("mariadbd"), *options, f"--init-file={folder}/init.sql"]):
            wait_until(lambda: listens(server.port))
            yield server
