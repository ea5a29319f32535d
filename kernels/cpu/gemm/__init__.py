"""Packed weights: their quantisation and layout, and the GEMMs and embeddings that read them."""
