"""The chat page, and the files that it shares with the diagnostics page."""
