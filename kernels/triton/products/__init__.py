"""Weights, and every kernel that reads them."""
