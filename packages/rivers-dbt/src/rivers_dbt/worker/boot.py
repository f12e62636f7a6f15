"""The script that starts the worker. Importing it through `rivers_dbt` would load rivers too."""

import importlib
import importlib.util
import sys
from pathlib import Path

_NAME = "_rivers_dbt_worker"

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location(_NAME, Path(__file__).with_name("__init__.py"))
    assert spec
    sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    sys.exit(importlib.import_module(f"{_NAME}.main").main(Path(sys.argv[1])))
