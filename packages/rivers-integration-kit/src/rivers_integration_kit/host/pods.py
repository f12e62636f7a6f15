"""How rivers runs on Kubernetes: a pod for the run, and one for each step."""

import os


def in_pod() -> bool:
    """Whether this is a run's pod or a step's, which rivers may replace with another."""
    return os.environ.get("RIVERS_DEPLOYMENT") == "cloud" and "RIVERS_RUN_ID" in os.environ


def in_step_pod() -> bool:
    """The run then watches only the lead output, and takes its result for the whole step's."""
    return os.environ.get("RIVERS_STEP_POD") == "1"
