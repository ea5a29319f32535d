"""Who runs in each step, and on which pages. Nothing here needs a model."""
