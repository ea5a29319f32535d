"""Attention, and the kernels that place tokens and write the cache for it."""
