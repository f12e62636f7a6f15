"""Every use of dbt's private parts. All but `versions.py` also runs in the worker, under the rules of `worker/`."""
