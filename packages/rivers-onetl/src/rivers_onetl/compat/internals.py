"""Small things that onETL knows and does not publish."""

import re
from typing import Any

from rivers_onetl.compat.versions import ONETL


def without_process(name: str) -> str:
    """For `hwm_column=` and `hwm_type=` onETL makes up a mark's name that ends in this process's and this host's."""
    if not re.search("#.*@", name):
        return name
    try:
        from onetl._util.process import get_process_info
    except ImportError:
        raise ONETL.lapsed(f"tell whether the mark {name} is named after this host") from None
    return name.removesuffix("#{}@{}".format(*get_process_info()))


def may_have_begun(operation: Any) -> bool:
    """Whether a file operation got as far as its files. onETL sets this flag just before the first."""
    return not ONETL.covers() or bool(operation._connection_checked)
