"""What `rivers-integrations doctor` reports."""

import re
import subprocess
from collections.abc import Iterable

import rivers_integration_kit as kit
from rivers_onetl.compat.versions import ONETL, SPARK
from rivers_onetl.run.session import INSTALL_JAVA, INSTALL_PYSPARK, find_java


def doctor() -> Iterable[kit.Finding]:
    """Report on onETL, Spark, Java and the FTP and SFTP clients. It starts no Spark and opens no connection."""
    spark = kit.Finding.of_package("pyspark", INSTALL_PYSPARK, subject="Spark", optional=True)
    return [
        kit.Finding.of_package("onetl", "pip install onetl", subject="onETL"),
        ONETL.finding(),
        spark,
        *([SPARK.finding()] if spark.ok else []),
        _java(spark),
        kit.Finding.of_package("ftputil", "pip install ftputil", subject="FTP client", optional=True),
        kit.Finding.of_package("paramiko", "pip install paramiko", subject="SFTP client", optional=True),
    ]


def _java(spark: kit.Finding) -> kit.Finding:
    java = find_java()
    if java is None:
        return kit.Finding("Java", False, "not found", INSTALL_JAVA, optional=not spark.ok)
    said = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=60).stderr
    version = re.search(r'version "((?:1\.)?(\d+)[^"]*)"', said)
    recent = version is not None and int(version[2]) >= (8 if spark.detail.startswith("pyspark 3.") else 17)
    detail = f"{version[1] if version else said.strip()} at {java}"
    return kit.Finding("Java", recent, detail, INSTALL_JAVA, optional=not spark.ok)
