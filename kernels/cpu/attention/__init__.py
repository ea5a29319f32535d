"""Attention for every path, and the indexer that chooses keys for the sparse one."""
