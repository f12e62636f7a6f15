"""What a batch that has arrived means for each output. Pure."""
