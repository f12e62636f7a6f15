"""What lasts from one run to the next: marks, the leases on them, and notes on appends."""
