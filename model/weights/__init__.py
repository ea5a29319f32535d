"""Weights: the files that hold them, the sources that give them by name, and the specs that layers ask with."""
