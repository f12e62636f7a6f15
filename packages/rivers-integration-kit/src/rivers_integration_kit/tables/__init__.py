"""A table's address, columns, partitions and lock."""
