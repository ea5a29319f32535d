"""Each family's description of its vision tower, and its image processor."""
