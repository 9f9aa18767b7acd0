"""Measuring a changed model by its outputs, and finding the smallest one that keeps to a budget."""
