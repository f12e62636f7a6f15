"""What to read together, and what is refused. Pure."""
