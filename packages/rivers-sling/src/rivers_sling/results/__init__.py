"""From what Sling says to a verdict on each output. No I/O."""
