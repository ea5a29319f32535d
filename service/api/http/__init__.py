"""HTTP itself, whatever the route: access, limits on bodies, overload, errors, JSON encoding and the request log."""
