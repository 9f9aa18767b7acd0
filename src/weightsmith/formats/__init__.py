"""Weight files to checkpoints and back. No format needs an extra."""
