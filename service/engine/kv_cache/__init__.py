"""Which sequence has which pages of the KV cache, with prefix caching. Start with `manager.py`."""
