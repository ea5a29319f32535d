"""Quantisation that first looks at a model's activations, and keeps its result."""
