"""Folders for mlx-lm, in affine groups. `formats.quantized` reads them."""
