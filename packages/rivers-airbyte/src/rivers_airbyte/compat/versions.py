"""The tested versions. Airbyte's server has none here: each failure of its private API is noticed and reported."""

import rivers_integration_kit as kit

DLT = kit.TestedVersions("dlt", ("1.30", "1.31", "1.34"))
