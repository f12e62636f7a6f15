"""Runs Airbyte's source connectors without the platform. Only `source` needs dlt."""
