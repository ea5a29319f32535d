"""Quantised weights: reading checkpoints that are already quantised, and calibrating our own int4."""
