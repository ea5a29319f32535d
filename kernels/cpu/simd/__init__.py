"""The pointers, vectors and register tiles in which kernels are written."""
