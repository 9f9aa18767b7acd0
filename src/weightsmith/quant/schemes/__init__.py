"""The ways in which runtimes store a quantised matrix, one kind in each file."""
