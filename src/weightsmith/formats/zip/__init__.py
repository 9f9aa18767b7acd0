"""Zip files as PyTorch and NumPy use them: read at any offset, and written or rewritten with no seeking.

Python's `zipfile` refuses members with no CRC, reads each from its start only, and cannot patch a file.
"""
