"""Opens anything: finds the models in a file, a folder or an archive."""
