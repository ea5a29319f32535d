"""Example calls of every op. One set serves the diagnostics, offline compilation for GPUs, and the kernel tests."""
