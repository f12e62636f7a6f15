"""Which table or folder an output writes."""
