"""Compiling kernels, keeping them, and running them on a team of threads."""
