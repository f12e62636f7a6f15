"""A source's resources as outputs, read when the definitions load."""
