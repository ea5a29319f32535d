"""A model's layers, shared out among processes. One process is the case of one stage."""
