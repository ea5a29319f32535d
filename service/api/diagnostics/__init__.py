"""The diagnostic routes, and their page."""
