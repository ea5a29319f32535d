"""Cached pages and snapshots that outlive eviction and restarts."""
