"""Everything that talks to an Airbyte server."""
