"""The CPU backend: Numba kernels over an explicit SIMD type, which give the same bits on every processor."""
