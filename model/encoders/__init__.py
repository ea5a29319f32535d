"""Embedding models, which give a text one vector, and rerankers, which give a pair of texts one score."""
