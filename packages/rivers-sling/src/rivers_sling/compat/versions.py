"""The versions of Sling that the tests run.

No speed-up hangs on the version, since each uses only Sling's command line. What a promise rests on is checked in every
run: a stream's log must say what it wrote, its staged rows must be where we look, and its columns must be listed.
"""

import rivers_integration_kit as kit

SLING = kit.TestedVersions("Sling", ("1.4.11",))
