"""What `rivers-integrations doctor` reports."""

import importlib.metadata
import re
import subprocess
from collections.abc import Iterable

import rivers_integration_kit as kit
from rivers_onetl.session import INSTALL_JAVA, INSTALL_PYSPARK, find_java


def doctor() -> Iterable[kit.Finding]:
    """Report on onETL, Spark, Java and the FTP and SFTP clients. It starts no Spark and opens no connection."""
    spark = _package("pyspark", "Spark", INSTALL_PYSPARK)
    return [
        kit.Finding("onETL", True, f"onetl {importlib.metadata.version('onetl')}"),
        spark,
        _java(spark),
        _package("ftputil", "FTP client", "pip install ftputil"),
        _package("paramiko", "SFTP client", "pip install paramiko"),
    ]


def _package(name: str, subject: str, fix: str) -> kit.Finding:
    try:
        return kit.Finding(subject, True, f"{name} {importlib.metadata.version(name)}")
    except importlib.metadata.PackageNotFoundError:
        return kit.Finding(subject, False, f"{name} is not installed", fix, optional=True)


def _java(spark: kit.Finding) -> kit.Finding:
    java = find_java()
    if java is None:
        return kit.Finding("Java", False, "not found", INSTALL_JAVA, optional=not spark.ok)
    said = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=60).stderr
    version = re.search(r'version "((?:1\.)?(\d+)[^"]*)"', said)
    recent = version is not None and int(version[2]) >= (8 if spark.detail.startswith("pyspark 3.") else 17)
    detail = f"{version[1] if version else said.strip()} at {java}"
    return kit.Finding("Java", recent, detail, INSTALL_JAVA, optional=not spark.ok)
