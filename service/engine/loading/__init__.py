"""From options to weights: those that a stage starts with, and those that come while it serves."""
