"""Which tensors may change, by what each is for."""
