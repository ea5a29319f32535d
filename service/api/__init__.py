"""The HTTP API. A request goes from `gateway.py` to a route, which builds on `chat/`, `core/` and `http/`."""
