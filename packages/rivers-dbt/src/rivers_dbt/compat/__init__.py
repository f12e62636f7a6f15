"""Every use of dbt's private parts. It also runs in the worker, under the rules of `worker/`."""
