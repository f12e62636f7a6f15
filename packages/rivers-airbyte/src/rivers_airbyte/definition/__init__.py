"""A connection's streams as outputs, with their names, tables and columns."""
