"""Live torch modules. Needs the `torch` extra."""
