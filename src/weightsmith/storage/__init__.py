"""Paths and URLs in, atomic outputs out."""
