"""Vision towers, which turn an image into embeddings that take the place of a prompt's placeholder tokens."""
