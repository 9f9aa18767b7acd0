"""Bare Exp-Golomb streams of any order, unsigned or in either signed form."""

from weightsmith.codecs.golomb import bit_length, decode, encode

__all__ = ["bit_length", "decode", "encode"]
