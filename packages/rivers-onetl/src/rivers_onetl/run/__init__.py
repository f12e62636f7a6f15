"""Runs a transfer: Spark, servers and locks."""
