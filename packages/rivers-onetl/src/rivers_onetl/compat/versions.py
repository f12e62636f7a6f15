"""The tested versions."""

import rivers_integration_kit as kit

ONETL = kit.TestedVersions("onetl", ("0.17",))
SPARK = kit.TestedVersions("pyspark", ("3.5", "4.2"))
