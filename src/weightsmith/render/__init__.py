"""Reports to the terminal and to JSON."""
