"""The .wsz archive, as docs/format.md specifies it."""
