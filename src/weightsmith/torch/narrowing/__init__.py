"""Giving a live module the widths and the weights of a pruned model, so that it can go on training."""
