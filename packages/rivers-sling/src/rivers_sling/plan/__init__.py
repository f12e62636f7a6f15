"""From the selected streams and a partition to what Sling must run, or a refusal. No I/O."""
