"""Arrays to arrays: quantising, pruning and choosing steps, with no I/O."""
