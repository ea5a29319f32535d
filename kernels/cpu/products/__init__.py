"""Weights: their rounding and layout, and every kernel that reads them."""
