"""Starts dbt and follows it: processes, files and locks."""
