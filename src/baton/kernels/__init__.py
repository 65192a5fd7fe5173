"""One interface and three sets: reference (plain torch), cpu (Numba) and cuda (Triton)."""
