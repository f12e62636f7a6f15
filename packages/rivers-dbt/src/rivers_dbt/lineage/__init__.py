"""Column lineage. Nothing here is imported until somebody asks for it."""
