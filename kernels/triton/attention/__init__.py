"""Attention on the GPU: over the paged KV cache (MLA and GQA), on expanded keys and values, and the sparse indexer."""
