"""A graph in memory: its files, the producer and consumers of each value, its layers and its shapes."""
