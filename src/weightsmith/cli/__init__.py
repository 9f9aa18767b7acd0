"""Arguments and exit codes, with no logic."""
