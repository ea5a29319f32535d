"""Models that give a text one vector, or a pair of texts one score."""
