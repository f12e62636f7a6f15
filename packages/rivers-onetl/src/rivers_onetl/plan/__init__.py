"""What a transfer will read and write, or why it is refused. Pure."""
