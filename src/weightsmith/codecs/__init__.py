"""Arrays to bytes and back, with no I/O."""
