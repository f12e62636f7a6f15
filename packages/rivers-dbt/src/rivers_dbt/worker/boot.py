"""The script that starts the worker. Importing it through `rivers_dbt` would load rivers too.

`boot.py run JOB_FILE` runs one job, and `boot.py serve IDLE_SECONDS` is the fork server.
"""

import gc
import importlib
import importlib.util
import sys
from pathlib import Path

_NAME = "_rivers_dbt_worker"

if __name__ == "__main__":
    gc.disable()  # importing dbt makes many objects and no garbage
    spec = importlib.util.spec_from_file_location(_NAME, Path(__file__).parents[1] / "__init__.py")
    assert spec
    sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    if sys.argv[1] == "serve":
        importlib.import_module(f"{_NAME}.worker.server").serve(float(sys.argv[2]))
    importlib.import_module(f"{_NAME}.worker.main").main(Path(sys.argv[2]))
